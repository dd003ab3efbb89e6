"""Who holds what: a worker's TP/PP layout, and the one ownership rule."""

import re
from dataclasses import dataclass

from transceiver.cache import CacheSpec, Component, Group
from transceiver.errors import SetupError

MAX_RANKS = 1024
_EXAMPLE = "write it like tp=2,pp=2 or tp=2,layers=20+32"


@dataclass(frozen=True)
class Layout:
    """`pp` stages of `tp` ranks each. `layers` gives the stages' layer counts; empty means an even split."""

    tp: int = 1
    pp: int = 1
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if min(self.tp, self.pp, *self.layers) < 1:
            raise SetupError("tp, pp and each stage's layer count must be at least 1")
        if self.ranks > MAX_RANKS:
            raise SetupError(f"tp={self.tp},pp={self.pp} makes {self.ranks} ranks; use at most {MAX_RANKS}")
        if self.layers and len(self.layers) != self.pp:
            raise SetupError(f"pp={self.pp} disagrees with the {len(self.layers)} stages in layers=; leave pp out")

    @classmethod
    def parse(cls, text: str) -> "Layout":
        values: dict[str, tuple[int, ...]] = {}
        for part in text.lower().split(","):
            name, _, value = (word.strip() for word in part.partition("="))
            numbers = [number.strip() for number in value.split("+")]
            known = name == "layers" or (name in ("tp", "pp") and len(numbers) == 1)
            if not known or not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
                raise SetupError(f"cannot read {part.strip()[:40]!r} in the layout {text[:80]!r}; {_EXAMPLE}")
            if name in values:
                raise SetupError(f"the layout {text[:80]!r} gives {name} twice; {_EXAMPLE}")
            values[name] = tuple(map(int, numbers))
        layers = values.get("layers", ())
        return cls(values.get("tp", (1,))[0], values.get("pp", (len(layers) or 1,))[0], layers)

    def __str__(self) -> str:
        stages = f"layers={'+'.join(map(str, self.layers))}" if self.layers else f"pp={self.pp}"
        return f"tp={self.tp},{stages}"

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def check(self, spec: CacheSpec) -> None:
        """Refuse a layout that this cache cannot have."""
        for group in spec.groups:
            if group.heads % self.tp:
                *most, last = (str(n) for n in range(1, MAX_RANKS + 1) if all(g.heads % n == 0 for g in spec.groups))
                choices = f"{', '.join(most)} or {last}" if most else last
                raise SetupError(
                    f"tp={self.tp} does not divide this model's {group.heads} {group.name} heads; use {choices}"
                )
        if self.layers and sum(self.layers) != spec.layers:
            raise SetupError(f"the stages of {self} have {sum(self.layers)} layers; make them add up to {spec.layers}")
        if self.pp > spec.layers:
            raise SetupError(f"pp={self.pp} is more than this model's {spec.layers} layers; use at most {spec.layers}")

    def stage_layers(self, stage: int, total: int) -> range:
        if self.layers:
            start = sum(self.layers[:stage])
            return range(start, start + self.layers[stage])
        size, extra = divmod(total, self.pp)
        start = stage * size + min(stage, extra)
        return range(start, start + size + (stage < extra))

    def shards(self, spec: CacheSpec) -> list["Shard"]:
        return [Shard(spec, self, rank) for rank in range(self.ranks)]


@dataclass(frozen=True)
class Shard:
    """One rank's part of a cache: a range of each layer's heads, and exactly the units that those heads read."""

    spec: CacheSpec
    layout: Layout
    rank: int

    def __post_init__(self) -> None:
        self.layout.check(self.spec)
        if not 0 <= self.rank < self.layout.ranks:
            raise SetupError(f"{self.layout} has no rank {self.rank}")

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.layout.tp

    @property
    def layers(self) -> range:
        return self.layout.stage_layers(self.stage, self.spec.layers)

    def layers_of(self, group: Group) -> list[int]:
        held = self.layers
        return [layer for layer in group.layers if layer in held]

    def heads(self, group: Group) -> range:
        count = group.heads // self.layout.tp
        return range(self.tp_rank * count, (self.tp_rank + 1) * count)

    def units(self, group: Group, component: Component) -> range:
        heads, readers = self.heads(group), group.heads // component.units
        return range(heads[0] // readers, heads[-1] // readers + 1)

    def layer_bytes(self, group: Group) -> int:
        """Bytes of one of the group's layers here, for one token or one request."""
        return sum(len(self.units(group, c)) * c.unit_bytes for c in group.components)

    def request_bytes(self, tokens: int) -> int:
        return sum(
            len(self.layers_of(group)) * self.layer_bytes(group) * group.count(tokens) for group in self.spec.groups
        )
