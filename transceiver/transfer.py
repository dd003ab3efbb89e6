"""What the two ends of a transfer have in common: a key, a deadline, and one outcome."""

import threading
from abc import abstractmethod
from collections import OrderedDict
from concurrent.futures import Future
from typing import Protocol, Self

from transceiver.control.messages import MAX_KEY_LENGTH
from transceiver.copy.copier import Copier
from transceiver.errors import Cancelled, SetupError, TimedOut, TransferError
from transceiver.memory.memory import Memory
from transceiver.memory.reservation import Reservation
from transceiver.runtime.awaiting import Awaitable
from transceiver.runtime.forks import Birthplace
from transceiver.runtime.loop import Loop
from transceiver.settings import Settings

_REMEMBERED_KEYS = 65536


class Home(Protocol):
    """The rank that a transfer belongs to."""

    name: str
    memory: Memory
    settings: Settings
    loop: Loop
    copier: Copier
    birthplace: Birthplace

    def forget(self, transfer: "Transfer") -> None:
        """The transfer has ended."""

    def notify(self) -> None:
        """Tell the caller that a transfer has news."""

    def give_up(self, error: TransferError) -> None:
        """Serve no more, since the worker's ranks could no longer agree."""


class Transfer(Awaitable):
    def __init__(self, home: Home, key: str, reservation: Reservation, timeout: float) -> None:
        self.key = key
        self.tokens = reservation.tokens
        self.error: TransferError | None = None
        self.ended_at = 0.0
        self._home = home
        self._lock = home.loop.lock
        self._clock = home.settings.clock
        self._check_process = home.birthplace.check
        self._reservation = reservation
        self.timeout = timeout
        self._deadline = self._clock() + timeout
        self._ended = False
        self._latch = threading.Lock()
        """Held until the transfer ends. A `threading.Event` would cost several times as much."""
        self._latch.acquire()
        self._waiters: list[Future[None]] = []

    @property
    def done(self) -> bool:
        """Whether it has ended, with `error` or with a commit. Its blocks are then the caller's again."""
        self._check_process()
        return self._ended

    def wait(self) -> None:
        """Return once it is committed, or raise why not. It raises `TimedOut` after `timeout` without progress."""
        self._check_process()
        self._assist()
        with self._latch:
            if self.error:
                raise self.error

    def cancel(self) -> None:
        """End it, unless its worker has committed already. This does not wait: the blocks are in use until `done`."""
        self._check_process()
        with self._lock:
            if not self._ended:
                self.fail(Cancelled(f"transfer {self.key!r} was cancelled by {self._home.name}"))

    def close(self) -> None:
        """Cancel it and wait. On return its blocks may be reused."""
        self.cancel()
        with self._latch:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is for the transceiver itself, under the lock.

    @abstractmethod
    def fail(self, error: TransferError) -> None:
        """End with this error, unless the outcome is no longer this rank's to choose."""

    def abandon(self, error: TransferError) -> None:
        """Fail without waiting for any other rank."""
        self.fail(error)

    def force_end(self, error: TransferError) -> None:
        """The rank has failed and no copy is left, so the transfer ends whatever state it was left in."""
        if not self._ended:
            self.error = self.error or error
            self._end()

    def touch(self) -> None:
        """Note that the transfer has made progress."""
        self._deadline = self._clock() + self.timeout

    def expire(self) -> None:
        if self._clock() > self._deadline:
            stalled = f"transfer {self.key!r} made no progress for {self.timeout:g} s"
            self._time_out(TimedOut(f"{stalled}, while {self._home.name} waited for {self._awaited()}"))

    @abstractmethod
    def _awaited(self) -> str:
        """The step that the transfer is waiting for, in words."""

    def _time_out(self, error: TransferError) -> None:
        self.fail(error)

    def _assist(self) -> None:
        """Do what the caller's thread can for the transfer, before that thread sleeps."""

    def _ending(self) -> Future[None]:
        self._check_process()
        waiter = Future[None]()
        with self._lock:
            self._waiters.append(waiter)
            if self._ended:
                wake(self._waiters)
        return waiter

    def _end(self) -> None:
        """Give the blocks to the caller. Its rank has revoked any lease by then."""
        self._home.loop.serial(self._home.forget, self)
        self._reservation.release()
        self.ended_at = self._clock()
        self._ended = True
        self._latch.release()
        wake(self._waiters)
        self._home.notify()


def wake(waiters: list[Future[None]]) -> None:
    while waiters:
        waiter = waiters.pop()
        if waiter.set_running_or_notify_cancel():
            waiter.set_result(None)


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
