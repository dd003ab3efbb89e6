"""The offers of one rank of a context server.

KV leaves as each step ends. Over UCX the first layers' part leaves sooner, while the later ones are being computed.
"""

from collections import Counter
from typing import NamedTuple

from disagg.connectors.vllm.memory import Cache
from disagg.connectors.vllm.orders import Orders, Progress
from transceiver import Outgoing, Sender, SetupError, TransceiverError

LEAST_BYTES = 16 << 20
"""Letting layers go costs the model's thread some time, so they wait until they add up to this."""


class Prefix(NamedTuple):
    """The model's first `layers`, and what this rank holds of them for each tile of tokens and for each request."""

    layers: int
    tile_bytes: int
    state_bytes: int


def _prefixes_of(cache: Cache) -> dict[str, Prefix]:
    """For each attention layer, those that have run once it has. A recurrent layer announces nothing."""
    layers = [layer for layer in cache.layers if not layer.group.optional]
    modules = Counter(layer.group.layers for layer in layers)
    prefixes, tile_bytes, state_bytes = {}, 0, 0
    for layer in layers:
        size = cache.shard.layer_bytes(layer.group)
        if layer.group.per_token:
            tile_bytes += size
            # Another part of the same layer may not have run yet.
            if modules[layer.group.layers] == 1:
                prefixes[layer.name] = Prefix(layer.group.layers[0] + 1, tile_bytes, state_bytes)
        else:
            state_bytes += size
    return prefixes


class Departure:
    def __init__(self, offer: Outgoing, cache: Cache) -> None:
        self.offer, self._cache = offer, cache
        self._tiles_gone = self._bytes_gone = 0
        """The tiles that earlier steps have released, and the bytes that this one has."""
        self._extended: Progress | None = None

    def after_layers(self, step: Progress, prefix: Prefix) -> None:
        tiles = step.tokens // self._cache.tile
        ready = (tiles - self._tiles_gone) * prefix.tile_bytes + (prefix.state_bytes if step.with_states else 0)
        if ready - self._bytes_gone >= LEAST_BYTES:
            self._bytes_gone = ready
            self._extend(step)
            self.offer.advance(layers=prefix.layers, through=None if step.with_states else tiles)

    def take_back_layers(self) -> None:
        """Those that have left may be out of date, and nothing is sent twice."""
        if self._bytes_gone:
            self.offer.cancel()

    def after_step(self, step: Progress) -> None:
        self._extend(step)
        if step.digest:
            self.offer.seal(step.digest)
        else:
            self._tiles_gone, self._bytes_gone = step.tokens // self._cache.tile, 0
            self.offer.advance(self._tiles_gone)

    def _extend(self, step: Progress) -> None:
        """Once for each step, and as late as may be, since the GPU is idle until the step has begun."""
        if step is not self._extended:
            self._extended = step
            self.offer.extend(self._cache.tables(step.blocks))


class Departures:
    def __init__(self, sender: Sender, cache: Cache) -> None:
        self.sender, self._cache = sender, cache
        self._open: dict[str, Departure] = {}
        self._refused: list[tuple[str, TransceiverError | None]] = []
        self._stepping: list[tuple[Departure, Progress]] = []
        self._by_layer: list[tuple[Departure, Progress]] = []
        self._prefixes = _prefixes_of(cache)
        self._layers_run = 0

    def before_forward(self, orders: Orders) -> None:
        for key, tokens in orders.offers:
            try:
                self._open[key] = Departure(self.sender.offer(key, self._cache.tiles(tokens)), self._cache)
            except SetupError as error:  # The key comes from a caller.
                self._refused.append((key, error))
        for key in self._open.keys() & orders.withdrawals:
            self._open[key].offer.cancel()
        self._stepping = [(self._open[step.key], step) for step in orders.progress if step.key in self._open]
        # A direct copy is so quick that hiding it would save less than the calls cost.
        if self._stepping and self.sender.uses_ucx:
            self._by_layer = [(each, step) for each, step in self._stepping if step.by_layer]

    def after_layer(self, name: str) -> None:
        if not (prefix := self._prefixes.get(name)):
            return
        if prefix.layers > self._layers_run:
            self._layers_run = prefix.layers
            for departure, step in self._by_layer:
                departure.after_layers(step, prefix)
        else:
            # This model runs a layer again in one step, and overwrites its KV. From now on a step leaves only whole.
            self._prefixes = {}
            for departure, _ in self._by_layer:
                departure.take_back_layers()

    def after_forward(self) -> None:
        """On a GPU the step is only queued, and each offer follows the stream."""
        for departure, step in self._stepping:
            departure.after_step(step)
        self._stepping, self._by_layer = [], []
        self._layers_run = 0

    def take_ended(self) -> list[tuple[str, TransceiverError | None]]:
        """Each one's key, and why it was not committed."""
        refused, self._refused = self._refused, []
        done = [key for key, each in self._open.items() if each.offer.done]
        return refused + [(key, self._open.pop(key).offer.error) for key in done]
