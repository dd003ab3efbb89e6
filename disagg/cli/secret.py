"""`disagg secret`"""

import os
import secrets
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from disagg.cli.options import SecretFile
from disagg.errors import DisaggError
from disagg.service.credentials import SECRET_VARIABLE, read_secrets

app = typer.Typer(help="Make a secret, or certificates from it for other gRPC clients.")


@app.command()
def new(
    file: Annotated[Path, Argument(help="Only its owner can read it. It is never overwritten.")],
    exist_ok: Annotated[bool, Option("--exist-ok", help="Succeed if the file is there already.")] = False,
) -> None:
    """Write a random secret, which serves as an API key too."""
    if not (exist_ok and file.exists()):
        _write(file, f"{secrets.token_hex(32)}\n".encode())


@app.command()
def export(
    folder: Annotated[Path, Argument(help="Gets authority.pem, key.pem and certificate.pem.")],
    secret_file: SecretFile = None,
) -> None:
    """Write what a client such as grpcurl needs to call workers, and print the server name to ask for."""
    from disagg.service import tls

    if not (found := read_secrets(secret_file)):
        raise DisaggError(f"there is no secret; give --secret-file or {SECRET_VARIABLE}")
    for name, data in tls.identity(found[0])._asdict().items():
        _write(folder / f"{name}.pem", data)
    print(tls.server_name(found[0]))


def _write(path: Path, data: bytes) -> None:
    """The file appears whole, or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(data)
            os.link(file.name, path)
    except OSError as error:
        raise DisaggError(f"cannot write {str(path)!r} ({error.strerror}); give another path") from error
