"""The `kv_transfer_params` that a context server gives out, and a generation server is given.

They pass through a proxy and perhaps a client, so they are signed, and a server dials only an address that a holder of
the secret gave out. A ticket names one offer. A standing ticket names only the address, and its holder adds an id of
its own to both calls, so that it can make them at once.
"""

import hmac
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from disagg.service.vllm_params import PROMPTS, TRANSFER
from transceiver import Secret

_ADDRESS_FIELDS = ("remote_host", "remote_port", "remote_engine_id")
_REMEMBERED_IDS, _ID_LENGTH = 16384, 128


class Ticket(NamedTuple):
    sender: str
    key: str = ""


class Forged(Exception):
    pass


def issue(ticket: Ticket, secrets: Sequence[Secret]) -> dict[str, Any]:
    endpoint, _, start = ticket.sender.partition("/")
    host, _, port = endpoint.rpartition(":")
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_request_id": ticket.key,
        **dict(zip(_ADDRESS_FIELDS, (host.strip("[]"), int(port), start), strict=True)),
        "remote_block_ids": [],
        "signatures": [_sign(ticket, secret) for secret in secrets],
    }


def read(params: Mapping[str, Any], secrets: Sequence[Secret]) -> Ticket:
    host, port, start = (str(params.get(name)) for name in _ADDRESS_FIELDS)
    ticket = Ticket(f"{f'[{host}]' if ':' in host else host}:{port}/{start}", str(params.get("remote_request_id")))
    signatures = params.get("signatures")
    given = [ascii(each) for each in signatures[:2]] if type(signatures) is list else []
    if secrets and not any(hmac.compare_digest(ascii(_sign(ticket, s)), each) for s in secrets for each in given):
        raise Forged("its kv_transfer_params are not signed with this server's secret")
    if bool(ticket.key) == (TRANSFER in params):
        raise Forged(f"its kv_transfer_params are to have either a remote_request_id or a {TRANSFER}")
    return ticket


class Keys:
    """Names the transfers of a call, alike on both servers.

    vLLM makes a request of each prompt and each choice, all with the call's parameters. The choices of a prompt share a
    key. A prompt beyond those that the call announces gets none, as when the server runs a tool and goes on.
    """

    def __init__(self) -> None:
        self._prompts: OrderedDict[str, list[bytes]] = OrderedDict()

    def name(self, params: Mapping[str, Any], digest: bytes) -> tuple[str, bool]:
        """The key, if there is one, and whether this request is the first to have it."""
        id, most = str(params.get(TRANSFER) or params.get("remote_request_id"))[:_ID_LENGTH], params.get(PROMPTS)
        prompts = self._prompts.setdefault(id, [])
        if len(self._prompts) > _REMEMBERED_IDS:
            self._prompts.popitem(last=False)
        if first := digest not in prompts:
            if len(prompts) >= (most if type(most) is int else 1):
                return "", False
            prompts.append(digest)
        return f"{id}-{prompts.index(digest)}" if TRANSFER in params else id, first


def _sign(ticket: Ticket, secret: Secret) -> str:
    return secret.derive(b"vllm ticket " + json.dumps(ticket).encode()).hex()
