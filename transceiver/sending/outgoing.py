"""The sender's end of one transfer, on one rank: the caller's calls, and the actions of its state machine."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from transceiver.control.messages import MAX_NOTE_BYTES, Failure, Offer, Ready, Revoked
from transceiver.errors import Cancelled, LeaseLost, SetupError, TransferError, integer
from transceiver.layouts.mark import Mark
from transceiver.memory.lease import Lease
from transceiver.memory.reservation import Reservation
from transceiver.memory.tables import NO_TABLES, FlatTables, GivenTables
from transceiver.routes.interface import Reader
from transceiver.sending.states import AWAITED, Action, Event, State, step
from transceiver.transfer import Home, Transfer


@dataclass
class _Release:
    """A call of `advance` or `seal`. It takes effect once the device has written what it releases."""

    mark: Mark
    note: bytes | None
    is_written: bool = False


class Outgoing(Transfer):
    """An offer. The caller leaves its blocks unchanged until it is `done`, or until `close` returns."""

    def __init__(
        self,
        home: Home,
        key: str,
        reservation: Reservation,
        timeout: float,
        tables: FlatTables,
        replica: int,
        lease: Lease,
    ) -> None:
        """A rank of another replica has `NO_TABLES`."""
        super().__init__(home, key, reservation, min(home.settings.lease, timeout))
        self.state = State.UNWANTED
        self.id: bytes | None = None
        self.tables = tables
        self.lease = lease
        self.mark = Mark()
        self.whole = Mark(self.tokens, home.memory.shard.spec.layers + 1)
        self.readers: dict[Reader, FlatTables | None] = {}
        """Each receiving rank that has been sent the offer, and the tables that it knows."""
        self._replica = replica
        self._note: bytes | None = None
        self._releases: deque[_Release] = deque()

    def extend(self, tables: GivenTables) -> None:
        """Add these entries to the ends of its tables. A table must reach a token before that token is released."""
        self._check_process()
        with self._lock:
            if self.tables is not NO_TABLES and not self._ended:
                longer = self._reservation.rules.extend(self.tables, tables)
                self._reservation.check_distinct(longer)
                self.tables = longer

    def advance(self, tokens: int = 0, layers: int = 0, through: int | None = None) -> None:
        """Release the KV of the first `tokens` tokens, and all KV and state of the model's first `layers` layers.

        With `through`, those layers give only the KV of that many tokens, as in a chunk that is not a prompt's last.
        Release each chunk's tokens before the next chunk's layers, or those layers wait until you do.
        This does not wait. On a GPU it takes effect once the work queued on the current stream is finished.
        """
        tokens, layers = integer("tokens", tokens), integer("layers", layers)
        ahead = tokens if through is None else integer("through", through)
        if not (0 <= tokens <= self.tokens and 0 <= ahead <= self.tokens and 0 <= layers < self.whole.layers):
            raise SetupError(f"transfer {self.key!r} has {self.tokens} tokens and {self.whole.layers - 1} layers")
        self._release(_Release(Mark(tokens, layers) if through is None else Mark(tokens, layers, ahead), None))

    def seal(self, note: bytes = b"") -> None:
        """Release everything, and allow the commit. Rank 0's note reaches the receiver's rank 0."""
        if type(note) is not bytes:
            raise SetupError(f"the note is of type {type(note).__name__}; give bytes")
        if len(note) > MAX_NOTE_BYTES:
            raise SetupError(f"a note of {len(note)} bytes is too long; use at most {MAX_NOTE_BYTES}")
        self._release(_Release(self.whole, note))

    # The rest is for the transceiver itself, under the lock.

    def show(self, id: bytes, reader: Reader) -> None:
        """The first worker that wants the offer gets it."""
        if self.id not in (None, id):
            taken = TransferError(f"another receiver has taken {self.key!r}")
            return reader.send(Revoked(self.key, id, Failure.of(taken)))
        self.id = id
        self.readers.setdefault(reader)
        self.touch()
        self._step(Event.WANT)

    def finish(self, error: TransferError | None) -> None:
        """A receiving rank has ended the transfer. If that was a failure, the other ranks learn the same cause."""
        self._step(Event.FAIL if error else Event.COMMIT, error, error)

    def fail(self, error: TransferError) -> None:
        for_readers = error if isinstance(error, Cancelled) else LeaseLost(f"the sender gave up: {error}")
        self._step(Event.FAIL, error, for_readers)

    def _release(self, release: _Release) -> None:
        self._check_process()
        with self._lock:
            if self._ended:
                return
            self._home.memory.check_in_place()
            if self.tables is not NO_TABLES:
                self._reservation.rules.check_covered(self.tables, release.mark)
                self._reservation.claim_to_read(self.tables)
            self._releases.append(release)
        self._home.copier.after_caller(partial(self._written, release))

    def _written(self, written: _Release) -> None:
        """A release takes effect after this offer's earlier ones, whichever streams they were given on."""
        written.is_written = True
        while self._releases and self._releases[0].is_written:
            release = self._releases.popleft()
            if self._note is not None:
                continue
            self.touch()
            before, self.mark = self.mark, self.mark.join(release.mark)
            self._note = release.note
            if release.note is not None:
                self._step(Event.SEAL)
            elif self.mark != before:
                self._step(Event.ADVANCE)

    def _step(self, event: Event, error: TransferError | None = None, for_readers: TransferError | None = None) -> None:
        self.state, actions = step(self.state, event)
        id = self.id or b""
        for action in actions:
            match action:
                case Action.SHOW:
                    for reader in [reader for reader, known in self.readers.items() if known is None]:
                        facts = self.tokens, self.lease, self._replica
                        reader.send(Offer(self.key, id, self.mark, self._note, self._news(reader), *facts))
                case Action.ANNOUNCE:
                    for reader in list(self.readers):
                        reader.send(Ready(self.key, id, self.mark, self._note, self._news(reader)))
                        reader.update(self)
                case Action.REVOKE:
                    assert for_readers
                    for reader in self.readers:
                        reader.send(Revoked(self.key, id, Failure.of(for_readers)))
                case Action.END:
                    self.error = error
                    self._end()

    def _end(self) -> None:
        """Bytes that a copy reads from now on are never committed, so the blocks are free at once."""
        super()._end()
        for reader in self.readers:
            reader.update(self)

    def _news(self, reader: Reader) -> tuple[bytes, ...]:
        """The entries of its tables that the reader has not been sent."""
        known, self.readers[reader] = self.readers[reader], self.tables
        if known is self.tables:
            return ()
        tables = self.tables.split()
        starts = map(len, known.split()) if known else [0] * len(tables)
        return tuple(table[start:].tobytes() for table, start in zip(tables, starts, strict=True))

    def _awaited(self) -> str:
        return AWAITED[self.state]
