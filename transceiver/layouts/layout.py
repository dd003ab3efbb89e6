"""Who holds what: a worker's TP/PP layout, and the one ownership rule."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from transceiver.errors import SetupError, require_type
from transceiver.layouts.cache import CacheSpec, Component, Group, normalise

MAX_RANKS = 1024
MAX_CP_BLOCK = 1 << 16
_EXAMPLE = "write it like tp=2,pp=2 or tp=2,layers=20+32"
_NAMES = ("tp", "pp", "attention_dp", "cp", "cp_block")


class Deal(NamedTuple):
    """The tokens that are dealt out to a rank: of every `period` tokens, the `length` that start at `phase`."""

    period: int
    phase: int
    length: int

    def has(self, token: int) -> bool:
        return 0 <= token % self.period - self.phase < self.length

    def below(self, token: int) -> int:
        """How many dealt tokens come before this token. That is the token's place in the memory of its rank."""
        return token // self.period * self.length + min(max(token % self.period - self.phase, 0), self.length)


EVERY_TOKEN = Deal(1 << 30, 0, 1 << 30)


@dataclass(frozen=True)
class Layout:
    """`pp` stages of `cp` times `tp` ranks each. `layers` gives the stages' layer counts; empty means an even split."""

    tp: int = 1
    pp: int = 1
    layers: tuple[int, ...] = ()
    attention_dp: int = 1
    """The `tp` ranks form this many replicas. One replica holds a request's whole cache, and the others none of it."""
    cp: int = 1
    """KV is dealt out to this many sets of `tp` ranks in turn, `cp_block` tokens at a time. Each has all the state."""
    cp_block: int = 16

    def __post_init__(self) -> None:
        normalise(self, *_NAMES, layers=int)
        if min(self.tp, self.pp, self.attention_dp, self.cp, self.cp_block, *self.layers) < 1:
            raise SetupError("every number in a layout must be at least 1")
        if self.ranks > MAX_RANKS or self.cp_block > MAX_CP_BLOCK:
            limits = f"{MAX_RANKS} ranks and a cp_block of {MAX_CP_BLOCK}"
            raise SetupError(f"{str(self)[:80]} is too large; use at most {limits}")
        if self.tp % self.attention_dp:
            raise SetupError(f"attention_dp={self.attention_dp} does not divide tp={self.tp}; make tp a multiple of it")
        if self.layers and len(self.layers) != self.pp:
            raise SetupError(f"pp={self.pp} disagrees with the {len(self.layers)} stages in layers=; leave pp out")

    @classmethod
    def parse(cls, text: str) -> "Layout":
        values: dict[str, tuple[int, ...]] = {}
        for part in text.lower().split(","):
            name, _, value = (word.strip() for word in part.partition("="))
            numbers = [number.strip() for number in value.split("+")]
            known = name == "layers" or (name in _NAMES and len(numbers) == 1)
            if not known or not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
                raise SetupError(f"cannot read {part.strip()[:40]!r} in the layout {text[:80]!r}; {_EXAMPLE}")
            if name in values:
                raise SetupError(f"the layout {text[:80]!r} gives {name} twice; {_EXAMPLE}")
            values[name] = tuple(map(int, numbers))
        layers = values.pop("layers", ())
        values.setdefault("pp", (len(layers) or 1,))
        return cls(layers=layers, **{name: numbers[0] for name, numbers in values.items()})

    def __str__(self) -> str:
        stages = f"layers={'+'.join(map(str, self.layers))}" if self.layers else f"pp={self.pp}"
        more = [f",{name}={getattr(self, name)}" for name in _NAMES[2:] if getattr(self, name) != getattr(Layout, name)]
        return f"tp={self.tp},{stages}{''.join(more)}"

    @property
    def width(self) -> int:
        """How many ranks one stage has."""
        return self.cp * self.tp

    @property
    def cache_tp(self) -> int:
        """How many ranks divide a request's heads among them."""
        return self.tp // self.attention_dp

    @property
    def ranks(self) -> int:
        return self.width * self.pp

    def check(self, spec: CacheSpec) -> None:
        """Refuse a layout that this cache cannot have."""
        for group in spec.groups:
            if group.heads % self.cache_tp:
                *most, last = (str(n) for n in range(1, MAX_RANKS + 1) if all(g.heads % n == 0 for g in spec.groups))
                choices = f"{', '.join(most)} or {last}" if most else last
                ways = f"tp/attention_dp={self.cache_tp}" if self.attention_dp > 1 else f"tp={self.tp}"
                raise SetupError(f"{ways} does not divide this model's {group.heads} {group.name} heads; use {choices}")
        if self.layers and sum(self.layers) != spec.layers:
            raise SetupError(f"the stages have {sum(self.layers)} layers; make them add up to {spec.layers}")
        if self.pp > spec.layers:
            raise SetupError(f"pp={self.pp} is more than this model's {spec.layers} layers; use at most {spec.layers}")

    def stage_layers(self, stage: int, total: int) -> range:
        if self.layers:
            start = sum(self.layers[:stage])
            return range(start, start + self.layers[stage])
        size, extra = divmod(total, self.pp)
        return range(stage * size + min(stage, extra), (stage + 1) * size + min(stage + 1, extra))

    def shards(self, spec: CacheSpec) -> list["Shard"]:
        return [Shard(spec, self, rank) for rank in range(self.ranks)]


@dataclass(frozen=True)
class Shard:
    """One rank's part of a cache: a range of each layer's heads, and exactly the units that those heads read."""

    spec: CacheSpec
    layout: Layout
    rank: int

    def __post_init__(self) -> None:
        require_type("spec", self.spec, CacheSpec, "a CacheSpec")
        require_type("layout", self.layout, Layout, "a Layout, such as Layout.parse('tp=2')")
        normalise(self, "rank")
        self.layout.check(self.spec)
        if not 0 <= self.rank < self.layout.ranks:
            raise SetupError(f"{self.layout} has no rank {self.rank}")

    @property
    def stage(self) -> int:
        return self.rank // self.layout.width

    @property
    def tp_rank(self) -> int:
        return self.rank % self.layout.tp

    @property
    def cp_rank(self) -> int:
        return self.rank % self.layout.width // self.layout.tp

    @cached_property
    def replica(self) -> int:
        return self.tp_rank // self.layout.cache_tp

    @property
    def twin(self) -> int:
        """The rank of the first replica that holds what this one does."""
        return self.rank - self.replica * self.layout.cache_tp

    @property
    def layers(self) -> range:
        return self.layout.stage_layers(self.stage, self.spec.layers)

    def layers_of(self, group: Group | str) -> list[int]:
        """The group's layers that this rank holds. Those that follow the model's last lie on the last stage."""
        held, last = self.layers, self.spec.layers - 1
        return [layer for layer in self.spec.group(group).layers if (layer if layer < last else last) in held]

    def place(self, wire_name: str, layer: int) -> tuple[int, int]:
        """The index of the group that holds this layer of that kind, and the layer's position in its `layers_of`."""
        return self._places[wire_name, layer]

    @cached_property
    def _places(self) -> dict[tuple[str, int], tuple[int, int]]:
        return {
            (group.wire_name, layer): (index, position)
            for index, group in enumerate(self.spec.groups)
            for position, layer in enumerate(self.layers_of(group))
        }

    @cached_property
    def token_deal(self) -> Deal:
        """Which tokens' KV this rank holds."""
        cp, size = self.layout.cp, self.layout.cp_block
        return Deal(cp * size, self.cp_rank * size, size) if cp > 1 else EVERY_TOKEN

    def deal(self, group: Group | str) -> Deal:
        return self.token_deal if self.spec.group(group).per_token else EVERY_TOKEN

    def heads(self, group: Group | str) -> range:
        ranks = self.layout.cache_tp
        count = self.spec.group(group).heads // ranks
        first = self.rank % ranks * count
        return range(first, first + count)

    def units(self, group: Group | str, component: Component | str) -> range:
        group = self.spec.group(group)
        if not isinstance(component, Component):
            component = group.component(component)
        heads = self.heads(group)
        heads_per_unit = group.heads // component.units
        return range(heads[0] // heads_per_unit, heads[-1] // heads_per_unit + 1)

    def layer_bytes(self, group: Group | str) -> int:
        """The bytes that this rank holds of one of the group's layers, for one token or for one state."""
        group = self.spec.group(group)
        return sum(len(self.units(group, c)) * c.unit_bytes for c in group.components)

    def request_bytes(self, tokens: int) -> int:
        total = 0
        deal = self.token_deal
        for group in self.spec.groups:
            held = deal.below(tokens) - deal.below(group.first_token(tokens)) if group.per_token else 1
            total += len(self.layers_of(group)) * self.layer_bytes(group) * held
        return total
