"""Random caches, and the truth to compare with: slices cut from unsharded tensors, with no use of the planner."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from disagg.geometry import kinds
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from transceiver import sharing
from transceiver.cache import ITEM_BYTES, CacheSpec
from transceiver.layout import Layout, Shard
from transceiver.memory import Memory, Region, View

POISON = 0xFF


def hybrid(pattern="MAMM-MA", heads=4, kv_heads=2, groups=2, dtypes=None, dim=8):
    """A: attention, W: attention with a window of 20, M: Mamba2, D: GatedDeltaNet, anything else: no cache."""
    dtypes = dtypes or kinds.Dtypes()
    where = {kind: [i for i, each in enumerate(pattern) if each == kind] for kind in "AWMD"}
    all_groups = (
        kinds.attention(where["A"], dtypes, heads=heads, kv_heads=kv_heads, head_dim=dim),
        kinds.attention(where["W"], dtypes, heads=heads, kv_heads=kv_heads, head_dim=dim, window=20),
        kinds.mamba2(where["M"], dtypes, heads=heads, head_dim=dim, groups=groups, d_state=2 * dim, kernel=4),
        kinds.gated_delta(where["D"], dtypes, heads=heads, value_dim=dim, key_heads=groups, key_dim=dim, kernel=4),
    )
    return CacheSpec(len(pattern), tuple(group for group in all_groups if group.layers))


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0]


def random_spec(rng):
    heads = rng.choice([4, 6, 12])
    pattern = "".join(rng.choices("AWMD-", k=rng.randint(0, 6))) + rng.choice("AWMD")
    dtypes = kinds.Dtypes(*rng.choices(list(ITEM_BYTES), k=3))
    units = rng.choices(divisors(heads), k=2)
    return hybrid(pattern, heads, *units, dtypes, dim=rng.choice([1, 3, 4, 8, 16]))


def random_layout(rng, spec, most=12):
    tp = rng.choice([d for d in divisors(spec.groups[0].heads) if d <= most])
    pp = rng.randint(1, min(spec.layers, 3, most // tp))
    if rng.random() < 0.5:
        return Layout(tp, pp)
    edges = [0, *sorted(rng.sample(range(1, spec.layers), pp - 1)), spec.layers]
    return Layout(tp, pp, tuple(int(n) for n in np.diff(edges)))


def unsharded(spec, tokens, seed=0):
    """Bytes as [unit, token, *shape, byte] for each (group, layer, component). None of them is POISON."""
    rng = np.random.default_rng(seed)
    return {
        (g, layer, c): rng.integers(
            0, POISON, (part.units, tokens if group.per_token else 1, *part.shape, part.item_bytes), np.uint8
        )
        for g, group in enumerate(spec.groups)
        for layer in group.layers
        for c, part in enumerate(group.components)
    }


def cut(whole, spec, layout, rank):
    """A rank's slice, from the definition: its stage's layers, and the units that its heads read."""
    stage, tp_rank = divmod(rank, layout.tp)
    edges = np.cumsum(layout.layers)[:-1] if layout.layers else layout.pp
    layers = np.array_split(np.arange(spec.layers), edges)[stage]
    mine = {}
    for (g, layer, c), tensor in whole.items():
        if layer in layers:
            heads = np.split(np.arange(spec.groups[g].heads), layout.tp)[tp_rank]
            mine[g, layer, c] = tensor[np.unique(heads * len(tensor) // spec.groups[g].heads)]
    return mine


def paged_memory(shard, tokens, rng, device, requests=2, block_size=16):
    """The product's own pool."""
    paging = Paging(shard, block_size)
    return Pool(paging, requests * paging.request_bytes(tokens) + 3 * paging.page_bytes, device).memory


def strided_memory(shard, tokens, rng, device, requests=2):
    """An arena for each group, with random axis orders, padding and block sizes."""
    arenas, regions = [], []
    for group in shard.spec.groups:
        block_size = rng.choice([1, 4, 16]) if group.per_token else 1
        pages, end, views = requests * (tokens // block_size + 1) + 1, 0, []
        for _ in shard.layers_of(group):
            views.append([])
            for part in group.components:
                shape = (pages, len(shard.units(group, part)), block_size, *part.shape)
                strides, step = [0] * len(shape), part.item_bytes
                for axis in rng.sample(range(len(shape)), len(shape)):
                    strides[axis], step = step, step * (shape[axis] + rng.choice([0, 0, 1]))
                views[-1].append(View(len(arenas), end, strides[0], 0, tuple(strides[1:])))
                end += math.ceil(step / 16) * 16
        arenas.append(sharing.allocate(end + 16, device))
        regions.append(Region(block_size, 1, pages, tuple(map(tuple, views))))
    return Memory(shard, arenas, regions)


@dataclass
class Holder:
    """A rank's memory, poisoned, with its pages handed out in random order."""

    memory: Memory
    free: dict

    @classmethod
    def make(cls, spec, layout, rank, tokens, rng, device, kind=paged_memory, **options):
        memory = kind(Shard(spec, layout, rank), tokens, rng, device, **options)
        for arena in memory.arenas:
            arena.fill_(POISON)
        regions = [region for region in memory.placement.regions if region.views]
        return cls(memory, {r.views[0][0].arena: rng.sample(range(r.pages), r.pages) for r in regions})

    def reserve(self, tokens):
        tables = []
        for group, region in zip(self.memory.shard.spec.groups, self.memory.placement.regions, strict=True):
            count = region.pages_per_block * (math.ceil(tokens / region.block_size) if group.per_token else 1)
            tables.append([self.free[region.views[0][0].arena].pop() for _ in range(count)] if region.views else [])
        return [np.array(table, np.int32) for table in tables]

    def slice_of(self, whole):
        shard = self.memory.shard
        return cut(whole, shard.spec, shard.layout, shard.rank)

    def write(self, whole, tables):
        for key, tensor in self.slice_of(whole).items():
            arena, where = self._locate(key, tensor.shape, tables)
            arena[where] = torch.from_numpy(tensor).to(arena.device)

    def check(self, whole, tables, have=0):
        """Every byte is the unsharded tensor's, but the first `have` tokens and those before a window are untouched."""
        for key, tensor in self.slice_of(whole).items():
            arena, where = self._locate(key, tensor.shape, tables)
            group = self.memory.shard.spec.groups[key[0]]
            if group.per_token:
                tensor[:, :have] = POISON
            if group.window:
                tensor[:, : -group.window] = POISON
            assert np.array_equal(arena[where].cpu().numpy(), tensor), f"rank {self.memory.shard.rank}, {key}"

    def expected_bytes(self, whole, have=0):
        groups = self.memory.shard.spec.groups
        return sum(
            tensor[:, have * groups[g].per_token :][:, -groups[g].window :].size
            for (g, _, _), tensor in self.slice_of(whole).items()
        )

    def written_bytes(self):
        return sum(int((arena != POISON).sum()) for arena in self.memory.arenas)

    def _locate(self, key, shape, tables):
        g, layer, c = key
        shard, region = self.memory.shard, self.memory.placement.regions[g]
        view = region.views[shard.layers_of(shard.spec.groups[g]).index(layer)][c]
        index = list(np.indices(shape))
        block, index[1] = np.divmod(index[1], region.block_size)
        inner = view.offset + sum(i * stride for i, stride in zip(index, (*view.strides, 1), strict=True))
        page = 0
        if region.pages_per_block > 1:
            page, inner = np.divmod(inner, view.page_stride)
        where = view.base + tables[g][block * region.pages_per_block + page].astype(np.int64) * view.page_stride + inner
        return self.memory.arenas[view.arena], torch.from_numpy(where).to(self.memory.device)
