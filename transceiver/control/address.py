"""Addresses as text: `host:port`, `[ipv6]:port`, and either with the `/token` that names one start of one rank."""

import ipaddress
import re
import socket
from typing import NamedTuple

from transceiver.errors import SetupError, require_type

_FORM = re.compile(
    r"(?:\[([0-9a-fA-F:.]{2,45})\]|([A-Za-z0-9][A-Za-z0-9_.-]{0,252})):([0-9]{1,5})(?:/([0-9a-f.]{1,200}))?"
)


class Address(NamedTuple):
    host: str
    port: int = 0
    token: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        if address := cls.readable(require_type("an address", text, str, "a rank's `address`, which is a str")):
            return address
        raise SetupError(f"cannot read the address {text[:80]!r}; write it like 10.0.0.5:9000 or [::1]:9000")

    @classmethod
    def readable(cls, text: str) -> "Address | None":
        match = _FORM.fullmatch(text.strip())
        if not match or int(match[3]) > 65535 or (match[1] and not _ip(match[1])):
            return None
        return cls(match[1] or match[2], int(match[3]), match[4] or "")

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_ip(self) -> bool:
        """Whether the host is an IP address, and not a name."""
        return _ip(self.host) is not None

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def is_wildcard(self) -> bool:
        """Whether the host stands for every interface."""
        return is_wildcard(self.host)

    def resolved(self) -> "Address":
        """The same address with an IP address as its host."""
        return self._replace(host=resolve(self.host))

    def __str__(self) -> str:
        return f"{self.endpoint}/{self.token}" if self.token else self.endpoint

    def via(self, host: str) -> "Address":
        """One who listens on every interface is reached at the host through which we heard of it."""
        return self._replace(host=host) if is_wildcard(self.host) else self


def resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot resolve {host[:80]!r} ({error}); give an address of this host") from error
    return str(min(found, key=lambda entry: entry[0])[4][0])


def is_loopback(host: str) -> bool:
    ip = _ip(host)
    return ip.is_loopback if ip else host == "localhost"


def is_wildcard(host: str) -> bool:
    ip = _ip(host)
    return bool(ip and ip.is_unspecified)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
