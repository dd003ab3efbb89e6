"""Byte counts, rates and port ranges, as people write and read them."""

import re

from disagg.errors import DisaggError

_PREFIXES = "kmgt"


def parse_size(text: str) -> int:
    """`64MiB` and `64Mi` are binary; `64MB` and `64M` are decimal, as in Kubernetes."""
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not match:
        raise DisaggError(f"cannot read the size {text[:40]!r}; write it like 512MiB, 2GB or 65536")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def show_size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB" if power else f"{count:.0f} B"


def parse_rate(text: str) -> float:
    """In bytes a second. As on data sheets, `100Gb` and `100Gbit/s` are bits, and `12.5GB/s` is bytes."""
    form = r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*(?:([kKmMgGtT]i?)?((?i:bits?|bytes?|b))(?i:ps|/s|/sec)?)?\s*"
    if not (match := re.fullmatch(form, text)) or not float(match[1]):
        raise DisaggError(f"cannot read the rate {text[:40]!r}; write it like 100Gbit/s or 12.5GB/s")
    number, prefix, unit = match.groups("")
    return float(number) * parse_size(f"1{prefix}") / (8 if unit == "b" or unit.lower().startswith("bit") else 1)


def show_rate(bytes_per_second: float) -> str:
    power = min(max(len(f"{bytes_per_second:.0f}") - 1, 3) // 3, len(_PREFIXES))
    count, prefix = bytes_per_second / 1000**power, "kMGT"[power - 1]
    return f"{count:.1f} {prefix}B/s ({8 * count:.0f} {prefix}bit/s)"


def parse_ports(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,5})\s*[-:]\s*([0-9]{1,5})\s*", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise DisaggError(f"cannot read the port range {text[:40]!r}; write it like 20000-20099")
    return range(int(match[1]), int(match[2]) + 1)
