"""`disagg doctor`"""

import asyncio
import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from disagg.cli import options
from disagg.cli.output import printable
from disagg.errors import DisaggError
from disagg.service.credentials import read_secrets, require_secret
from disagg.sizes import show_rate, show_size
from transceiver import Address


def doctor(
    source: Annotated[str | None, Option("--from", metavar="HOST:PORT", help="A running context worker.")] = None,
    destination: Annotated[str | None, Option("--to", metavar="HOST:PORT", help="A running generation worker.")] = None,
    tokens: Annotated[
        int | None, Option(min=1, max=1 << 22, help="In the prompt whose cache moves. By default up to 2048.")
    ] = None,
    secret_file: options.SecretFile = None,
    as_json: options.Json = False,
) -> None:
    """Check what this host can do, or time a transfer between two running workers."""
    if not (source or destination or tokens):
        return _host(as_json)
    if not (source and destination):
        raise DisaggError("timing a link needs both ends; give --from and --to")
    ends, secrets = (Address.parse(source), Address.parse(destination)), read_secrets(secret_file)
    for end in ends:
        require_secret(secrets, end.resolved().host, "reaching")

    from disagg.doctor.link import measure

    link = asyncio.run(measure(*ends, secrets, tokens))
    if as_json:
        return print(json.dumps(asdict(link)))
    print(f"The cache of {link.tokens} tokens, {show_size(link.bytes)}, moved in {link.seconds * 1e3:.1f} ms.")
    print(f"That is {show_rate(link.bytes_per_second)}, by the {link.route} route over {link.transport}.")
    if "tcp" in link.transport:
        print("TCP is the slowest transport. Run `disagg doctor` beside each worker to see what else its host has.")


def _host(as_json: bool) -> None:
    from disagg.engine.processes import preload

    preload()
    import torch

    from disagg.doctor import routes
    from disagg.doctor.host import Host

    host = Host.look()
    findings = [*host.findings(), *routes.findings(torch.device("cuda", 0) if host.gpus else torch.device("cpu"))]
    if as_json:
        print(json.dumps({"findings": list(map(asdict, findings))}))
    else:
        for finding in findings:
            print(f"{finding.state:8} {finding.check:14} {printable(finding.detail)}")
            if finding.remedy:
                print(f"{'':23} Remedy: {finding.remedy}")
    raise typer.Exit(any(finding.state == "fault" for finding in findings))
