"""Runs workers in this process's care: one, or those of `disagg serve` behind their router."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any, TypeVar

from disagg.engine.launch import Launch
from disagg.engine.options import Options
from disagg.engine.roles import Role
from disagg.engine.team import Team
from disagg.models.decoder import Model
from disagg.models.tokenizer import open_tokenizer, vocabulary_digest
from disagg.service.process import listen, serving, stop_signals
from disagg.service.router import completion
from disagg.service.router.fleet import Fleet
from disagg.service.router.server import Router
from disagg.service.router.text import Language
from disagg.service.router.workers_api import WorkersApi
from disagg.service.worker.probes import probes
from disagg.service.worker.ranks import Ranks
from disagg.service.worker.server import Limits, Server, follow
from transceiver import Address, Layout, Secret

T = TypeVar("T")
Start = Callable[[Launch], object]
"""Calls the launch's `start`, and shows its progress."""

_CPU_POOL_BYTES, _CPU_POOL_REQUESTS = 1 << 30, 256


@dataclass(frozen=True)
class Front:
    """The router of `serve`."""

    model: str
    name: str
    address: Address
    limits: completion.Limits
    api_keys: Sequence[str] = ()


def run_worker(
    model: Model, role: Role, layout: Layout, options: Options, limits: Limits, probe_port: int | None, start: Start
) -> None:
    team, vocabulary = Team.from_environment(), vocabulary_digest(open_tokenizer(model.folder))
    on_later_host = team.index >= team.local_size and not Address(team.first_host).is_loopback
    if on_later_host and Address(options.host).is_wildcard:
        # Peers take a wildcard for rank 0's host.
        options = replace(options, advertise=options.advertise or team.address(options.host))

    async def bind() -> Server:
        return Server(Address(options.host, options.port), options.secrets)

    async def serve(launch: Launch) -> None:
        async with AsyncExitStack() as stack:
            stop, ranks = stack.enter_context(stop_signals()), Ranks(launch, role)
            if listener:
                await stack.enter_async_context(serving(probes(ranks, stop), listener))
            if server:
                await server.serve(launch, role, ranks, vocabulary, limits, stop)
            else:
                await follow(launch, role, ranks, limits, stop)

    # Loading happens between two turns of the loop, where a signal simply ends the process.
    with asyncio.Runner() as loop:
        server = loop.run(bind()) if team.index == 0 else None
        listener = listen(Address(options.host, probe_port)) if probe_port and team.local_index == 0 else None
        options = replace(options, port=server.address.port if server else 0)
        with Launch(model, {role: layout}, _serving(model, options), team) as launch:
            start(launch)
            loop.run(serve(launch))


def run_together(
    model: Model,
    layouts: dict[Role, Layout],
    options: Options,
    limits: Limits,
    front: Front,
    start: Start,
    client: Callable[[Router], Coroutine[Any, Any, T]] | None = None,
) -> T | None:
    """Serve until a signal, or for as long as `client` runs. The workers' secret never leaves these processes."""
    secrets, language = (Secret(token_hex(32)),), Language(front.model)

    async def bind() -> tuple[dict[Role, Server], Router]:
        servers = {role: Server(Address("127.0.0.1", 0), secrets) for role in layouts}
        fleet = Fleet({role: [each.address] for role, each in servers.items()}, lambda: secrets, language.vocabulary)
        return servers, Router(WorkersApi(front.name, language, front.limits), fleet, front.limits, front.api_keys)

    async def serve(launch: Launch) -> T | None:
        routed = asyncio.Event()
        with stop_signals() as stop, _first_error():
            async with asyncio.TaskGroup() as tasks:
                for role, each in servers.items():
                    tasks.create_task(
                        each.serve(launch, role, Ranks(launch, role), language.vocabulary, limits, routed)
                    )
                routing = tasks.create_task(router.serve(listener, stop))
                routing.add_done_callback(lambda _: routed.set())
                if client:
                    asking = tasks.create_task(client(router))
                    asking.add_done_callback(lambda _: stop.set())
                    routing.add_done_callback(lambda _: asking.cancel())
        return asking.result() if client and not asking.cancelled() else None

    with asyncio.Runner() as loop, ExitStack() as stack:
        listener = stack.enter_context(listen(front.address))
        servers, router = loop.run(bind())
        launch = stack.enter_context(Launch(model, layouts, _serving(model, replace(options, secrets=secrets))))
        start(launch)
        return loop.run(serve(launch))


def _serving(model: Model, options: Options) -> Options:
    """Workers on the CPU often share a host, so there the default pool takes about 1 GiB, or the longest request."""
    if options.device != "cpu" or options.expected_tokens:
        return options
    longest = model.config.max_position_embeddings
    count = _CPU_POOL_BYTES // (model.spec.kv_bytes_per_token * longest + 3 * model.spec.state_bytes)
    return replace(options, expected_tokens=(longest,) * min(max(count, 1), _CPU_POOL_REQUESTS))


@contextmanager
def _first_error() -> Iterator[None]:
    try:
        yield
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
