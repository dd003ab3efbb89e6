"""The pages that a caller sets aside for one transfer: their tables are checked, and they are claimed until it ends."""

import numpy as np

from transceiver.errors import SetupError
from transceiver.memory.claims import READ, WRITE, Claim, Conflict, Extent
from transceiver.memory.memory import Memory
from transceiver.memory.tables import FlatTables, TableRules

MAX_TOKENS = 1 << 40


class Reservation:
    """All that follows from the request's length is worked out at once, so that little waits for the tables."""

    def __init__(self, memory: Memory, tokens: int) -> None:
        if not 0 < tokens <= MAX_TOKENS:
            raise SetupError(f"a transfer needs at least one token, and takes at most {MAX_TOKENS}")
        self.tokens = tokens
        self.rules = TableRules(memory.placement, tokens)
        self._memory = memory
        self._deal = memory.shard.token_deal
        extents = []
        for group, region in zip(memory.shard.spec.groups, memory.placement.regions, strict=True):
            first, end = 0, 1
            if group.per_token:
                first, end = self._deal.below(group.first_token(tokens)), self._deal.below(tokens)
            extents.append(Extent(group.per_token, first, end, region.block_size, region.pages_per_block))
        self._extents = np.array(extents, np.int64)
        self._claim: Claim | None = None

    def is_held_by(self, replica: int) -> bool:
        """Whether this rank belongs to that replica. The ranks of the others hold nothing of the request."""
        shard = self._memory.shard
        if not 0 <= replica < shard.layout.attention_dp:
            raise SetupError(f"{shard.layout} has no replica {replica}")
        return replica == shard.replica

    def check_distinct(self, tables: FlatTables) -> None:
        self._refuse_repeats(Claim(*tables, self._extents, 0, READ))

    def claim_to_read(self, tables: FlatTables) -> None:
        """The new claim takes the place of the one on shorter tables, if there is one."""
        shorter = self._claim
        if shorter and shorter.pages is tables.pages:
            return
        self._take(Claim(*tables, self._extents, 0, READ))
        if shorter:
            self._memory.claims.release(shorter)

    def claim_to_write(self, tables: FlatTables, have: int) -> None:
        """Other requests may share the blocks that hold only the first `have` tokens, but none may write them."""
        self._take(Claim(*tables, self._extents, self._deal.below(have), WRITE))

    def release(self) -> None:
        if claim := self._claim:
            self._claim = None
            self._memory.claims.release(claim)

    def _take(self, claim: Claim) -> None:
        if conflict := self._memory.claims.take(claim):
            self._refuse_repeats(claim)
            raise SetupError(f"{self._name(conflict)} is in use by another transfer; wait until that one is done")
        self._claim = claim

    def _refuse_repeats(self, claim: Claim) -> None:
        if conflict := self._memory.claims.repeated(claim):
            raise SetupError(f"{self._name(conflict)} shares memory with another entry of these tables; use each once")

    def _name(self, conflict: Conflict) -> str:
        return f"block {conflict.page} of the {self._memory.shard.spec.groups[conflict.group].name} table"
