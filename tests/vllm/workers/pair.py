"""Our context and generation workers, against two vLLM servers with NIXL's connector."""

import asyncio
import statistics
from contextlib import asynccontextmanager

import aiohttp

from disagg.bench.serving.client import Client
from disagg.bench.serving.load import fresh_prompt
from tests.transceiver.rig import eventually
from tests.vllm.bench import calls
from tests.vllm.workers.noted import prefill_ends
from tests.vllm.workers.single import OURS, TIMEOUT_SECONDS, VLLM, compare, in_turns

PAUSE_SECONDS = 0.03


def time_pair(subject, router, context, vllms, rounds):
    """`context` is our context worker's service. Either pair may be None."""
    tokens, sides = subject.sizes.long, {}
    if router:
        sides[OURS] = lambda: asyncio.run(_ask_ours(subject, router)).first_token_seconds
    if vllms:
        sides[VLLM] = lambda: asyncio.run(_ask_vllm(subject, *vllms))
    what = f"pair, 1 x {tokens}"
    if results := in_turns(subject, what, sides, 1 + rounds):
        timed, firsts = [side[1:] for side in results.values()], [side[:1] for side in results.values()]
        subject.say(f"{what}, {' / '.join(results)}: first token {compare(timed)}; in the warm-up {compare(firsts)}")
    for others in (0, subject.sizes.clients - 1) if OURS in results else ():
        with subject.attempt(what := f"pair, ours with {others} answers running"):
            answers = asyncio.run(_ask_beside_answers(subject, router, others, rounds))
            waits = [1e3 * _seconds_after_prefill(answer, context) for answer in answers]
            spread = f"{statistics.median(waits):.2f} ms ({min(waits):.2f} to {max(waits):.2f})"
            whole = compare([[answer.first_token_seconds for answer in answers]])
            subject.say(f"{what}: from the end of prefill to the first token {spread}, of {whole}")


async def _ask_ours(subject, router):
    await asyncio.sleep(PAUSE_SECONDS)
    client, sizes = Client(router.url, subject.words, timeout=TIMEOUT_SECONDS), subject.sizes
    (answer,) = await client.run("m", sizes.alone(sizes.long, 2))
    recomputes = (await asyncio.to_thread(router.status))["recomputes"]
    assert not recomputes, "the generation worker has computed a prompt itself"
    return answer


async def _ask_vllm(subject, context, generation):
    computed = generation.computed_tokens()
    await asyncio.sleep(PAUSE_SECONDS)
    async with _session(TIMEOUT_SECONDS) as session:
        client = calls.Client(session, generation, context, None)
        began, arrived, _ = await client.first_token("in turn", fresh_prompt(subject.sizes.long, subject.words))
    computed = generation.computed_tokens() - computed
    assert computed <= 2, f"the generation server has computed {computed} tokens"
    return arrived - began


async def _ask_beside_answers(subject, router, others, rounds):
    async with _running_answers(subject, router, others) as streams:
        answers = []
        for _ in range(rounds):
            answer = await _ask_ours(subject, router)
            if any(stream.done() for stream in streams):
                break
            answers.append(answer)
    assert answers, "a long answer has ended before the measurement"
    return answers


@asynccontextmanager
async def _running_answers(subject, router, count):
    """Their chunks are not parsed, so that they hardly delay the request that is timed."""
    client, sizes = Client(router.url, subject.words), subject.sizes

    async def begin():
        body = client.encode("m", sizes.short, sizes.long_answer)
        response = await session.post(f"{router.url}/v1/completions", data=body)
        assert response.status == 200, await response.text()
        await response.content.readany()
        return asyncio.create_task(discard(response))

    async def discard(response):
        async with response:
            while await response.content.readany():
                pass

    async with _session(TIMEOUT_SECONDS) as session:
        streams = await asyncio.gather(*(begin() for _ in range(count)))
        try:
            yield streams
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.gather(*streams, return_exceptions=True)


def _session(seconds):
    timeout = aiohttp.ClientTimeout(sock_read=seconds)
    return aiohttp.ClientSession(headers={"Content-Type": "application/json"}, timeout=timeout)


def _seconds_after_prefill(answer, context):
    def ends():
        return [end for end in prefill_ends(context.log.read_text()) if answer.due < end < answer.times[0]]

    eventually(ends, 3, pause=0.05)
    return answer.times[0] - ends()[-1]
