"""Mutual TLS for gRPC, from the cluster secret alone.

Each secret is a certificate authority, so whoever has it can certify a key of their own. A server has a certificate
under each of its secrets, and a client asks for one by name.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from transceiver import Secret

# gRPC would buffer megabytes for a reader that has fallen behind, who then pays for every message. With a window of a
# few steps the tokens wait at the worker instead, and come in one.
_SMALL_WINDOW = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 8 << 10))


class Identity(NamedTuple):
    """In PEM."""

    authority: bytes
    key: bytes
    certificate: bytes


def server_name(secret: Secret) -> str:
    return f"{secret.name}.disagg"


@lru_cache(8)
def identity(secret: Secret) -> Identity:
    # 248 bits are always below the curve's order.
    signer = ec.derive_private_key(1 + int.from_bytes(secret.derive(b"tls authority")[:31]), ec.SECP256R1())
    issuer = x509.Name.from_rfc4514_string(f"CN=authority {secret.name}")

    def certify(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        # It lasts as long as its secret, whatever a host's clock says.
        span = datetime(1970, 1, 2), datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *span)
        return builder.add_extension(extension, critical=True).sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)

    key, name = ec.generate_private_key(ec.SECP256R1()), server_name(secret)
    return Identity(
        certify(issuer, signer, x509.BasicConstraints(ca=True, path_length=0)),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        certify(x509.Name.from_rfc4514_string(f"CN={name}"), key, x509.SubjectAlternativeName([x509.DNSName(name)])),
    )


def listen(server: grpc.aio.Server, endpoint: str, secrets: Sequence[Secret]) -> int:
    if not secrets:
        return server.add_insecure_port(endpoint)
    identities = [identity(secret) for secret in secrets]
    pairs, authorities = [each[1:] for each in identities], b"".join(each.authority for each in identities)
    return server.add_secure_port(endpoint, grpc.ssl_server_credentials(pairs, authorities, require_client_auth=True))


def dial(endpoint: str, secret: Secret | None) -> grpc.aio.Channel:
    # Prompts do not go through whichever proxy the environment names, and a new channel does not inherit a back-off.
    options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    options += _SMALL_WINDOW
    if not secret:
        return grpc.aio.insecure_channel(f"dns:///{endpoint}", options)
    options.append(("grpc.ssl_target_name_override", server_name(secret)))
    return grpc.aio.secure_channel(f"dns:///{endpoint}", grpc.ssl_channel_credentials(*identity(secret)), options)
