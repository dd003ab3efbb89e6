"""The sender's end of one transfer, on one rank."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from threading import RLock

from transceiver.control.messages import MAX_NOTE_BYTES, Failure, Message, Offer, Ready, Revoked
from transceiver.errors import Cancelled, LeaseLost, SetupError, TransferError, integer
from transceiver.layouts.mark import Mark
from transceiver.memory.lease import Lease
from transceiver.memory.placement import GivenTables
from transceiver.memory.reservation import Held, Reservation
from transceiver.settings import Settings
from transceiver.transfer import Transfer


@dataclass
class Reader:
    """A receiving rank that has been sent the offer. `advanced` lets its route go on."""

    send: Callable[[Message], None]
    advanced: Callable[[], None] | None = None
    told: tuple[int, ...] = ()
    """How many entries of each table it has been sent."""


@dataclass
class _LetGo:
    mark: Mark
    note: bytes | None
    written: bool = False


class Outgoing(Transfer):
    """An offer. The caller leaves its blocks unchanged until it is `done`, or until `close` returns."""

    def __init__(
        self,
        key: str,
        settings: Settings,
        lock: RLock,
        *,
        whole: Mark,
        replica: int,
        reservation: Reservation,
        held: Held | None,
        lease: Lease,
        when_written: Callable[[Callable[[], None]], None],
        ended: Callable[["Outgoing"], None],
    ) -> None:
        super().__init__(key, settings, lock, reservation)
        self.whole, self.lease, self._replica = whole, lease, replica
        self._held, self.tables = held, held.tables if held else ()
        self.mark = Mark()
        self.id: bytes | None = None
        self.readers: dict[object, Reader] = {}
        self._note: bytes | None = None
        self._waiting: deque[_LetGo] = deque()
        self._when_written, self._on_end = when_written, ended

    def extend(self, tables: GivenTables) -> None:
        """Add these entries to the ends of its tables. A table must reach a token before that token is let go."""
        self._birthplace.check()
        with self._lock:
            if self._held and not self.done:
                held = self._reservation.extend(self._held, tables)
                self._reservation.check_distinct(held)
                self._held, self.tables = held, held.tables

    def advance(self, tokens: int = 0, layers: int = 0, through: int | None = None) -> None:
        """Let go the KV of the first `tokens` tokens, and all KV and state of the model's first `layers` layers.

        With `through`, those layers give only the KV of that many tokens, as in a chunk that is not a prompt's last.
        Let each chunk's tokens go before the next chunk's layers, or those wait until you do.
        This does not wait. On a GPU it takes effect once the work queued on the current stream is finished.
        """
        tokens, layers = integer("tokens", tokens), integer("layers", layers)
        ahead = tokens if through is None else integer("through", through)
        if not (all(0 <= each <= self.whole.tokens for each in (tokens, ahead)) and 0 <= layers < self.whole.layers):
            raise SetupError(f"transfer {self.key!r} has {self.whole.tokens} tokens and {self.whole.layers - 1} layers")
        self._let_go(Mark(tokens, layers) if through is None else Mark(tokens, layers, ahead), None)

    def seal(self, note: bytes = b"") -> None:
        """Let everything go, and allow the commit. Rank 0's note reaches the receiver's rank 0."""
        if type(note) is not bytes:
            raise SetupError(f"the note is of type {type(note).__name__}; give bytes")
        if len(note) > MAX_NOTE_BYTES:
            raise SetupError(f"a note of {len(note)} bytes is too long; use at most {MAX_NOTE_BYTES}")
        self._let_go(self.whole, note)

    def _let_go(self, mark: Mark, note: bytes | None) -> None:
        self._birthplace.check()
        with self._lock:
            if self.done:
                return
            memory = self._reservation.memory
            memory.check_in_place()
            if self._held:
                memory.placement.check_covered(self.tables, self.whole.tokens, mark)
            self._reservation.claim_to_read(self._held)
            self._waiting.append(call := _LetGo(mark, note))
        self._when_written(lambda: self._written(call))

    # The rest is for the transceiver itself, under the lock.

    @property
    def patience(self) -> float:
        return min(self._settings.lease, self._settings.timeout)

    def show(self, id: bytes, peer: object, send: Callable[[Message], None]) -> None:
        """Send the offer to a rank of the first worker that wants it."""
        if self.id not in (None, id):
            return send(Revoked(self.key, id, Failure.of(TransferError(f"another receiver has taken {self.key!r}"))))
        self.id = id
        reader = self.readers.setdefault(peer, Reader(send))
        self.touch()
        tables = self._untold(reader)
        send(Offer(self.key, id, self.mark, self._note, tables, self.whole.tokens, self.lease, self._replica))

    def finish(self, error: TransferError | None) -> None:
        """A receiving rank has ended it. If that was a failure, the other ranks learn the same cause."""
        self._end(error, error)

    def fail(self, error: TransferError) -> None:
        self._end(error, error if isinstance(error, Cancelled) else LeaseLost(f"the sender gave up: {error}"))

    def _end(self, error: TransferError | None, for_readers: TransferError | None) -> None:
        """Bytes that a copy reads from now on are never committed, so the blocks are free at once."""
        if self.done:
            return
        self.error = error
        self._on_end(self)
        if for_readers and self.id is not None:
            for reader in self.readers.values():
                reader.send(Revoked(self.key, self.id, Failure.of(for_readers)))
        self.readers.clear()
        self._announce_end()

    def _written(self, call: _LetGo) -> None:
        """A mark takes effect after this offer's earlier ones, whichever streams they were given on."""
        call.written = True
        while self._waiting and self._waiting[0].written:
            first = self._waiting.popleft()
            self._reach(first.mark, first.note)

    def _reach(self, mark: Mark, note: bytes | None) -> None:
        if self.done or self._note is not None:
            return
        self.mark, self._note = self.mark.join(mark), note
        self.touch()
        for reader in list(self.readers.values()):
            reader.send(Ready(self.key, self.id or b"", self.mark, note, self._untold(reader)))
            if reader.advanced:
                reader.advanced()

    def _untold(self, reader: Reader) -> tuple[bytes, ...]:
        told, reader.told = reader.told, tuple(map(len, self.tables))
        if told == reader.told:
            return ()
        return tuple(table[start:].tobytes() for table, start in zip(self.tables, told or repeat(0), strict=False))
