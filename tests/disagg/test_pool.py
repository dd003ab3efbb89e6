import pytest
import torch

from disagg.errors import DisaggError
from disagg.geometry.config import load_config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from disagg.sizes import parse_size
from tests.caches import hybrid
from transceiver import Layout, Shard


def pool_of(spec, budget):
    return Pool(Paging(Shard(spec, Layout(), 0)), budget, torch.device("cpu"))


def test_scattered_free_blocks_hold_a_state():
    pool = pool_of(hybrid(), 1 << 18)
    blocks = [pool.take(1) for _ in range(pool.capacity)]
    needed = sum(pool.paging.pages(0))
    assert needed > 1
    for block in blocks[: 2 * needed : 2]:
        pool.give_back(block)
    assert sorted(pool.reserve(0)[1]) == list(range(0, 2 * needed, 2))
    with pytest.raises(DisaggError, match="0 free pages"):
        pool.take(1)


@pytest.mark.parametrize("name", ["Nemotron-3-Nano", "Nemotron-H-56B", "Qwen3-Next-80B-A3B"])
def test_blocks_are_not_enlarged_and_a_state_wastes_less_than_one_percent(name):
    spec = describe(load_config(name), Dtypes())
    paging = Paging(Shard(spec, Layout(), 0))
    assert paging.page_bytes == 16 * spec.kv_bytes_per_token
    assert spec.state_bytes <= paging.request_bytes(0) < 1.01 * spec.state_bytes


@pytest.mark.parametrize(("text", "size"), [("64MiB", 64 << 20), ("1.5 gi", 3 << 29), ("2GB", 2 * 10**9), ("77", 77)])
def test_sizes(text, size):
    assert parse_size(text) == size
