"""A worker's life: take its port, serve, drain, and stop its ranks."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from disagg.engine import messages as m
from disagg.engine.launch import Launch
from disagg.engine.roles import Role
from disagg.service import log, tls
from disagg.service.process import cannot_listen, frozen_heap
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs
from disagg.service.worker.api import Api
from disagg.service.worker.multiplexer import Multiplexer
from disagg.service.worker.ranks import Ranks
from transceiver import Address, Secret

SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name
_SERVICES = [each.full_name for each in pb.DESCRIPTOR.services_by_name.values()]
_MAX_MESSAGE_BYTES = 16 << 20
_STOP_SECONDS, _POLL_SECONDS = 5.0, 0.05
_OPTIONS = (
    # Otherwise a second worker could share the port, and get some of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # The requests of a router whose host has gone are cancelled.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
)


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    drain_timeout: float = 60.0


class Server:
    """It has its port from the start, so that a taken one shows before any weights load. Make it on the event loop."""

    def __init__(self, address: Address, secrets: Sequence[Secret]) -> None:
        self._grpc = grpc.aio.server(options=_OPTIONS)
        try:
            self.address = address._replace(port=tls.listen(self._grpc, address.endpoint, secrets))
        except RuntimeError as error:
            raise cannot_listen(address, "it is taken, or not this host's") from error

    async def serve(
        self, launch: Launch, role: Role, ranks: Ranks, vocabulary: str, limits: Limits, stop: asyncio.Event
    ) -> None:
        """Returns once `stop` or a call has drained the worker. Raises if a rank fails."""
        api, well = Api(launch, role, ranks, vocabulary, limits.max_queue), health.aio.HealthServicer()
        multiplexer = Multiplexer(api, ranks)
        stubs.add_WorkerServicer_to_server(api, self._grpc)
        stubs.add_MultiplexerServicer_to_server(multiplexer, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(well, self._grpc)
        reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), self._grpc)
        await well.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._grpc.start()
        log.event("worker ready", role=role, address=self.address.endpoint, layout=str(launch.layouts[role]))
        try:
            with frozen_heap():
                await _any_of(stop, api.draining, ranks.gone)
            for event in (stop, api.draining):
                event.set()
            await well.enter_graceful_shutdown()
            await _drain(ranks, role, limits.drain_timeout)
        finally:
            multiplexer.finish()
            await self._grpc.stop(1)
        if ranks.error:
            raise ranks.error


async def follow(launch: Launch, role: Role, ranks: Ranks, limits: Limits, stop: asyncio.Event) -> None:
    """The same life for a process of `torchrun` that does not have rank 0, and so serves nothing."""
    log.event("ranks ready", role=role, ranks=[shard.rank for shard in launch.shards[role]])
    await _any_of(stop, ranks.gone)
    if not ranks.gone.is_set():
        front = Address.parse(launch.listening[role].front).via(launch.team.first_host)
        for secret in launch.options.secrets or [None]:
            with suppress(grpc.aio.AioRpcError):
                async with tls.dial(front.endpoint, secret) as channel:
                    await stubs.WorkerStub(channel).Drain(pb.DrainRequest(), timeout=_STOP_SECONDS)
        await _any_of(ranks.gone, timeout=limits.drain_timeout + _STOP_SECONDS)
    if ranks.error:
        raise ranks.error


async def _drain(ranks: Ranks, role: Role, timeout: float) -> None:
    if ranks.gone.is_set():
        return
    log.event("worker draining", role=role, requests=len(ranks.requests))
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while ranks.requests:
                await asyncio.sleep(_POLL_SECONDS)
    cut_short = len(ranks.requests)
    ranks.end_all("worker_lost", f"the worker stopped, {timeout:g} s after it was told to")
    ranks.send(m.Stop())
    await _any_of(ranks.gone, timeout=_STOP_SECONDS)
    log.event("worker stopped", role=role, requests_cut_short=cut_short)


async def _any_of(*events: asyncio.Event, timeout: float | None = None) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
