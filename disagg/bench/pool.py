"""Traffic through rank 0's real allocator, on real geometries, beside the best fixed split. No pages are allocated."""

import heapq
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from disagg.errors import DisaggError
from disagg.pool import BLOCK_SIZE
from disagg.pool.allocator import Allocator, Holding, Policy
from disagg.pool.capacity import Capacity, Counts
from disagg.pool.tier import Tier
from disagg.pool.tree import Item
from disagg.sizes import show_size
from transceiver import CacheSpec, Layout, Shard

GEOMETRIES = ("Nemotron-3-Nano", "Nemotron-3-Super", "Qwen3-Next-80B-A3B")
_SHARES = [share / 20 for share in range(1, 20)]
_CHUNK, _LONGEST = 2048, 65536


@dataclass(frozen=True)
class Figures:
    least_fill: float
    """Whenever a request waited, the live requests' bytes and its own were at least this share of the budget."""
    steps: int
    hits_ample: float
    hits_tight: float


@dataclass(frozen=True)
class Result:
    model: str
    unified: Figures
    split: Figures
    request_seconds: list[tuple[int, float]]
    """By the blocks in a full pool: all the allocator's work for one request, evictions included."""


class _SplitCapacity(Capacity):
    """A fixed share of the budget for states, and the rest for KV."""

    def __init__(self, spec: CacheSpec, budget: int, share: float) -> None:
        super().__init__(spec, Layout(), BLOCK_SIZE, budget)
        self._share = share

    def fits(self, counts: Counts) -> bool:
        kv = self.nbytes([count * group.per_token for count, group in zip(counts, self.spec.groups, strict=True)])
        return kv <= self.budget * (1 - self._share) and self.nbytes(counts) - kv <= self.budget * self._share


class _SplitTier(Tier):
    """Evicts as ours does, but only from the side that is short."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity.fits, [0] * len(capacity.spec.groups))
        sides = {per_token: Tier(capacity.fits, []) for per_token in (False, True)}
        self._sides, self._short = [sides[group.per_token] for group in capacity.spec.groups], 0

    def has_room(self, group: int, more: int) -> bool:
        self._short = group
        return super().has_room(group, more)

    def offer(self, item: Item) -> None:
        self._sides[item.group].offer(item)

    def withdraw(self, item: Item) -> None:
        self._sides[item.group].withdraw(item)

    def victim(self) -> Item | None:
        return self._sides[self._short].victim()


def measure(name: str, spec: CacheSpec, budget: int) -> Result:
    if (need := 2 * Shard(spec, Layout(), 0).request_bytes(_LONGEST)) > budget:
        raise DisaggError(f"this traffic needs a pool of {show_size(need)} for {name!r}; raise --pool-size")
    chat = _conversations()

    def figures(shares: Sequence[float | None]) -> Figures:
        """Each figure takes whichever share serves it best."""
        swings = [swing for share in shares if (swing := _swing(spec, budget, share))]
        ample, tight = (
            max(_hits(_allocator(spec, size, s, True), chat) for s in shares) for size in (2**40, budget // 4)
        )
        return Figures(max(fill for fill, _ in swings), min(steps for _, steps in swings), ample, tight)

    costs = [_cost(spec, size) for size in (budget, 10 * budget)]
    return Result(name, figures([None]), figures(_SHARES), costs)


def _allocator(spec: CacheSpec, budget: int, share: float | None, computes: bool) -> Allocator:
    capacity = Capacity(spec, Layout(), BLOCK_SIZE, budget) if share is None else _SplitCapacity(spec, budget, share)
    allocator = Allocator(capacity, lambda _: False, [0] * len(spec.groups), Policy(computes, _CHUNK))
    if share is not None:
        allocator.cache.device = _SplitTier(capacity)
    return allocator


def _swing(spec: CacheSpec, budget: int, share: float | None) -> tuple[float, int] | None:
    """A generation worker with a queue that never runs dry: short prompts, long ones, and short ones again."""
    rng, allocator, whole = random.Random(0), _allocator(spec, budget, share, False), Shard(spec, Layout(), 0)
    phases = ((400, 64, 512), (40, _LONGEST // 2, _LONGEST), (400, 64, 512))
    lengths = [rng.randint(shortest, longest) for count, shortest, longest in phases for _ in range(count)]
    running: list[tuple[int, int, int, Holding]] = []
    now, live, least = 0, 0, float("inf")
    for number, length in enumerate(lengths):
        prompt, answer = range(number << 20, (number << 20) + length), rng.randint(64, 256)
        size = whole.request_bytes(length + answer)
        while not (holding := allocator.admit("", prompt, length + answer)):
            if not running:
                return None
            least = min(least, (live + size) / budget)
            now, _, freed, finished = heapq.heappop(running)
            allocator.release(finished)
            live -= freed
        # Only ours caches these prompts, and must evict them. That could not change when a fixed split waits.
        if share is None:
            allocator.settle(holding, length)
        allocator.grow(holding, length + answer - 1, length + answer)
        allocator.cache.orders.drain()
        heapq.heappush(running, (now + answer, number, size, holding))
        live += size
    return min(least, 1.0), max(end for end, *_ in running)


def _conversations() -> list[tuple[list[int], int]]:
    """24 chats of 6 turns behind one system prompt, interleaved: each prompt, and how much of it was seen before."""
    rng = random.Random(0)

    def words(fewest: int, most: int) -> list[int]:
        return rng.choices(range(50000), k=rng.randint(fewest, most))

    system, turns = words(2000, 2000), [chat for chat in range(24) for _ in range(6)]
    rng.shuffle(turns)
    latest: dict[int, list[int]] = {}
    prompts = []
    for chat in turns:
        prompt = (latest[chat] + words(100, 400) if chat in latest else system) + words(20, 200)
        prompts.append((prompt, len(latest[chat]) if chat in latest else len(system) * bool(latest)))
        latest[chat] = prompt
    return prompts


def _prefill(allocator: Allocator, prompt: Sequence[int]) -> int:
    """Returns the hit."""
    if not (holding := allocator.admit("", prompt, len(prompt))):
        return 0
    for start in range(holding.hit, len(prompt), _CHUNK):
        stop = min(start + _CHUNK, len(prompt))
        allocator.grow(holding, start, stop)
        allocator.snapshot(holding, start, stop)
        allocator.settle(holding, stop)
    allocator.release(holding)
    allocator.cache.orders.drain()
    return holding.hit


def _hits(allocator: Allocator, chat: list[tuple[list[int], int]]) -> float:
    return sum(_prefill(allocator, prompt) for prompt, _ in chat) / sum(reusable for _, reusable in chat)


def _cost(spec: CacheSpec, budget: int) -> tuple[int, float]:
    allocator, times = _allocator(spec, budget, None, True), []
    enough = 2 * budget // Shard(spec, Layout(), 0).request_bytes(_CHUNK)
    for number in range(enough + 200):
        started = time.perf_counter()
        _prefill(allocator, range(number << 20, (number << 20) + _CHUNK))
        times.append(time.perf_counter() - started)
    blocks = sum(used for used, group in zip(allocator.cache.device.used, spec.groups, strict=True) if group.per_token)
    return blocks, statistics.median(times[-200:])
