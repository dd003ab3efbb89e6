"""A request's life in the pool: admit, grow, shrink, snapshot, settle and release."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from disagg.pool import orders as o
from disagg.pool.cache import Cache
from disagg.pool.capacity import Capacity, Counts, Fits
from disagg.pool.tree import Item, Node, blocks_of

MAX_SNAPSHOT_INTERVAL = 8192


@dataclass(frozen=True)
class Policy:
    computes: bool
    """Every prompt is computed here, so every hit needs a snapshot. Otherwise most are sent with their state."""
    step_tokens: int
    """The most that one step adds to a request."""
    reuse: bool = True
    snapshot_interval: int | None = None
    chunk_tokens: int = 0
    """The same, for a prompt that is computed where most are not."""


@dataclass(eq=False)
class Holding:
    """What one request has in the pool."""

    key: str
    prompt: Sequence[int]
    computes: bool
    hit: int
    promise: list[int]
    """The most that it will hold at once, for each group."""
    held: list[dict[int, Item]]
    """For each group, by block. A state is block 0."""
    tip: Node
    """The node of its last cached block."""
    cached_blocks: int
    branch: int
    """Where its prompt leaves the cached ones."""
    stops: list[int]
    """Where it wants snapshots."""
    last_snapshot: int
    snapshots: dict[int, list[Item]] = field(default_factory=dict)
    """Taken for the current step, and not written yet."""
    slid: dict[int, int] = field(default_factory=dict)
    """For each group with a window, the first block that it still needs."""


class Allocator:
    """Admission promises a request all that it will need, so that growing can always make room by evicting."""

    def __init__(self, capacity: Capacity, host: Fits, fixed: Counts, policy: Policy) -> None:
        spec, self._size, self._policy = capacity.spec, capacity.block_size, policy
        self.cache = Cache(spec, self._size, capacity.fits, host, fixed, policy.computes)
        self._capacity, self._groups, self._promised = capacity, spec.groups, list(fixed)
        self._fixed = tuple(fixed)
        self._kv = [g for g, group in enumerate(spec.groups) if group.per_token]
        self._states = [g for g, group in enumerate(spec.groups) if not group.per_token]
        self._state_tokens = spec.state_bytes / max(spec.kv_bytes_per_token, 1)
        interval = policy.snapshot_interval or min(int(self._state_tokens), MAX_SNAPSHOT_INTERVAL)
        self.snapshot_interval = max(interval // self._size, 1) * self._size

    @property
    def live_bytes(self) -> int:
        return self._capacity.nbytes(self.cache.live)

    @property
    def cached_bytes(self) -> int:
        counts = zip(self.cache.device.used, self.cache.live, self._fixed, strict=True)
        return self._capacity.nbytes([max(used - live - fixed, 0) for used, live, fixed in counts])

    def need(self, tokens: int, computes: bool = False) -> list[int]:
        """The promise for a request that grows to that length."""
        computes, counts = computes or self._policy.computes, []
        step = max(self._policy.step_tokens, computes * self._policy.chunk_tokens)
        for group in self._groups:
            blocks = -(-tokens // self._size) if group.per_token else 1
            if group.window:
                # The prompt's last window is also held from the start, as that is what a context worker offers.
                moving = (group.window + step) // self._size + 2
                blocks = min(blocks, moving + computes * (group.window // self._size + 2))
            counts.append(blocks)
        return counts

    def cached_tokens(self, prompt: Sequence[int], salt: str) -> int:
        """How far the prompt follows those that are cached. A hit may be shorter."""
        start = self.cache.root.children.get(salt)
        return len(start.follow(blocks_of(prompt, self._size))) * self._size if start else 0

    def admit(
        self, key: str, prompt: Sequence[int], tokens: int, salt: str = "", computes: bool = False
    ) -> Holding | None:
        """Give a request its hit, its state and the blocks that travel, or None if it must wait."""
        computes = computes or self._policy.computes
        labels = blocks_of(prompt[: len(prompt) - computes], self._size)
        start = self.cache.root.children.get(salt)
        path = start.follow(labels) if start else []
        blocks = self._longest_hit(path, None if computes else len(prompt))
        resumes_at = blocks * self._size if computes else len(prompt)
        held: list[dict[int, Item]] = [{} for _ in self._groups]
        for g in self._kv:
            held[g] = {b: path[b].items[g] for b in range(self._oldest_block(g, resumes_at), blocks)}
        promise = self.need(tokens, computes)
        extra = [
            need - (0 if group.window else sum(item.holders > 0 for item in items.values()))
            for need, group, items in zip(promise, self._groups, held, strict=True)
        ]
        if not self._fits(extra):
            return None

        snapshot = [path[blocks - 1].items[g] for g in self._states if blocks and computes]
        can_copy = self._fits([count + (g in self._states) for g, count in enumerate(extra)])
        tip, hit = path[blocks - 1] if blocks else self.cache.root.child(salt), blocks * self._size
        tip.growing += 1
        branch = len(path) * self._size
        stops = self._stops(prompt, hit, branch) if computes else []
        holding = Holding(key, prompt, computes, hit, promise, held, tip, blocks, branch, stops, hit)
        self._promise(promise, 1)
        self.cache.hold([item for items in held for item in items.values()] + snapshot)
        for item in snapshot:
            held[item.group][0] = self._resume(item, can_copy)
        for g, group in enumerate(self._groups):
            for block, item in held[g].items():
                self.cache.orders.add(o.BIND, g, item.number, key=key, first=block)
            holding.slid[g] = min(held[g], default=0)
            self._fill(holding, g, *((group.first_token(len(prompt)), len(prompt)) if group.per_token else (0, 1)))
        return holding

    def grow(self, holding: Holding, start: int, stop: int) -> None:
        """Make room for the tokens from `start` to `stop`."""
        for g in self._kv:
            self._fill(holding, g, start, stop)

    def shrink(self, holding: Holding, start: int, stop: int) -> None:
        """Remove the last tokens, from `start` to `stop`. They must lie past the prompt."""
        for g in self._kv:
            for block in range(-(-start // self._size), -(-stop // self._size)):
                self.cache.let_go(holding.held[g].pop(block))

    def snapshot(self, holding: Holding, start: int, stop: int) -> dict[int, list[Item]]:
        """States for the snapshots that a step should write, by position. Any that memory is short for is skipped."""
        one = [int(g in self._states) for g in range(len(self._groups))]
        for at in holding.stops:
            if start < at <= stop and self._fits(one):
                self._promise(one, 1)
                holding.snapshots[at] = [self.cache.take(g)[0] for g in self._states]
        return holding.snapshots

    def settle(self, holding: Holding, tokens: int) -> None:
        """That many tokens have been written. Only now are they cached, and blocks that left a window released."""
        if self._policy.reuse:
            fresh = min(tokens, len(holding.prompt)) // self._size - holding.cached_blocks
            for label in islice(blocks_of(holding.prompt, self._size, holding.cached_blocks), fresh):
                self._cache_block(holding, label)
        self._end_snapshots(holding)
        for g in self._kv:
            for block in range(holding.slid[g], self._groups[g].first_token(tokens) // self._size):
                holding.slid[g] = block + 1
                if item := holding.held[g].pop(block, None):
                    # It serves only prompts that branch just after it, so it is dear only where some have.
                    forks = (
                        (self._groups[g].first_token(at) // self._size, at) for at in (holding.hit, holding.branch)
                    )
                    self.cache.let_go(item, float(any(first <= block < at // self._size for first, at in forks)))

    def release(self, holding: Holding) -> None:
        self._end_snapshots(holding)
        for items in holding.held:
            # Last blocks first, so that a prefix outlasts what follows it.
            for block in sorted(items, reverse=True):
                self.cache.let_go(items.pop(block))
        self._promise(holding.promise, -1)
        holding.tip.growing -= 1
        self.cache.prune(holding.tip)

    def _fits(self, extra: Counts) -> bool:
        # A shared block counts once. Not so in a window, where each holder will need a new block in its place.
        shared = [0 if group.window else count for group, count in zip(self._groups, self.cache.shared, strict=True)]
        return self._capacity.fits([a - b + c for a, b, c in zip(self._promised, shared, extra, strict=True)])

    def _promise(self, counts: Counts, sign: int) -> None:
        self._promised = [total + sign * count for total, count in zip(self._promised, counts, strict=True)]

    def _oldest_block(self, group: int, resumes_at: int) -> int:
        """The first block that a request needs, if its next token is at that position."""
        return self._groups[group].first_token(resumes_at) // self._size

    def _longest_hit(self, path: list[Node], sent_tokens: int | None) -> int:
        """A request whose cache is sent resumes at its end. One that is computed resumes where its hit ends."""
        best, present_from = 0, dict.fromkeys(self._kv, 0)
        for blocks, node in enumerate(path, 1):
            for g in self._kv:
                if g not in node.items or node.items[g].since > self._groups[g].first_token(sent_tokens or 0):
                    present_from[g] = blocks
            resumable = sent_tokens or all(g in node.items for g in self._states)
            resumes_at = sent_tokens or blocks * self._size
            if resumable and all(at <= self._oldest_block(g, resumes_at) for g, at in present_from.items()):
                best = blocks
        return best

    def _stops(self, prompt: Sequence[int], hit: int, branch: int) -> list[int]:
        """The last boundary before the last token, where the prompt leaves the cached ones, and every interval."""
        if not (self._policy.reuse and self._states):
            return []
        last = (len(prompt) - 1) // self._size * self._size
        return sorted(at for at in {last, branch, *range(0, last, self.snapshot_interval)} if at > hit)

    def _resume(self, snapshot: Item, can_copy: bool) -> Item:
        """A live state is a copy of the snapshot. With no room for both, it is the snapshot itself."""
        if not can_copy:
            if snapshot.node:
                self.cache.detach(snapshot)
            return snapshot
        (live,) = self.cache.take(snapshot.group)
        self.cache.orders.add(o.COPY, snapshot.group, snapshot.number, live.number)
        self.cache.let_go(snapshot, snapshot.worth)
        return live

    def _fill(self, holding: Holding, group: int, start: int, stop: int) -> None:
        held = holding.held[group]
        if missing := [block for block in range(start // self._size, -(-stop // self._size)) if block not in held]:
            for block, item in zip(missing, self.cache.take(group, len(missing)), strict=True):
                held[block] = item
                self.cache.orders.add(o.BIND, group, item.number, key=holding.key, first=block)

    def _cache_block(self, holding: Holding, label: tuple[int, ...]) -> None:
        block, parent = holding.cached_blocks, holding.tip
        holding.cached_blocks += 1
        if not parent.parent:
            return  # Its prefix has been evicted from under a twin, so nothing could find this block.
        holding.tip = node = parent.child(label)
        parent.growing -= 1
        node.growing += 1
        for g in self._kv:
            if item := holding.held[g].get(block):
                sent_from = 0 if holding.computes else self._groups[g].first_token(len(holding.prompt))
                item.since = sent_from if sent_from > block * self._size else 0
                twin = node.items.get(g)
                if self._policy.computes or not twin or not twin.holders or twin.since > item.since:
                    self.cache.attach(item, node)
                else:
                    # Requests that arrived together keep one copy. On a context worker each has offered its own.
                    self.cache.hold([twin])
                    self.cache.let_go(item)
                    holding.held[g][block] = twin
                    self.cache.orders.add(o.BIND, g, twin.number, key=holding.key, first=block)
        at = holding.cached_blocks * self._size
        for item in holding.snapshots.get(at, []):
            self.cache.attach(item, node)
            # It saves the tokens since the last snapshot, and costs their KV as well as itself.
            saved, holding.last_snapshot = at - holding.last_snapshot or self._size, at
            item.worth = saved / (saved + self._state_tokens)

    def _end_snapshots(self, holding: Holding) -> None:
        while holding.snapshots:
            for item in holding.snapshots.popitem()[1]:
                self._promised[item.group] -= 1
                self.cache.let_go(item, item.worth)
