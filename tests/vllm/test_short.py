"""The connector in real vLLM, in under two minutes. `make test-vllm-short` runs this alone."""

from types import SimpleNamespace

import pytest

from tests.vllm.checks import BY_LAYER, agree, fresh, gap, moved, prompt_of, spoiling_shows, tolerance
from tests.vllm.servers import altered, answer, role

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def site(open_servers):
    with open_servers("nemotron") as servers:
        flags, other_way = ("--max-num-batched-tokens", 256), {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
        started = {
            "context": servers.serve(*flags, connector=role("context", altered("Looping"))),
            "direct": servers.serve(*flags, connector=role("generation", altered("Spoiled")), env=other_way),
            "ucx": servers.serve(*flags, connector=role("generation"), route="ucx"),
        }
        yield SimpleNamespace(servers=servers, **{name: each.await_start() for name, each in started.items()})


def test_a_hybrid_goes_through_the_router_and_a_spoiled_cache_would_show(site):
    most, router = tolerance(site.servers), site.servers.front([site.context], [site.direct])
    assert moved(agree(site.context, site.direct, most, router)[-1], "state")
    spoiling_shows(site.context, site.direct, ["k", "state"], most)
    assert BY_LAYER not in site.context.log()


def test_over_ucx_layers_leave_in_mid_step_until_one_of_them_runs_twice(site):
    most, router = tolerance(site.servers), site.servers.front([site.context], [site.ucx])
    agree(site.context, site.ucx, most, router)
    assert all(f"{BY_LAYER}, in {step} one" in site.context.log() for step in ("an earlier", "the last"))

    before, prompt = site.ucx.computed_tokens(), prompt_of(78)
    found = answer(router, prompt, fresh())
    assert site.ucx.computed_tokens() - before == len(prompt)
    assert gap(found, answer(site.ucx, prompt, fresh())) < most

    early = site.context.log().count(BY_LAYER)
    agree(site.context, site.ucx, most, router)
    assert site.context.log().count(BY_LAYER) == early
