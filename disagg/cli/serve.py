"""`disagg serve`, `disagg worker` and `disagg router`"""

import asyncio
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from disagg.cli import options
from disagg.cli.engine import EngineFlags
from disagg.cli.groups import with_groups
from disagg.cli.output import loading
from disagg.engine.flags import BATCH_SIZE
from disagg.errors import DisaggError
from disagg.service import log
from disagg.service.credentials import read_lines, read_secrets, require_secret
from disagg.sizes import parse_ports, parse_size
from transceiver import Address, Layout

if TYPE_CHECKING:
    from disagg.engine.launch import Launch
    from disagg.engine.roles import Role
    from disagg.service.router.api import Api, Limits

_DRAIN_SECONDS = 60

Config = Annotated[
    Path | None, Option(metavar="FILE", help="A YAML file of these settings. DISAGG_* variables serve too.")
]
DrainTimeout = Annotated[float, Option(min=0, max=86400, help="Seconds that running requests get after SIGTERM.")]
MaxQueue = Annotated[int, Option(min=1, max=8192, help="Requests that a worker holds, running ones included.")]
Workers = Annotated[
    list[str] | None, Option(metavar="HOST:PORT", help="Repeat it for more. Every address of a name is a worker.")
]


@dataclass(frozen=True)
class HttpFlags:
    host: Annotated[str, Option(help="Where to listen for HTTP.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000
    served_model_name: Annotated[str | None, Option(metavar="NAME", help="By default --model as typed.")] = None
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="The keys that clients may send, one a line. Or set DISAGG_API_KEY.")
    ] = None
    no_api_key: Annotated[bool, Option("--no-api-key", help="Serve anyone, even beyond loopback.")] = False
    max_requests: Annotated[int, Option(min=1, help="Requests at once. Further ones get 429.")] = 256
    max_body_size: Annotated[str, Option(metavar="SIZE", help="The largest request body.")] = "8MiB"
    max_prompt_tokens: Annotated[int | None, Option(min=1, help="By default what the model's context allows.")] = None
    max_output_tokens: Annotated[int, Option(min=1, help="The longest answer that may be asked for.")] = 8192

    @property
    def address(self) -> Address:
        return Address(self.host.strip("[]"), self.port).resolved()

    def api_keys(self) -> list[str]:
        path = self.api_key_file
        keys = read_lines(path, "API key") if path else os.environ.get("DISAGG_API_KEY", "").split()
        if keys and self.no_api_key:
            raise DisaggError("there is an API key, and --no-api-key too; give one of them")
        if not keys and not self.no_api_key and not self.address.is_loopback:
            raise DisaggError(
                f"serving on {self.host} needs an API key; give --api-key-file or DISAGG_API_KEY, "
                "or --no-api-key to serve anyone"
            )
        return keys

    def limits(self, drain_timeout: float) -> "Limits":
        from disagg.service.router.api import Limits

        if not (body := parse_size(self.max_body_size)):
            raise DisaggError("--max-body-size is 0, so no request would fit; give a size like 8MiB")
        return Limits(self.max_requests, body, self.max_prompt_tokens, self.max_output_tokens, drain_timeout)


@with_groups
def serve(
    model: options.Model,
    context: options.Context,
    generation: options.Generation,
    http: HttpFlags,
    engine: EngineFlags,
    max_batch_size: options.BatchSize = BATCH_SIZE,
    drain_timeout: DrainTimeout = _DRAIN_SECONDS,
    config: Config = None,
) -> None:
    """Run both workers and the router on this host."""
    layouts: dict[Role, Layout] = {"context": Layout.parse(context), "generation": Layout.parse(generation)}
    keys = http.api_keys()
    opened, settings = engine.open(model, max_batch_size=max_batch_size)
    log.start()

    from disagg.service.host import Front, run_together
    from disagg.service.worker.server import Limits

    front = Front(model, http.served_model_name or model, http.address, http.limits(drain_timeout), keys)
    # The router bounds the queue. A worker may still hold a request that the router has let go.
    run_together(opened, layouts, settings, Limits(2 * http.max_requests + 1, drain_timeout), front, start)


@with_groups
def worker(
    role: Annotated[options.RoleName, Option(help="A context worker runs prompts, and a generation worker answers.")],
    model: options.Model,
    engine: EngineFlags,
    layout: Annotated[str, Option("--layout", metavar="LAYOUT", help="Like tp=2,pp=2 or layers=20+32.")] = "tp=1",
    listen: Annotated[str, Option(metavar="HOST:PORT", help="For gRPC. Ranks use this host too.")] = "127.0.0.1:9000",
    advertise: Annotated[
        str | None, Option(metavar="HOST", help="Where other workers reach this one, if not where the router does.")
    ] = None,
    port_range: Annotated[
        str | None, Option(metavar="FIRST-LAST", help="For the ranks' zmq and UCX. By default any free ports.")
    ] = None,
    probe_port: Annotated[int | None, Option(min=1, max=65535, help="Serve /health and /ready in plain HTTP.")] = None,
    first_gpu: Annotated[int, Option(min=0, help="Ranks take the GPUs in turn, from this one.")] = 0,
    require_transport: Annotated[options.TransportName | None, Option(help="Refuse any slower link.")] = None,
    secret_file: options.SecretFile = None,
    max_batch_size: options.BatchSize = BATCH_SIZE,
    max_queue: MaxQueue = 256,
    drain_timeout: DrainTimeout = _DRAIN_SECONDS,
    config: Config = None,
) -> None:
    """Run one worker, which serves gRPC. Under torchrun its ranks may span hosts."""
    parsed, address, secrets = Layout.parse(layout), Address.parse(listen), read_secrets(secret_file)
    host, advertised = address.resolved().host, _advertised(advertise, address.port) if advertise else None
    require_secret(secrets, host)
    require_secret(secrets, advertised or host, "advertising")
    opened, settings = engine.open(
        model,
        max_batch_size=max_batch_size,
        first_gpu=first_gpu,
        host=host,
        port=address.port,
        advertise=advertised,
        ports=parse_ports(port_range) if port_range else None,
        secrets=secrets,
        transport=require_transport.value if require_transport else None,
    )
    log.start()

    from disagg.service.host import run_worker
    from disagg.service.worker.server import Limits

    run_worker(opened, role.value, parsed, settings, Limits(max_queue, drain_timeout), probe_port, start)


@with_groups
def router(
    model: Annotated[str, Option(help="A folder or a Hugging Face id, for its tokenizer. With vLLM, only a name.")],
    http: HttpFlags,
    context_worker: Workers = None,
    generation_worker: Workers = None,
    engine: Annotated[options.EngineName, Option(help="What the workers are.")] = options.EngineName.disagg,
    worker_key_file: Annotated[Path | None, Option(metavar="FILE", help="The --api-key of vLLM servers.")] = None,
    secret_file: options.SecretFile = None,
    drain_timeout: DrainTimeout = _DRAIN_SECONDS,
    config: Config = None,
) -> None:
    """Serve OpenAI's completions and chat API from any number of workers."""
    names: dict[Role, list[Address]] = {"context": _names(context_worker), "generation": _names(generation_worker)}
    if not names["generation"]:
        raise DisaggError("there is no generation worker; give --generation-worker HOST:PORT")
    secrets = read_secrets(secret_file)
    if engine == "disagg":
        require_secret(secrets, http.address.host)
        for name in (name for each in names.values() for name in each if name.is_ip):
            require_secret(secrets, name.host, "reaching")
    if worker_key_file and engine != "vllm":
        raise DisaggError("--worker-key-file is for vLLM servers; give --engine vllm too")
    worker_key = read_lines(worker_key_file, "worker key")[0] if worker_key_file else None
    keys = http.api_keys()
    log.start()

    from disagg.service.process import listen, stop_signals
    from disagg.service.router.fleet import Fleet
    from disagg.service.router.server import Router

    served, limits = http.served_model_name or model, http.limits(drain_timeout)
    current_secrets = partial(read_secrets, secret_file)
    api: Api
    if engine == "vllm":
        from disagg.service.router.vllm.api import VllmApi
        from disagg.service.router.vllm.relay import probe
        from disagg.service.router.vllm.wire import Vllm

        fleet = Fleet(names, current_secrets, "", partial(Vllm, key=worker_key), probe)
        api = VllmApi(served, fleet, limits)
    else:
        from disagg.service.router.text import Language
        from disagg.service.router.workers_api import WorkersApi

        language = Language(model)
        fleet, api = Fleet(names, current_secrets, language.vocabulary), WorkersApi(served, language, limits)

    async def run() -> None:
        with stop_signals() as stop:
            await Router(api, fleet, limits, keys).serve(listener, stop)

    with listen(http.address) as listener:
        asyncio.run(run())


def start(launch: "Launch") -> None:
    with loading() as progress:
        launch.start(progress)


def _names(given: list[str] | None) -> list[Address]:
    return [Address.parse(text) for each in given or () for text in each.replace(",", " ").split()]


def _advertised(text: str, port: int) -> str:
    text = text.strip()
    bare = f"[{text}]" if ":" in text and Address(text).is_ip else text
    address = Address.parse(bare if re.search(r":[0-9]+$", bare) else f"{bare}:{port}")
    if address.is_wildcard or address.port != port:
        raise DisaggError(
            f"cannot advertise {text[:80]!r}; give one host, at which peers reach this worker's own ports"
        )
    return address.host
