"""One of our workers that does both phases, against one vLLM server."""

import asyncio
import statistics
from collections import Counter

from disagg.bench.serving.client import Client
from disagg.bench.serving.figures import summarize

OURS, VLLM = "ours", "vLLM"
TIMEOUT_SECONDS, MOST_FAILURES = 40, 2
_COLUMNS = (
    ("first token", "first_token_seconds", "ms"),
    ("between tokens", "between_tokens_seconds", "ms"),
    ("all done", "all_done_seconds", "s"),
)


def compare(samples, unit="ms"):
    """Each side's median, and their ratio if there are two."""
    medians = [statistics.median(seconds) for seconds in samples]
    text = " / ".join(f"{1e3 * each:.2f}" if unit == "ms" else f"{each:.3f}" for each in medians)
    return f"{text} {unit}" + (f" ({medians[0] / medians[1]:.2f}x)" if len(medians) == 2 and medians[1] else "")


def in_turns(subject, what, sides, rounds):
    """Calls each side once a round, and each goes first in turn. Gives the results of the sides that never failed."""
    results = {name: [] for name in sides}
    for round in range(rounds):
        for name in list(results)[:: -1 if round % 2 else 1]:
            with subject.attempt(f"{what}, {name}"):
                results[name].append(sides[name]())
            if len(results[name]) <= round:
                del results[name]
    return results


def time_single(subject, router, vllm, rounds):
    """Either server may be None."""
    servers = {name: server for name, server in ((OURS, router), (VLLM, vllm)) if server}
    clients = {name: Client(server.url, subject.words, timeout=TIMEOUT_SECONDS) for name, server in servers.items()}
    if router:
        with subject.attempt("single, our first requests"):
            _time_first_requests(subject, clients[OURS])
    failures = Counter()
    for load in subject.sizes.loads():
        longest = f"-{load.longest_prompt_tokens}" if load.longest_prompt_tokens else ""
        what = f"single, {load.requests} x {load.prompt_tokens}{longest}"
        sides = {
            name: lambda client=client, load=load: summarize(asyncio.run(client.run("m", load)))
            for name, client in clients.items()
            if failures[name] < MOST_FAILURES
        }
        results = in_turns(subject, what, sides, 1 + rounds)
        failures.update(sides.keys() - results.keys())
        if results:
            columns = [
                f"{title} {compare([[getattr(each, field) for each in side[1:]] for side in results.values()], unit)}"
                for title, field, unit in _COLUMNS
            ]
            subject.say(f"{what}, {' / '.join(results)}: {', '.join(columns)}")


def _time_first_requests(subject, client):
    """They are slower than later ones if anything compiles at request time."""
    texts = []
    for tokens in (subject.sizes.short, subject.sizes.long):
        answers = [asyncio.run(client.run("m", subject.sizes.alone(tokens, 4)))[0] for _ in range(3)]
        first, *_, later = (1e3 * answer.first_token_seconds for answer in answers)
        texts.append(f"{first:.1f} then {later:.1f} ms for {tokens} tokens")
    subject.say(f"single, first token of our very first request and of a later one: {', '.join(texts)}")
