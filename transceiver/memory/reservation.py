"""The pages that a caller sets aside for one transfer: their tables are checked, and they are claimed until it ends."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from transceiver.errors import SetupError
from transceiver.memory.claims import READ, WRITE, Claim, Conflict, Extent, Ints, Pages
from transceiver.memory.memory import Memory
from transceiver.memory.placement import GivenTables, Tables

MAX_TOKENS = 1 << 40


class Held(NamedTuple):
    """A request's tables as far as they are known, both end to end and group by group."""

    pages: Pages
    extents: Ints
    tables: Tables


class Reservation:
    """All that follows from the request's length is worked out at once, so that little waits for the tables.

    A rank of another replica holds nothing of the request, and its `Held` is None.
    """

    def __init__(self, memory: Memory, tokens: int) -> None:
        if not 0 < tokens <= MAX_TOKENS:
            raise SetupError(f"a transfer needs at least one token, and takes at most {MAX_TOKENS}")
        self.memory, self._tokens = memory, tokens
        self._parts = memory.placement.parts(tokens)
        self._deal = memory.shard.token_deal
        self._extents = self._extents_of(self._parts)
        self._claim: Claim | None = None

    @property
    def entries(self) -> int:
        """In all its tables, once they are whole."""
        return self._parts[-1].stop

    def check(self, tables: GivenTables, replica: int) -> Held | None:
        """A copy of whole tables."""
        return self._copy(tables, self._parts, self._extents) if self._holds(replica) else None

    def no_pages(self, replica: int) -> Held | None:
        return self._copy_start([()] * len(self._parts)) if self._holds(replica) else None

    def extend(self, held: Held, more: GivenTables) -> Held:
        placement = self.memory.placement
        return self._copy_start(placement.extend(held.tables, more, self._tokens))

    def check_distinct(self, held: Held | None) -> None:
        if held:
            self._refuse_repeats(Claim(held.pages, held.extents, 0, READ))

    def claim_to_read(self, held: Held | None) -> None:
        """In place of the claim on shorter tables, if there is one."""
        shorter = self._claim
        if held and not (shorter and shorter.pages is held.pages):
            self._take(Claim(held.pages, held.extents, 0, READ))
            if shorter:
                self.memory.claims.release(shorter)

    def claim_to_write(self, held: Held | None, have: int) -> None:
        """Other requests may share the blocks that hold only the first `have` tokens, but none may write them."""
        if held:
            self._take(Claim(held.pages, held.extents, self._deal.below(have), WRITE))

    def release(self) -> None:
        if claim := self._claim:
            self._claim = None
            self.memory.claims.release(claim)

    def _holds(self, replica: int) -> bool:
        shard = self.memory.shard
        self.memory.check_in_place()
        if not 0 <= replica < shard.layout.attention_dp:
            raise SetupError(f"{shard.layout} has no replica {replica}")
        return replica == shard.replica

    def _copy(self, tables: GivenTables, parts: list[slice], extents: Ints) -> Held:
        pages = self.memory.placement.join(tables, parts)
        return Held(pages, extents, tuple(map(pages.__getitem__, parts)))

    def _copy_start(self, tables: Sequence[Any]) -> Held:
        """A copy of tables that may not be whole yet."""
        parts = [slice(*ends) for ends in pairwise(accumulate(map(len, tables), initial=0))]
        return self._copy(tables, parts, self._extents_of(parts))

    def _extents_of(self, parts: list[slice]) -> Ints:
        extents = []
        for group, region, part in zip(
            self.memory.shard.spec.groups, self.memory.placement.regions, parts, strict=True
        ):
            first, end = 0, 1
            if group.per_token:
                first, end = self._deal.below(group.first_token(self._tokens)), self._deal.below(self._tokens)
            extents.append(
                Extent(part.start, part.stop, group.per_token, first, end, region.block_size, region.pages_per_block)
            )
        return np.array(extents, np.int64)

    def _take(self, claim: Claim) -> None:
        if conflict := self.memory.claims.take(claim):
            self._refuse_repeats(claim)
            raise SetupError(f"{self._name(conflict)} is in use by another transfer; wait until that one is done")
        self._claim = claim

    def _refuse_repeats(self, claim: Claim) -> None:
        if conflict := self.memory.claims.repeated(claim):
            raise SetupError(f"{self._name(conflict)} shares memory with another entry of these tables; use each once")

    def _name(self, conflict: Conflict) -> str:
        return f"block {conflict.page} of the {self.memory.shard.spec.groups[conflict.group].name} table"
