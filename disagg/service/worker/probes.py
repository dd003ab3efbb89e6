"""A worker's health over plain HTTP, for probes that cannot speak mutual TLS. It tells nothing else."""

import asyncio

from aiohttp import web

from disagg.service.worker.ranks import Ranks

_PATIENCE_SECONDS = 5


def probes(ranks: Ranks, stop: asyncio.Event) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        try:
            await asyncio.wait_for(ranks.inspect(), _PATIENCE_SECONDS)
        except TimeoutError:
            return web.Response(status=503, text="a rank does not answer\n")
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        return web.Response(status=503, text="draining\n") if stop.is_set() else await health(request)

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready)])
    return app
