"""Random caches, and the truth to compare with: slices cut from unsharded tensors, with no use of the planner."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from disagg.geometry import kinds
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from transceiver import register, zeros
from transceiver.layouts.cache import DTYPES, CacheSpec
from transceiver.layouts.layout import Layout, Shard
from transceiver.memory.memory import Memory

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
    """Beside `hybrid`'s kinds it may have a latent, Mamba1, a short conv, scales, and a layer for drafts."""
    heads = rng.choice([4, 6, 12])
    pattern = "".join(rng.choices("AWMD-", k=rng.randint(0, 6))) + rng.choice("AWMD")
    dtypes, dim = kinds.Dtypes(*rng.choices(list(DTYPES), k=3)), rng.choice([1, 3, 4, 8, 16])
    spec = hybrid(pattern, heads, *rng.choices(divisors(heads), k=2), dtypes, dim)
    some = sorted(rng.sample(range(spec.layers), rng.randint(1, min(2, spec.layers))))
    scaled = kinds.attention([spec.layers], dtypes, heads=heads, kv_heads=2, head_dim=dim, scales=True)
    others = (
        kinds.latent(some, dtypes, heads=heads, width=dim + 2),
        kinds.mamba1(some, dtypes, width=heads * kinds.BUNDLE, d_state=2, kernel=2),
        kinds.short_conv(some, dtypes, width=heads * kinds.BUNDLE, kernel=3),
        kinds.for_drafts(scaled),
    )
    return replace(spec, groups=(*spec.groups, *(group for group in others if rng.random() < 0.25)))


def random_counterpart(rng, spec):
    """The other side's description: it may have other dtypes, and lack an optional group or have one more."""

    def vary(group):
        parts = [replace(c, dtype=rng.choice([c.dtype, *DTYPES])) for c in group.components]
        return replace(group, components=parts) if rng.random() < 0.3 else group

    extra = replace(spec.groups[0], name="only here", optional=True)
    groups = [extra] * (rng.random() < 0.2) + [vary(g) for g in spec.groups if not g.optional or rng.random() < 0.6]
    return replace(spec, groups=groups)


def random_layout(rng, spec, most=12):
    dp, cp = (rng.choice([1, 1, 1, 2, 3]) for _ in range(2))
    dp, cp = (dp, cp) if dp * cp <= most else (1, 1)
    tp = dp * rng.choice([d for d in divisors(spec.groups[0].heads) if d * dp * cp <= most])
    pp = rng.randint(1, min(spec.layers, 3, most // (tp * cp)))
    edges = [0, *sorted(rng.sample(range(1, spec.layers), pp - 1)), spec.layers]
    return Layout(tp, pp, rng.choice([(), [int(n) for n in np.diff(edges)]]), dp, cp, rng.choice([1, 3, 4, 16]))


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


def converted(whole, spec, other):
    """What a side with the other description should get, by PyTorch's own conversions."""
    result, names = {}, [group.name for group in other.groups]
    for (g, layer, c), data in whole.items():
        if spec.groups[g].name in names:
            index = names.index(spec.groups[g].name)
            old, new = (getattr(torch, group.components[c].dtype) for group in (spec.groups[g], other.groups[index]))
            tensor = torch.from_numpy(data).view(old)
            result[index, layer, c] = (tensor if old == new else tensor.float().to(new)).view(torch.uint8).numpy()
    return result


def dealt(layout, rank, tokens):
    """The tokens whose KV a rank holds."""
    return np.flatnonzero(np.arange(tokens) // layout.cp_block % layout.cp == rank // layout.tp % layout.cp)


def cut(whole, spec, layout, rank):
    """A rank's slice, from the definition: its stage's layers, the units that its heads read, and its tokens."""
    stage, ways = rank // (layout.tp * layout.cp), layout.tp // layout.attention_dp
    edges = np.cumsum(layout.layers)[:-1] if layout.layers else layout.pp
    layers = np.array_split(np.arange(spec.layers), edges)[stage]
    mine = {}
    for (g, layer, c), tensor in whole.items():
        if min(layer, spec.layers - 1) in layers:
            heads = np.split(np.arange(spec.groups[g].heads), ways)[rank % ways]
            part = tensor[np.unique(heads * len(tensor) // spec.groups[g].heads)]
            mine[g, layer, c] = part[:, dealt(layout, rank, tensor.shape[1])] if spec.groups[g].per_token else part
    return mine


def paged_memory(shard, tokens, rng, device, requests=2, block_size=16):
    """The product's own pool."""
    paging = Paging(shard, block_size)
    return Pool(paging, requests * paging.request_bytes(tokens) + 3 * paging.page_bytes, device).memory


def strided_memory(shard, tokens, rng, device, requests=2):
    """An engine's own tensors: one buffer for each group, with random axis orders, padding and block sizes."""
    tensors = {}
    for group in shard.spec.groups:
        block_size = rng.choice([1, 4, 16]) if group.per_token else 1
        lead = [requests * (tokens // block_size + 1) + 1, block_size][: 1 + group.per_token]
        plans, end = [], 0
        for part in group.components:
            shape = (len(shard.layers_of(group)), *lead, len(shard.units(group, part)), *part.shape)
            strides, step = [0] * len(shape), 1
            for axis in rng.sample(range(len(shape)), len(shape)):
                strides[axis], step = step, step * (max(shape[axis], 1) + rng.choice([0, 0, 1]))
            plans.append((part, shape, strides, end // part.item_bytes))
            end += math.ceil(step * part.item_bytes / 16) * 16
        buffer = zeros([end], torch.uint8, device)
        tensors[group.name] = {p.name: buffer.view(getattr(torch, p.dtype)).as_strided(*place) for p, *place in plans}
    return register(shard, tensors)


@dataclass
class Holder:
    """A rank's memory, poisoned, with its pages handed out in random order."""

    memory: Memory
    free: dict
    converts: bool = False

    @classmethod
    def make(cls, spec, layout, rank, tokens, rng, device, kind=paged_memory, **options):
        memory = kind(Shard(spec, layout, rank), tokens, rng, device, **options)
        regions = [region for region in memory.placement.regions if region.views]
        holder = cls(memory, {r.views[0][0].arena: rng.sample(range(r.pages), r.pages) for r in regions})
        holder.poison()
        return holder

    def poison(self):
        for arena in self.memory.arenas:
            arena.fill_(POISON)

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
            arena[where] = torch.from_numpy(np.ascontiguousarray(tensor)).to(arena.device)

    def check(self, whole, tables, have=0):
        """Every byte is the unsharded tensor's, but the first `have` tokens and those before a window are untouched."""
        for key, tensor in self.expected(whole, have).items():
            arena, where = self._locate(key, tensor.shape, tables)
            dtype = getattr(torch, self.memory.shard.spec.groups[key[0]].components[key[2]].dtype)
            found, wanted = arena[where].cpu(), torch.from_numpy(np.ascontiguousarray(tensor))
            # A conversion may give any of a dtype's NaNs.
            odd = bool(found.numel() and self.converts) and (
                torch.stack([found, wanted]).view(dtype).float().isnan().all(0)
            )
            assert ((found == wanted) | odd).all(), f"rank {self.memory.shard.rank}, {key}"

    def expected(self, whole, have):
        groups, masked = self.memory.shard.spec.groups, {key: tensor.copy() for key, tensor in whole.items()}
        for (g, _, _), tensor in masked.items():
            if groups[g].per_token:
                tensor[:, :have] = POISON
            if groups[g].window:
                tensor[:, : -groups[g].window] = POISON
        return self.slice_of(masked)

    def check_nothing_else(self, whole, tables):
        """With the request's own elements poisoned again, no other byte has changed."""
        saved = [arena.clone() for arena in self.memory.arenas]
        self.write({key: np.full_like(tensor, POISON) for key, tensor in whole.items()}, tables)
        assert not self.written_bytes()
        for arena, contents in zip(self.memory.arenas, saved, strict=True):
            arena.copy_(contents)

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
