"""How a worker's settings turn into memory, and the checks that they can work."""

from bisect import bisect_left

from disagg.engine.options import Options
from disagg.engine.roles import Role
from disagg.errors import DisaggError
from disagg.pool.allocator import Allocator, Policy
from disagg.pool.capacity import Capacity, Counts
from disagg.sizes import show_size
from transceiver import CacheSpec, Layout


class Sizing:
    def __init__(self, spec: CacheSpec, layout: Layout, role: Role, options: Options, pool_bytes: int) -> None:
        self._role, self._options, self._layout = role, options, layout
        self._capacity = Capacity(spec, layout, options.block_size, pool_bytes)
        self._states = [int(not group.per_token) for group in spec.groups]
        decodes = role == "generation"
        self.stages = layout.pp
        self.max_requests = options.max_batch_size * layout.pp
        self.drafts = options.draft_tokens * decodes
        self.scratch_states = options.max_batch_size * (1 + self.drafts) * (self.drafts > 0)
        self._fixed = [self.scratch_states * state for state in self._states]
        step = 1 + self.drafts if decodes else options.step_tokens
        policy = Policy(not decodes, step, options.reuse, options.snapshot_interval, options.step_tokens)
        host = Capacity(spec, layout, options.block_size, options.host_pool_bytes)
        self.allocators = [
            Allocator(self._capacity, host.fits, self._fixed, policy) for _ in range(layout.attention_dp)
        ]
        """One for each replica."""
        self._need = self.allocators[0].need

    @property
    def live_bytes(self) -> int:
        return max(allocator.live_bytes for allocator in self.allocators)

    @property
    def cached_bytes(self) -> int:
        return max(allocator.cached_bytes for allocator in self.allocators)

    def tokens(self, prompt_tokens: int, max_tokens: int) -> int:
        """The most that a request ever has in this worker's cache. An answer's last token never enters it."""
        return prompt_tokens if self._role == "context" else prompt_tokens + max_tokens - 1 + self.drafts

    def least_bytes(self) -> int:
        """For a full batch's states, and one block each. This is a check, not a split: KV may use all of it."""
        return self._nbytes([self.max_requests] * len(self._states))

    def useful_bytes(self, lengths: tuple[int, ...]) -> int:
        """Enough to keep all that requests of those lengths leave behind."""
        size, interval = self._options.block_size, self.allocators[0].snapshot_interval
        blocks = sum((tokens + self.drafts) // size + 1 for tokens in lengths)
        snapshots = sum(tokens // interval + 2 for tokens in lengths) * (
            self._role == "context" and self._options.reuse
        )
        return self._nbytes([self.max_requests + (snapshots if state else blocks) for state in self._states])

    def check(self) -> None:
        if (need := self.least_bytes()) > self._capacity.budget:
            parts = [f"--max-batch-size {self._options.max_batch_size} x pp={self._layout.pp} requests"]
            parts += [f"{self.scratch_states} draft states"] * (self.scratch_states > 0 and any(self._states))
            state = self._capacity.nbytes(self._states)
            uses = " and ".join(parts) + (f", at {show_size(state)} a state" if state else "")
            flags = "--max-batch-size or --draft-tokens" if self.drafts else "--max-batch-size"
            raise DisaggError(
                f"the pool is too small: a {self._role} rank has {show_size(self._capacity.budget)}, and needs "
                f"{show_size(need)} for {uses}; raise --pool-size to {need}, or lower {flags}"
            )

    def check_request(self, prompt_tokens: int, max_tokens: int, computes: bool = False) -> None:
        """Refuse a request that could never be admitted."""
        tokens = self.tokens(prompt_tokens, max_tokens)
        if (need := self._nbytes(self._need(tokens, computes))) > self._capacity.budget:
            raise DisaggError(
                f"a request of {tokens} tokens is too long for the pool: it needs {show_size(need)} on a {self._role} "
                f"rank that has {show_size(self._capacity.budget)}; shorten it or raise --pool-size to {need}"
            )

    def longest(self, limit: int) -> int:
        """The most tokens, prompt and answer together, that a request may have wherever its prompt is computed."""

        def too_long(tokens: int) -> bool:
            return self._nbytes(self._need(self.tokens(tokens - 1, 1), True)) > self._capacity.budget

        return bisect_left(range(1, limit + 1), True, key=too_long)

    def room(self, prompt_tokens: int, max_tokens: int) -> tuple[int, int]:
        """What one request takes on the fullest rank, and how many like it the pool admits together."""
        need = self._need(self.tokens(prompt_tokens, max_tokens))
        size, budget = self._capacity.nbytes(need), self._capacity.budget
        counts = range(1, budget // size + 1)
        each = bisect_left(counts, True, key=lambda count: self._nbytes([count * n for n in need]) > budget)
        return size, each * len(self.allocators)

    def _nbytes(self, counts: Counts) -> int:
        return self._capacity.nbytes([count + fixed for count, fixed in zip(counts, self._fixed, strict=True)])
