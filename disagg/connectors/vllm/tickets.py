"""The `kv_transfer_params` that a context server gives out, and a generation server is given.

They pass through a proxy and perhaps a client, so they are signed. A server dials only an address that a holder of the
secret gave out, and loads a cache only for the prompt that it was computed from.
"""

import hashlib
import hmac
import json
import uuid
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from transceiver import Secret

_ADDRESS_FIELDS = ("remote_host", "remote_port", "remote_engine_id")


class Ticket(NamedTuple):
    sender: str
    key: str


class Forged(Exception):
    pass


def issue(sender: str, request: Any, tokens: int, secrets: Sequence[Secret]) -> tuple[Ticket, dict[str, Any]]:
    endpoint, _, start = sender.partition("/")
    host, _, port = endpoint.rpartition(":")
    ticket = Ticket(sender, f"{uuid.uuid4().hex}-{_digest(request, tokens)}")
    return ticket, {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_request_id": ticket.key,
        **dict(zip(_ADDRESS_FIELDS, (host.strip("[]"), int(port), start), strict=True)),
        "remote_block_ids": [],
        "signatures": [_sign(ticket, secret) for secret in secrets],
    }


def read(request: Any, tokens: int | None, secrets: Sequence[Secret]) -> Ticket:
    params = request.kv_transfer_params
    host, port, start = (str(params.get(name)) for name in _ADDRESS_FIELDS)
    ticket = Ticket(f"{f'[{host}]' if ':' in host else host}:{port}/{start}", str(params.get("remote_request_id")))
    given = (
        [ascii(each) for each in params.get("signatures") or ()][:2] if type(params.get("signatures")) is list else []
    )
    if secrets and not any(hmac.compare_digest(ascii(_sign(ticket, s)), each) for s in secrets for each in given):
        raise Forged("its kv_transfer_params are not signed with this server's secret")
    if tokens and not ticket.key.endswith(_digest(request, tokens)):
        raise Forged("its kv_transfer_params are for another prompt or cache_salt")
    return ticket


def _digest(request: Any, tokens: int) -> str:
    media = [feature.identifier for feature in request.mm_features or ()]
    ids = array("q", request.prompt_token_ids[:tokens]).tobytes()
    return hashlib.sha256(json.dumps([tokens, request.cache_salt, media]).encode() + ids).hexdigest()[:32]


def _sign(ticket: Ticket, secret: Secret) -> str:
    return secret.derive(b"vllm ticket " + json.dumps(ticket).encode()).hex()
