"""What a rank asks of the part that runs its copies."""

from collections.abc import Callable
from typing import Protocol

from transceiver.copy.jobs import Copy, Jobs

Done = Callable[[Exception | None], None]


class Copier(Protocol):
    """Runs copies off the caller's thread. Callbacks run under the rank's lock, in the order of the calls."""

    def prepare(self, jobs: Jobs) -> None:
        """Compile and load all that these jobs need. This may take seconds, so call it without the lock."""

    def copy(self, copy: Copy, done: Done) -> None:
        """The copy fails if the rank's memory has moved. A small one may be done before this call returns."""

    def follow_caller(self) -> None:
        """Hold later copies until the device work that the calling thread has queued is finished."""

    def after_caller(self, action: Callable[[], None]) -> None:
        """Run `action` once the device work that the calling thread has queued is finished.

        If there is none, the action may overtake earlier ones.
        """

    def after_copies(self, done: Done) -> None:
        """Call `done` once every copy that has been started is done."""

    def assist(self, finished: Callable[[], bool]) -> None:
        """The caller is about to wait for `finished`. It may see the copies out itself, and save a thread's waking."""

    def close(self) -> None:
        """See every copy out. Call it without the lock."""
