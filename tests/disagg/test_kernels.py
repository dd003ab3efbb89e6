"""The GPU's kernels against the CPU's, which the models' tests hold to transformers.

Without a GPU they run in Triton's interpreter, at small sizes and in fp32.
"""

import importlib
from typing import NamedTuple

import numpy as np
import pytest
import torch

from disagg.geometry import kinds
from disagg.kernels import cpu
from disagg.kernels.interface import Filter, Rule
from disagg.pool.batch import Batch
from disagg.pool.index import Row, Save, Shape
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from transceiver import CacheSpec, Layout, Shard

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Triton is not", "ignore:`torch.jit"),
]


class Side(NamedTuple):
    kernels: object
    device: torch.device
    dtype: torch.dtype

    def put(self, x):
        return x.to(self.device, self.dtype, copy=True)


@pytest.fixture(params=["small", "real"])
def size(request, device):
    if request.param == "real" and device.type == "cpu":
        pytest.skip("the interpreter is too slow for a real model's sizes, and has no bf16")
    return request.param


@pytest.fixture
def sides(size, device):
    """The reference, and the kernels under test."""
    torch.manual_seed(0)
    gpu = importlib.import_module("disagg.kernels.gpu")
    dtype = torch.bfloat16 if size == "real" else torch.float32
    return Side(cpu, torch.device("cpu"), torch.float32), Side(gpu, device, dtype)


def draw(*shape):
    """Values that bf16 holds exactly, so that both sides get the same."""
    return torch.randn(shape).bfloat16().float()


def assert_agree(sides, run):
    limit = 1.5e-2 if sides[1].dtype == torch.bfloat16 else 1e-4
    for number, (expected, ours) in enumerate(zip(*(list(run(side)) for side in sides), strict=True)):
        errors = (ours.cpu().float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).mean()
        assert errors.max() < 3 * limit and errors.mean() < limit, (number, errors.max())


class Requests:
    """Four requests and some spare states, on scattered pages that are full of NaN."""

    def __init__(self, side, groups, tokens, block_size=16):
        dtype = str(side.dtype).removeprefix("torch.")
        spec = CacheSpec(4, tuple(groups(kinds.Dtypes(dtype, dtype))))
        paging = Paging(Shard(spec, Layout(), 0), block_size)
        self.pool = Pool(paging, 4 * paging.request_bytes(tokens) + 8 * paging.request_bytes(0), side.device)
        self.pool.data.fill_(0xFF)
        self.pool.give_back(np.random.default_rng(0).permutation(self.pool.take(self.pool.capacity)))
        self.tables = [self.pool.reserve(tokens) for _ in range(4)]
        self.spare = [self.pool.reserve(0) for _ in range(8)]

    def steps(self, long):
        """Prompts that start, resume and save snapshots; answers with and without a draft; exact and padded shapes."""
        (a, b, c, d), spare = self.tables, self.spare

        def row(tables, start, count, prompt, saves=()):
            own = [Save(count, tables)] if prompt or count == 1 else []
            return Row([0] * count, start, tables, [*(Save(at, spare[n]) for at, n in saves), *own], prompt)

        first = [row(a, 0, long, True, [(1, 0), (80, 1), (long, 2)]), row(b, 0, 1, True), row(c, 0, 15, True)]
        second = [row(b, 1, 1, False), row(a, long, 3, False, [(1, 3), (2, 4), (3, 5)])]
        second += [row(c, 15, 70, True, [(1, 6), (65, 7)]), row(d, 0, 2, True)]
        third = [row(a, long, 1, False), row(c, 85, 1, False), row(d, 2, 1, False)]
        for rows, shape in (first, None), (second, Shape(96, 3, 6, 4, 8)), (third, Shape(4, 4, 4)):
            yield Batch.of(self.pool, rows, shape), Shape.of(rows).tokens


ATTENTION = {
    "small": [(6, [0, 1, 1], 12, 0, 16), (3, [0], 16, 40, 5)],
    "real": [(16, [0, 1, 2, 3], 256, 0, 16), (32, [0, 1], 128, 300, 16)],
}


@pytest.mark.parametrize("case", [0, 1])
def test_attention(sides, size, case):
    heads, reads, dim, window, block_size = ATTENTION[size][case]
    kv_heads, long = max(reads) + 1, 140 if size == "small" else 1100
    sizes = {"heads": heads * kv_heads, "kv_heads": kv_heads, "head_dim": dim}

    def groups(dtypes):
        return kinds.attention([0], dtypes, **sizes, window=7), kinds.attention([1, 2, 3], dtypes, **sizes)

    def run(side):
        torch.manual_seed(0)
        requests = Requests(side, groups, long + 3, block_size)
        blocks = requests.pool.views.blocks[3]
        blocks = type(blocks)(**vars(blocks) | {"window": window})
        for batch, count in requests.steps(long):
            q, k, v = side.put(draw(batch.shape.tokens, heads + 2 * kv_heads, dim)).split(
                [heads, kv_heads, kv_heads], 1
            )
            bundles = torch.tensor(reads, dtype=torch.int32, device=side.device)
            yield side.kernels.attend(q, k, v, bundles, dim**-0.5, blocks, batch)[:count]

    assert_agree(sides, run)


@pytest.mark.parametrize("corrects", [False, True], ids=["Mamba2", "delta"])
def test_a_recurrence_and_its_convolution(sides, size, corrects):
    heads, shared, key_dim, value_dim = (2, 1, 36, 40) if size == "small" else (32, 8, 128, 128 if corrects else 64)
    channels = 2 * shared * key_dim + heads * value_dim

    def groups(dtypes):
        attention = kinds.attention([0], dtypes, heads=1, kv_heads=1, head_dim=6 if size == "small" else 768)
        if corrects:
            sizes = {"value_dim": value_dim, "key_heads": shared, "key_dim": key_dim}
            return attention, kinds.gated_delta([1, 2, 3], dtypes, heads=heads, kernel=4, **sizes)
        sizes = {"head_dim": value_dim, "groups": shared, "d_state": key_dim}
        return attention, kinds.mamba2([1, 2, 3], dtypes, heads=heads, kernel=4, **sizes)

    def run(side):
        torch.manual_seed(0)
        requests, kernels = Requests(side, groups, 200), side.kernels
        *windows, state = parts = requests.pool.views.states[2]
        taps, bias, step_bias, rate = (each.to(side.device) for each in (draw(4, channels), *draw(3, channels)))
        conv = Filter(taps, bias, "silu", 2 * corrects)
        rule = Rule(step_bias[:heads] - 3, -0.3 * rate[:heads].abs(), corrects, 0.5, (0.01, 1.5))
        for batch, count in requests.steps(150):
            x, step, strength = side.put(draw(batch.shape.tokens, channels + 2 * heads)).split(
                [channels, heads, heads], 1
            )
            sections = kernels.convolve(x, conv, windows, batch)
            yield from (section[:count] for section in sections)
            yield kernels.recur(*(sections if corrects else sections[::-1]), step, strength, rule, state, batch)[:count]
        for tables in (*requests.tables, *requests.spare):
            yield from (part.read(tables[1], np.zeros(1, np.int32)) for part in parts)

    assert_agree(sides, run)


def test_operations_on_single_tokens(sides, size):
    heads, dim = (3, 24) if size == "small" else (20, 128)
    wide, branch, weight = draw(5, heads, 2, dim), draw(5, heads * dim), draw(heads, dim)
    positions, frequencies = torch.tensor([0, 1, 77, 4000, 120000], dtype=torch.int32), 0.5 ** torch.arange(5.0)

    def run(side):
        kernels, (x, gate), weights = side.kernels, side.put(wide).unbind(2), weight.to(side.device)
        yield from (kernels.norm(x, each, 1e-5) for each in (weights, weights[0]))
        yield from kernels.add_norm(gate.flatten(1), side.put(branch), 0.6, weights.flatten(), 1e-5)
        yield from (kernels.gate(name, gate, x) for name in cpu.tokenwise.ACTIVATIONS)
        yield kernels.gate("relu2", side.put(branch))
        yield kernels.rotate(x, positions.to(side.device), frequencies.to(side.device), 1.2)

    assert_agree(sides, run)


@pytest.mark.parametrize(("rows", "outputs"), [(90, 64), (300, 64), (300, 70)])
def test_experts(sides, size, rows, outputs):
    """One expert has no row, and the last rows belong to another rank."""
    x, weights, ends = draw(rows, 72), draw(4, outputs, 72), torch.tensor([3, 3, 80, 84], dtype=torch.int32)
    places, shares = torch.randperm(90).view(30, 3), draw(30, 3)
    places[places >= 84] = -1

    def run(side):
        results = side.kernels.grouped(side.put(x), side.put(weights), ends.to(side.device))
        results[84:] = torch.nan
        return results[:84], side.kernels.blend(results, places.to(side.device), shares.to(side.device))

    assert_agree(sides, run)
