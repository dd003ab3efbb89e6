"""The pages that a caller sets aside for one transfer: their tables are checked, and they are claimed until it ends."""

import numpy as np

from transceiver.claims import READ, WRITE, Claim, Conflict, Extent, Pages
from transceiver.errors import SetupError
from transceiver.memory import Memory
from transceiver.placement import GivenTables, Tables

MAX_TOKENS = 1 << 40


class Reservation:
    """All that follows from the request's length is worked out at once, so that little waits for the tables.

    A rank of another replica holds nothing of the request, and its pages are None.
    """

    def __init__(self, memory: Memory, tokens: int) -> None:
        if not 0 < tokens <= MAX_TOKENS:
            raise SetupError(f"a transfer needs at least one token, and takes at most {MAX_TOKENS}")
        self.memory, shard = memory, memory.shard
        self._parts = memory.placement.parts(tokens)
        self._deal = shard.token_deal
        extents = []
        for group, region, part in zip(shard.spec.groups, memory.placement.regions, self._parts, strict=True):
            first, end = 0, 1
            if group.per_token:
                first, end = self._deal.below(group.first_token(tokens)), self._deal.below(tokens)
            extents.append(
                Extent(part.start, part.stop, group.per_token, first, end, region.block_size, region.pages_per_block)
            )
        self._extents = np.array(extents, np.int64)
        self._claim: Claim | None = None

    def check(self, tables: GivenTables, replica: int) -> Pages | None:
        """A copy of the tables, end to end."""
        memory = self.memory
        memory.check_in_place()
        if replica == memory.shard.replica:
            return memory.placement.join(tables, self._parts)
        if not 0 <= replica < memory.shard.layout.attention_dp:
            raise SetupError(f"{memory.shard.layout} has no replica {replica}")
        return None

    def tables(self, pages: Pages | None) -> Tables:
        return () if pages is None else tuple(map(pages.__getitem__, self._parts))

    def check_distinct(self, pages: Pages | None) -> None:
        if pages is not None:
            self._refuse_repeats(Claim(pages, self._extents, 0, READ))

    def claim_to_read(self, pages: Pages | None) -> None:
        if pages is not None and not self._claim:
            self._take(Claim(pages, self._extents, 0, READ))

    def claim_to_write(self, pages: Pages | None, have: int) -> None:
        """Other requests may share the blocks that hold only the first `have` tokens, but none may write them."""
        if pages is not None:
            self._take(Claim(pages, self._extents, self._deal.below(have), WRITE))

    def release(self) -> None:
        if claim := self._claim:
            self._claim = None
            self.memory.claims.release(claim)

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
