"""One sending rank, as a receiving rank knows it: its channel, and the inlet that brings its bytes."""

import secrets
from collections.abc import Callable

from transceiver.control.messages import Welcome
from transceiver.control.sockets import Channel
from transceiver.errors import TransferError
from transceiver.layouts.plan import Volume
from transceiver.routes.interface import Inlet


class Source:
    channel: Channel
    volume: Volume
    """The size of what its inlet brings."""

    def __init__(self, rank: int, drop: Callable[[TransferError], None]) -> None:
        self.rank = rank
        self.drop = drop
        self.nonce = secrets.token_bytes(8)
        self.welcome: Welcome | None = None
        self.replica = 0
        self.route = ""
        self.inlet: Inlet | None = None
        """A source with no inlet has no bytes for this rank."""

    def send(self, message: object) -> None:
        self.channel.send(message)
