"""The cluster secret, and the CURVE keys that come from it.

A rank's server key is new at every start. Its address carries that key, and a proof of it under each of the rank's
secrets. Whoever dials thus learns at once which secret they share, and never dials a key that no secret vouches for.
"""

import hashlib
import hmac
from collections.abc import Sequence

import zmq
from zmq.utils import z85

from transceiver.control.address import Address, is_loopback
from transceiver.errors import Incompatible, SetupError, require_type

MIN_LENGTH, MAX_SECRETS = 16, 2


class Secret:
    def __init__(self, text: str) -> None:
        if len(require_type("a secret", text, str, "a str")) < MIN_LENGTH:
            raise SetupError(f"a secret of {len(text)} characters can be guessed; use {MIN_LENGTH} or more random ones")
        # Proofs and certificates are public, so each guess at the secret must cost something.
        self._key = hashlib.scrypt(text.encode(errors="surrogateescape"), salt=b"transceiver", n=1 << 14, r=8, p=1)
        self.name = self.derive(b"name").hex()[:16]
        """Tells secrets apart, and may be shown."""

    def derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._key, purpose, "sha256")

    def client_keys(self) -> tuple[bytes, bytes]:
        """Public and private, in Z85."""
        private = z85.encode(self.derive(b"curve client"))
        return zmq.curve_public(private), private

    def proof(self, server_key: str) -> str:
        return self.derive(b"curve server " + server_key.encode()).hex()[:32]


def token(server_key: bytes, secrets: Sequence[Secret]) -> str:
    key = z85.decode(server_key).hex()
    return ".".join([key, *(secret.proof(key) for secret in secrets)]) if secrets else key[:16]


def check_peer(address: Address, secrets: Sequence[Secret]) -> None:
    """Raise `Incompatible` if a rank with these secrets may not dial that address. It opens no connection."""
    shared(address, secrets)


def shared(address: Address, secrets: Sequence[Secret]) -> tuple[Secret, bytes] | None:
    """The secret to dial with and the server's key, or None where neither side needs one. Raises if we may not dial."""
    key, *proofs = address.token.split(".")
    for secret in secrets:
        if any(hmac.compare_digest(proof, secret.proof(key)) for proof in proofs):
            return secret, z85.encode(bytes.fromhex(key))
    if secrets and not address.token:
        raise Incompatible(f"with a secret, {address.endpoint} is not enough; give the rank's whole `address`")
    if secrets or proofs:
        raise Incompatible(f"the rank at {address.endpoint} shares no secret with this one; give both the same")
    if not is_loopback(address.host):
        raise Incompatible(f"{address.endpoint} is not on loopback, and there is no secret; give both sides one")
    return None
