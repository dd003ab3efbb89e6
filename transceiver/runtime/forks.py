"""A forked child has a copy of a rank, but none of its threads, so anything that it asked of the rank would hang."""

import os

from transceiver.errors import SetupError

_forks = 0
"""Between the first process that imported this module and the present one."""


def _count() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count)


class Birthplace:
    """The process that made this."""

    def __init__(self) -> None:
        self._forks = _forks

    def check(self) -> None:
        """Call it before taking a lock, which a thread of the parent may have held at the fork."""
        if self._forks != _forks:
            raise SetupError(
                "this rank was made before a fork; spawn the process instead, and make its Sender or Receiver there"
            )
