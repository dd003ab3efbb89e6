"""Reads the cluster secret and the router's API keys."""

import os
from functools import lru_cache
from pathlib import Path

from disagg.errors import DisaggError
from transceiver import MAX_SECRETS, Address, Secret

SECRET_VARIABLE = "DISAGG_SECRET"
_MAX_BYTES = 1 << 16
_secret = lru_cache(8)(Secret)


def read_secrets(path: Path | None) -> tuple[Secret, ...]:
    """A secret a line, from the file or else from the environment."""
    path = path or (Path(name) if (name := os.environ.get(f"{SECRET_VARIABLE}_FILE")) else None)
    texts = read_lines(path, "secret") if path else _lines(os.environ.get(SECRET_VARIABLE, ""))
    if len(texts) > MAX_SECRETS:
        raise DisaggError(f"there are {len(texts)} secrets; give one, or two lines while they rotate")
    return tuple(map(_secret, texts))


def require_secret(secrets: tuple[Secret, ...], host: str, action: str = "listening on") -> None:
    if not secrets and not Address(host).is_loopback:
        raise DisaggError(
            f"{action} {host} needs the cluster secret; make one with `disagg secret new FILE`, "
            f"and give --secret-file or {SECRET_VARIABLE}"
        )


def read_lines(path: Path, what: str) -> list[str]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise DisaggError(f"the {what} file {str(path)!r} is over {_MAX_BYTES >> 10} KiB; check the path")
        lines = _lines(data.decode("utf-8-sig"))
    except OSError as error:
        raise DisaggError(f"cannot read the {what} file {str(path)!r} ({error.strerror}); check the path") from error
    except UnicodeError as error:
        raise DisaggError(f"the {what} file {str(path)!r} is not UTF-8 text; save it as that") from error
    if not lines:
        raise DisaggError(f"the {what} file {str(path)!r} is empty; put the {what} on its first line")
    return lines


def _lines(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
