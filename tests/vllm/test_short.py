"""The connector in real vLLM, in about a minute. `make test-vllm-short` runs this alone."""

import pytest

from tests.vllm.checks import BY_LAYER, agree, moved, spoiling_shows, tolerance
from tests.vllm.servers import altered, role

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def test_a_hybrid_goes_through_the_router_by_both_routes_and_a_spoiled_cache_would_show(open_servers):
    with open_servers("nemotron") as servers:
        flags, other_way = ("--max-num-batched-tokens", 256), {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
        context = servers.serve(*flags, connector=role("context", altered("ByLayer")))
        generation = servers.serve(*flags, connector=role("generation", altered("Spoiled")), env=other_way)
        distant = servers.serve(*flags, connector=role("generation"), route="ucx")
        router = servers.front([context.await_start()], [generation.await_start()])
        assert moved(agree(context, generation, tolerance(servers), router)[-1], "state")
        spoiling_shows(context, generation, ["k", "state"], tolerance(servers))
        assert BY_LAYER not in context.log()
        agree(context, distant.await_start(), tolerance(servers), servers.front([context], [distant]))
        assert all(f"{BY_LAYER}, in {step} one" in context.log() for step in ("an earlier", "the last"))
