from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """After a `warning` all works, but slower than it could. A `fault` stops workers."""

    check: str
    detail: str
    state: Literal["ok", "warning", "fault"] = "ok"
    remedy: str = ""
