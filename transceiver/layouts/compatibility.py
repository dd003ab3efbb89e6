"""Whether two sides' caches fit together, and what then travels between them."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from transceiver.errors import Incompatible
from transceiver.layouts.cache import DTYPES, CacheSpec


def compare(first: Mapping[str, str], second: Mapping[str, str], names: tuple[str, str]) -> None:
    for name in {**first, **second}:
        one, other = first.get(name, "unset"), second.get(name, "unset")
        if one != other:
            raise Incompatible(f"{name[:200]} differs: {one[:400]} at {names[0]}, {other[:400]} at {names[1]}")


def travelling(sender: CacheSpec, receiver: CacheSpec) -> CacheSpec:
    """The sender's kinds, less the optional ones that the receiver lacks. Only dtypes may differ otherwise."""
    sender, receiver = sender.merged(), receiver.merged()
    sent, taken = _shared(sender, receiver), _shared(receiver, sender)
    compare(_without_dtypes(sent), _without_dtypes(taken), ("the sender", "the receiver"))
    return sent


def check_dtypes(sent: CacheSpec, receiver: CacheSpec, lossy: Collection[str]) -> None:
    """Refuse dtypes that the receiver may not convert. Only the receiver knows which roundings it accepts."""
    receiver = receiver.merged()
    for group in sent.groups:
        for theirs, ours in zip(group.components, receiver.group(group.name).components, strict=True):
            if remedy := _remedy(theirs.dtype, ours.dtype, lossy):
                raise Incompatible(
                    f"{group.name}.{ours.name}.dtype differs: {theirs.dtype} at the sender, {ours.dtype} at the "
                    f"receiver; {remedy}"
                )


def _remedy(old: str, new: str, lossy: Collection[str]) -> str | None:
    """What the user must do before the old dtype may become the new one, or None if it may already."""
    name = f"{old}->{new}"
    if old == new or name in lossy:
        return None
    if old not in DTYPES or new not in DTYPES:
        return "make them equal"
    if DTYPES[old].within(DTYPES[new]):
        return None
    return f"make them equal, or accept the rounding with lossy=({name!r},)"


def _without_dtypes(spec: CacheSpec) -> dict[str, str]:
    return {name: value for name, value in spec.fields().items() if not name.endswith(".dtype")}


def _shared(spec: CacheSpec, other: CacheSpec) -> CacheSpec:
    names = {group.name for group in other.groups}
    return replace(spec, groups=tuple(group for group in spec.groups if not group.optional or group.name in names))
