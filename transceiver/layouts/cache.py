"""What a cache holds, as data in global coordinates: no rank, layout or address appears here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from transceiver.errors import SetupError, integer, items, require_type


class Format(NamedTuple):
    """How many bits a floating-point dtype has, apart from its sign."""

    exponent: int
    mantissa: int

    def within(self, other: "Format") -> bool:
        """Whether the other format can hold every value of this one exactly."""
        return self.exponent <= other.exponent and self.mantissa <= other.mantissa


DTYPES = {
    "float32": Format(8, 23),
    "bfloat16": Format(8, 7),
    "float16": Format(5, 10),
    "float8_e4m3fn": Format(4, 3),
    "float8_e5m2": Format(5, 2),
}
"""The dtypes that a receiver can convert."""
_UNCONVERTED = {
    1: ("uint8", "int8", "bool", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
    2: ("uint16", "int16"),
    4: ("uint32", "int32", "complex32"),
    8: ("uint64", "int64", "float64", "complex64"),
    16: ("complex128",),
}
ITEM_BYTES = {name: (1 + sum(bits)) // 8 for name, bits in DTYPES.items()}
ITEM_BYTES |= {name: size for size, names in _UNCONVERTED.items() for name in names}


@dataclass(frozen=True)
class Component:
    """One tensor of a layer: `units` slices of `shape`, sharded by unit.

    A unit is a head, or a group of heads that share it (a KV head, a Mamba2 group).
    """

    name: str
    dtype: str
    """PyTorch's name for the dtype. A `torch.dtype` may be given, and is stored as its name."""
    units: int
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        require_type("a component's name", self.name, str, "a str")
        normalise(self, "units", shape=int)
        if type(self.dtype).__module__ == "torch":
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        if not isinstance(self.dtype, str) or self.dtype not in ITEM_BYTES:
            raise SetupError(f"{self.name} has the unknown dtype {self.dtype!r}; use one of {', '.join(ITEM_BYTES)}")
        if not 1 <= len(self.shape) <= 2 or min(self.units, *self.shape) < 1:
            raise SetupError(f"{self.name} needs at least one unit and one or two axes, each of size 1 or more")

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def unit_bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


@dataclass(frozen=True)
class Group:
    """Like layers, which share a block table. They hold their components once per token, or once per request."""

    name: str
    layers: tuple[int, ...]
    heads: int
    per_token: bool
    components: tuple[Component, ...]
    window: int = 0
    """If set, only that many of the last tokens are kept. Table entries for earlier blocks are never used."""
    optional: bool = False
    """The group travels only if both sides have it. Its layers may follow the model's last, as a drafter's do."""
    kind: str = ""
    """Groups of one kind differ only in their layers, which the two sides may divide among them differently."""

    def __post_init__(self) -> None:
        require_type("a group's name", self.name, str, "a str")
        require_type("a group's kind", self.kind, str, "a str")
        normalise(self, "heads", "window", layers=int, components=Component)
        if type(self.per_token) is not bool or type(self.optional) is not bool:
            raise SetupError(f"per_token and optional of the {self.name} group must be True or False")
        if not self.components or len({component.name for component in self.components}) < len(self.components):
            raise SetupError(f"the {self.name} group needs one or more components, each with a name of its own")
        if self.window < 0 or (self.window and not self.per_token):
            raise SetupError(f"the {self.name} group cannot have a window of {self.window} tokens")
        for component in self.components:
            if self.heads < 1 or self.heads % component.units:
                raise SetupError(
                    f"{self.heads} {self.name} heads cannot be shared evenly among the {component.units} "
                    f"heads or groups of {component.name}"
                )

    def component(self, name: str) -> Component:
        components = {component.name: component for component in self.components}
        check_names(f"{self.name} components", [name], components)
        return components[name]

    @property
    def wire_name(self) -> str:
        """The name by which the other side knows this group's layers."""
        return self.kind or self.name

    def first_token(self, tokens: int) -> int:
        """The first token that the group still holds, in a request of that length."""
        return max(0, tokens - self.window) if self.window else 0

    def count(self, tokens: int, have: int = 0) -> int:
        """How many times a request holds the components, apart from its first `have` tokens."""
        return tokens - max(have, self.first_token(tokens)) if self.per_token else 1

    @property
    def nbytes(self) -> int:
        """The bytes of all the group's layers for one token, or for one request if the group is a state."""
        return len(self.layers) * sum(c.units * c.unit_bytes for c in self.components)


@dataclass(frozen=True)
class CacheSpec:
    """A whole model's cache. A layer may be in several groups, or in none."""

    layers: int
    groups: tuple[Group, ...]

    def __post_init__(self) -> None:
        normalise(self, "layers", groups=Group)
        if not self.groups or len({group.name for group in self.groups}) < len(self.groups):
            raise SetupError("a cache needs one or more groups, each with a name of its own")
        for group in self.groups:
            valid = {layer for layer in group.layers if layer >= 0 and (layer < self.layers or group.optional)}
            if list(group.layers) != sorted(valid):
                raise SetupError(f"the {group.name} layers must be distinct, ascending and below {self.layers}")
        if len({group.wire_name for group in self.groups}) < len(self.groups):
            self.merged()  # Refuses groups of one kind that are not alike.

    def merged(self) -> "CacheSpec":
        """The same cache with one group for each kind, which is named after the kind."""
        if not any(group.kind for group in self.groups):
            return self
        kinds: dict[str, tuple[Group, set[int]]] = {}
        for group in self.groups:
            bare = replace(group, name=group.wire_name, kind="", layers=())
            first, layers = kinds.setdefault(bare.name, (bare, set()))
            if bare != first or not layers.isdisjoint(group.layers):
                raise SetupError(f"the groups of the kind {bare.name} must be alike, each with layers of its own")
            layers.update(group.layers)
        groups = (replace(bare, layers=tuple(sorted(layers))) for bare, layers in kinds.values())
        return CacheSpec(self.layers, tuple(groups))

    def group(self, group: Group | str) -> Group:
        """The group of that name. A `Group` stands for itself, even if it is not one of this cache's."""
        if isinstance(group, Group):
            return group
        check_names("groups", [group], self._by_name)
        return self._by_name[group]

    @cached_property
    def _by_name(self) -> dict[str, Group]:
        return {group.name: group for group in self.groups}

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(group.nbytes for group in self.groups if group.per_token)

    @property
    def state_bytes(self) -> int:
        return sum(group.nbytes for group in self.groups if not group.per_token)

    def fields(self) -> dict[str, str]:
        """Every fact by name, so that a handshake can say which one differs."""
        facts: dict[str, object] = {"layers": self.layers, "groups": [group.name for group in self.groups]}
        for group in self.groups:
            facts[f"{group.name}.layers"] = list(group.layers)
            facts[f"{group.name}.kind"] = group.wire_name
            facts[f"{group.name}.heads"] = group.heads
            facts[f"{group.name}.per_token"] = group.per_token
            facts[f"{group.name}.window"] = group.window
            facts[f"{group.name}.components"] = [component.name for component in group.components]
            for component in group.components:
                facts[f"{group.name}.{component.name}.dtype"] = component.dtype
                facts[f"{group.name}.{component.name}.shape"] = [component.units, *component.shape]
        return {name: str(value) for name, value in facts.items()}


def check_names(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if not isinstance(name, str) or name not in known:
            raise SetupError(f"{name!r} is none of this cache's {what}, which are {', '.join(known)}")


def normalise(instance: object, *numbers: str, **lists: type) -> None:
    """Turn the named fields into plain ints and tuples, since a description is hashed, compared and sent."""
    for name in numbers:
        object.__setattr__(instance, name, integer(name, getattr(instance, name)))
    for name, kind in lists.items():
        remedy = f"a list of {kind.__name__}"
        given = items(name, getattr(instance, name), remedy)
        checked = (integer(name, each) if kind is int else require_type(name, each, kind, remedy) for each in given)
        object.__setattr__(instance, name, tuple(checked))
