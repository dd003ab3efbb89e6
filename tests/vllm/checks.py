"""How answers are compared. The reference is the generation server, doing both phases itself."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.vllm.models import WORDS
from tests.vllm.servers import answer

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}
LENGTHS = (2, 3, 4, 32, 33, 34, 65, 129, 257, 258, 513, 1100, 90, 91, 92, 93)
BY_LAYER = "layers have left in mid-step"
MARGIN = 3
"""A spoiled component exceeds the tolerance by at least this factor."""


def tolerance(servers):
    return TOLERANCES["bfloat16" if servers.gpu else "float32"]


def prompt_of(tokens, seed=0):
    return random.Random(seed).choices(range(3, WORDS - 1), k=tokens)


def fresh():
    """A `cache_salt` that shares no cache."""
    return uuid.uuid4().hex


def gap(found, reference):
    """The mean over the likeliest 20 tokens at each position, as far as the two answers choose the same."""
    ours, theirs = (each["choices"][0]["logprobs"] for each in (found, reference))
    errors = []
    for at, (top, expected) in enumerate(zip(ours["top_logprobs"], theirs["top_logprobs"], strict=True)):
        errors += [abs(top.get(token, min(top.values())) - value) for token, value in expected.items()]
        if ours["tokens"][at] != theirs["tokens"][at]:
            break
    return sum(errors) / len(errors)


def in_turn(context, generation, prompt, salt=None, **more):
    """As a proxy that calls one server and then the other."""
    salt, model = salt or fresh(), {"model": more.get("model", "m")}
    return answer(generation, prompt, salt, kv_transfer_params=context.prefill(prompt, salt, **model), **more)


def moved(found, kind):
    return sum(flow[f"{kind}_bytes"] for flow in found["kv_transfer_params"]["flows"])


def agree(context, generation, most, router=None, **more):
    """Sixteen requests at once, through the router or else in turn. Gives the answers."""
    prompts = [prompt_of(tokens, tokens) for tokens in LENGTHS]

    def ask(prompt):
        return answer(router, prompt, fresh(), **more) if router else in_turn(context, generation, prompt, **more)

    before = generation.computed_tokens()
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(ask, prompts))
        # It computes each prompt's last token, and the whole of the shortest prompt.
        assert generation.computed_tokens() - before == len(prompts) + 1
        references = list(pool.map(lambda prompt: answer(generation, prompt, fresh(), **more), prompts))
    gaps = list(map(gap, answers, references))
    print(f"largest gap {max(gaps):.2g}")
    assert max(gaps) < most, gaps
    assert all(moved(each, "kv") for each in answers[1:])
    context.await_no_blocks(), generation.await_no_blocks()
    return answers


def spoiling_shows(context, generation, names, most):
    """The largest gap of sixteen short prompts, as in `agree`. The generation server has the `Spoiled` connector."""
    gaps, prompts = {}, [prompt_of(3 + seed % 4, seed) for seed in range(16)]

    def spoiled(name, prompt):
        return in_turn(context, generation, prompt, request_id=f"spoil-{name}-{fresh()}")

    with ThreadPoolExecutor(len(prompts)) as pool:
        references = list(pool.map(lambda prompt: answer(generation, prompt, fresh()), prompts))
        for name in names:
            gaps[name] = round(max(map(gap, pool.map(partial(spoiled, name), prompts), references)), 3)
    print("spoiled", gaps)
    assert min(gaps.values()) > MARGIN * most, gaps
