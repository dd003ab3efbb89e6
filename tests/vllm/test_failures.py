"""Things that go wrong while the router calls both servers at once. No block stays held, and no answer is wrong."""

import math
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.integration.cluster import events_of
from tests.transceiver.rig import eventually
from tests.vllm.checks import fresh, gap, in_turn, moved, prompt_of, tolerance
from tests.vllm.servers import altered, answer, post, role

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(1500)]
shared = pytest.mark.xdist_group("failures")

LONG, GENERATIONS = 1900, ("Watching", "Distant")
# Its pool holds one long prompt and a little more, and it runs several at once in many small chunks.
TIGHT = ("--block-size", 32, "--num-gpu-blocks-override", 80, "--no-scheduler-reserve-full-isl")
TIGHT += ("--max-num-batched-tokens", 64, "--long-prefill-token-threshold", 16, "--no-enable-prefix-caching")


@pytest.fixture(scope="module")
def site(open_servers):
    """The lease is so long that it frees nothing here. The last test kills the servers."""
    with open_servers("llama") as servers:
        context = servers.serve(*TIGHT, connector=role("context", altered("Stalling")), lease=300)
        generation, spare = (servers.serve(connector=role("generation", altered(name))) for name in GENERATIONS)
        router = servers.front([context.await_start()], [generation.await_start()])
        yield SimpleNamespace(
            servers=servers, context=context, generation=generation, spare=spare.await_start(), router=router
        )


def check(site, prompt, found, reference=None):
    assert gap(found, answer(reference or site.generation, prompt, fresh())) < tolerance(site.servers)


def stream(site, router=None, **more):
    body = {"model": "m", "prompt": prompt_of(LONG), "max_tokens": 100, "ignore_eos": True, "cache_salt": fresh()}
    return (router or site.router).open("/v1/completions", body | {"stream": True}, **more)


@shared
def test_kv_leaves_while_the_prompt_still_runs(site):
    found = answer(site.router, prompt := prompt_of(LONG), fresh())
    early = [int(each) for each in re.findall(r"before the seal: (\d+)", site.generation.log())]
    assert len(set(early)) > 3 and max(early) > moved(found, "kv") / 2
    check(site, prompt, found)


@shared
@pytest.mark.parametrize(("name", "short_cut"), [("generation", True), ("spare", False)])
def test_the_scheduler_hears_of_commits_ahead_of_the_steps_and_does_without_that_too(site, name, short_cut):
    generation = getattr(site, name)
    router = site.servers.front([site.context], [generation])
    # The socket races the step's own report, and a quick copy often ends within its step.
    for prompt in (prompt_of(40, seed) for seed in range(300 if short_cut else 24)):
        check(site, prompt, found := answer(router, prompt, fresh()))
        assert moved(found, "kv")
        if ahead := "ahead of the step" in generation.log():
            break
    assert ahead == short_cut


@shared
def test_clients_that_leave_hold_no_block(site):
    for index in range(10):
        with suppress(OSError), stream(site, timeout=0.02 * 1.6**index) as events:
            next(events_of(events))
    site.context.await_no_blocks(), site.generation.await_no_blocks()
    assert site.context.metric("vllm:disagg_failures_total", cause="cancelled")
    check(site, prompt := prompt_of(300), answer(site.router, prompt, fresh()))


@shared
def test_a_request_that_the_generation_server_rejects_frees_its_offer(site):
    assert post(site.router, prompt_of(100), fresh(), max_tokens=3000)[0] == 400
    params = site.context.prefill(prompt_of(100), "a")
    assert post(site.generation, prompt_of(100), "a", max_tokens=3000, kv_transfer_params=params)[0] == 400
    site.context.await_no_blocks()


@shared
@pytest.mark.parametrize("overlap", [True, False])
def test_a_preempted_prompt_is_recomputed_with_overlap_and_survives_without(site, overlap):
    def preemptions():
        """vLLM counts only those of a request that goes on to give a token."""
        name, labels = ("disagg_failures", {"cause": "cancelled"}) if overlap else ("num_preemptions", {})
        return site.context.metric(f"vllm:{name}_total", **labels)

    prompts = [prompt_of(1200, seed) for seed in range(4)]
    preempted, computed = preemptions(), site.generation.computed_tokens()

    def ask(prompt):
        return answer(site.router, prompt, fresh()) if overlap else in_turn(site.context, site.generation, prompt)

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(ask, prompts))
    assert 0 < preemptions() - preempted <= (2 if overlap else math.inf), "the pool has room for two of the four"
    assert (site.generation.computed_tokens() - computed > len(prompts)) == overlap
    for prompt, found in zip(prompts, answers, strict=True):
        check(site, prompt, found)
    site.context.await_no_blocks(), site.generation.await_no_blocks()


@shared
def test_a_server_that_is_killed_in_mid_transfer_costs_no_answer(site):
    """First a generation server, and then the context server."""
    router = site.servers.front([site.context], [site.generation, site.spare])
    prompt, living = prompt_of(LONG), [site.generation, site.spare]
    for kills_context in (False, True):
        (stall := site.servers.folder / "stall").touch()
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(answer, router, prompt, fresh())
            eventually(lambda: any(each.metric("vllm:kv_cache_usage_perc") for each in living))
            loading = next(each for each in living if each.metric("vllm:kv_cache_usage_perc"))
            (site.context if kills_context else living.pop(living.index(loading))).signal(signal.SIGKILL)
            stall.unlink()
            check(site, prompt, asked.result(), living[0])
        for server in living if kills_context else (*living, site.context):
            server.await_no_blocks()
    first, second = router.service.events("request")
    assert (first["route"] != "recompute", second["route"]) == (True, "recompute") and first["fallbacks"]


@pytest.mark.parametrize(("model", "connector"), [("llama", "WrongKv"), ("nemotron", "WrongState")])
def test_a_wrong_view_is_refused_at_start(open_servers, model, connector):
    with open_servers(model) as servers:
        log = servers.serve(connector=altered(connector)).refusal()
        assert "the connector's view of " in log and "it reads other values than vLLM wrote" in log, log[-5000:]
