"""What the two ends of a transfer have in common: a key, a deadline, and one outcome."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import Self

from transceiver.control.messages import MAX_KEY_LENGTH
from transceiver.errors import Cancelled, SetupError, TimedOut, TransferError
from transceiver.memory.reservation import Reservation
from transceiver.runtime.awaiting import Awaitable
from transceiver.runtime.forks import Birthplace
from transceiver.settings import Settings

_REMEMBERED_KEYS = 65536


class Transfer(Awaitable):
    def __init__(self, key: str, settings: Settings, lock: threading.RLock, reservation: Reservation) -> None:
        super().__init__()
        self.key = key
        self.error: TransferError | None = None
        self.ended_at = 0.0
        self._settings, self._lock = settings, lock
        self._reservation = reservation
        self._birthplace = Birthplace()
        self._ended = threading.Event()
        self._waiters: list[Future[None]] = []
        self.touch()

    @property
    def done(self) -> bool:
        """It has ended, with `error` or with a commit, and its blocks are the caller's again."""
        self._birthplace.check()
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once committed, or raise why not. The transfer's deadline bounds the wait."""
        self._birthplace.check()
        self._assist()
        self._ended.wait()
        if self.error:
            raise self.error

    def cancel(self) -> None:
        """Unless its worker has committed already. This does not wait, so the blocks are in use until `done`."""
        self._birthplace.check()
        with self._lock:
            self.fail(Cancelled(f"transfer {self.key!r} was cancelled"))

    def close(self) -> None:
        """Cancel it and wait. On return its blocks may be reused."""
        self.cancel()
        self._ended.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is for the transceiver itself, under the lock.

    def fail(self, error: TransferError) -> None:
        raise NotImplementedError

    def time_out(self, error: TransferError) -> None:
        self.fail(error)

    def abandon(self, error: TransferError) -> None:
        """Fail without waiting for any other rank."""
        self.fail(error)

    def force_end(self, error: TransferError) -> None:
        """Its rank has failed and no copy is left, so it ends whatever state it was left in."""
        if not self.done:
            self.error = self.error or error
            self._announce_end()

    @property
    def patience(self) -> float:
        return self._settings.timeout

    def touch(self) -> None:
        self._deadline = self._settings.clock() + self.patience

    def expire(self) -> None:
        if self._settings.clock() > self._deadline:
            self.time_out(TimedOut(f"transfer {self.key!r} made no progress for {self.patience:g} s"))

    def _assist(self) -> None:
        """Do what the caller's thread can for the transfer, before it sleeps."""

    def _ending(self) -> Future[None]:
        self._birthplace.check()
        waiter = Future[None]()
        with self._lock:
            if self.done:
                waiter.set_result(None)
            else:
                self._waiters.append(waiter)
        return waiter

    def _announce_end(self) -> None:
        self._reservation.release()
        self.ended_at = self._settings.clock()
        self._ended.set()
        for waiter in self._waiters:
            if waiter.set_running_or_notify_cancel():
                waiter.set_result(None)
        self._settings.changed()


class UsedKeys:
    """The most recent keys. A key names one transfer, so a late message can never be taken for a newer one's."""

    def __init__(self) -> None:
        self._keys: OrderedDict[str, str] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def cause(self, key: str) -> str:
        return self._keys[key]

    def record(self, key: str, cause: str) -> None:
        """Remember why that transfer ended, for a peer that asks late."""
        if key in self._keys:
            self._keys[key] = cause[:200]

    def claim(self, key: str) -> None:
        if type(key) is not str or key.encode(errors="replace").decode() != key:
            raise SetupError(f"the key {key!r:.60} is not text; give a str")
        if len(key) > MAX_KEY_LENGTH:
            raise SetupError(f"a key of {len(key)} characters is too long; use at most {MAX_KEY_LENGTH}")
        if key in self._keys:
            raise SetupError(f"the key {key!r} has been used; give each transfer a new one")
        self._keys[key] = ""
        if len(self._keys) > _REMEMBERED_KEYS:
            self._keys.popitem(last=False)
