"""Finds the workers, keeps their status fresh, and chooses among them."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from disagg.engine.roles import Role
from disagg.errors import DisaggError
from disagg.service import log
from disagg.service.router.pairs import Pair, Probe, mismatch, probe_workers
from disagg.service.router.peer import POLL_SECONDS, Peer
from disagg.service.router.wire import Grpc, Wire
from transceiver import Address, Secret, SetupError

_RESOLVE_SECONDS, _WARM_SECONDS, _FRESH_SECONDS = 2.0, 5.0, 2.0
_AFFINITY = 4
"""A worker that has the whole prompt cached is preferred until it has this many more requests than another."""


class Need(NamedTuple):
    hashes: Sequence[int]
    prompt_tokens: int
    max_tokens: int


class Fleet:
    def __init__(
        self,
        names: Mapping[Role, Sequence[Address]],
        read_secrets: Callable[[], Sequence[Secret]],
        vocabulary: str,
        wire: Callable[[Role, Address], Wire] = lambda role, address: Grpc(address),
        probe: Probe = probe_workers,
    ) -> None:
        self.names, self._wire, self._probe = names, wire, probe
        self.peers: dict[tuple[Role, Address], Peer] = {}
        self.problems: dict[str, str] = {}
        """Of names that do not resolve, and of the secret file."""
        self._pairs: dict[tuple[Peer, str, Peer, str], Pair] = {}
        self._found: dict[tuple[Role, Address], list[Address]] = {}
        self._read_secrets, self._secrets, self._vocabulary = read_secrets, read_secrets(), vocabulary

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for role, names in self.names.items():
                    for name in names:
                        tasks.create_task(self._resolve(role, name))
                while True:
                    await self._tend()
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            for pair in self._pairs.values():
                if pair.probe:
                    pair.probe.cancel()
            await asyncio.gather(*(peer.close() for peer in self.peers.values()))

    async def refresh(self) -> None:
        """Workers that are slow to answer keep their last status."""
        if polls := [peer.refresh(self._secrets) for peer in self.peers.values()]:
            await asyncio.wait(polls, timeout=_FRESH_SECONDS)

    def usable(self, role: Role) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.role == role and peer.usable]

    def pairs(self) -> list[Pair]:
        return [self.pair(*peers) for peers in product(self.usable("context"), self.usable("generation"))]

    def pair(self, context: Peer, generation: Peer) -> Pair:
        key = (context, context.status.instance, generation, generation.status.instance)
        if key not in self._pairs:
            self._pairs[key] = Pair(context, generation, mismatch(context, generation))
        return self._pairs[key]

    def ready(self) -> list[Peer]:
        """Those that are usable, once their pairs are warm or have had time to be."""
        cold = {peer for pair in self.pairs() if pair.probed_at is None for peer in (pair.context, pair.generation)}
        since = time.monotonic() - _WARM_SECONDS
        return [peer for peer in self.peers.values() if peer.usable and (peer not in cold or peer.usable_since < since)]

    def choose_pair(self, need: Need, failures: Counter[Peer], skip: Callable[[Peer, Peer], bool]) -> Pair | None:
        contexts, generations = self._costs("context", need, failures), self._costs("generation", need, failures)

        def cost(pair: Pair) -> tuple[float, ...]:
            ours, theirs = contexts[pair.context], generations[pair.generation]
            return ours[0] + theirs[0], pair.probed_at is None, ours[1] + theirs[1], ours[2] + theirs[2]

        pairs = (self.pair(*peers) for peers in product(contexts, generations) if not skip(*peers))
        return min((pair for pair in pairs if not pair.problem), key=cost, default=None)

    def choose_generation(self, need: Need, failures: Counter[Peer], skip: Callable[[Peer], bool]) -> Peer | None:
        costs = self._costs("generation", need, failures)
        return min((peer for peer in costs if not skip(peer)), key=costs.__getitem__, default=None)

    def _costs(self, role: Role, need: Need, failures: Counter[Peer]) -> dict[Peer, tuple[float, float, float]]:
        """Of those that the request fits: how often they have failed it, load less cache, and when last chosen."""
        tokens = need.prompt_tokens + (1 if role == "context" else need.max_tokens)
        return {
            peer: (failures[peer], peer.load - _AFFINITY * peer.cached_share(need.hashes), peer.chosen_at)
            for peer in self.usable(role)
            if tokens <= peer.status.max_tokens
        }

    def _note(self, subject: str, problem: str | None) -> None:
        if self.problems.pop(subject, None) != problem and problem:
            log.event("problem", subject=subject, problem=problem)
        if problem:
            self.problems[subject] = problem

    async def _tend(self) -> None:
        try:
            secrets = self._read_secrets()
        except (DisaggError, SetupError) as error:
            self._note("the secret file", f"{error}; the old secrets stand")
        else:
            self._note("the secret file", None)
            if [each.name for each in secrets] != [each.name for each in self._secrets]:
                log.event("secrets changed", names=[each.name for each in secrets])
                self._secrets = secrets
        listed = {(role, address) for (role, _), addresses in self._found.items() for address in addresses}
        for key, peer in list(self.peers.items()):
            peer.listed = key in listed
            if peer.listed or peer.busy:
                peer.refresh(self._secrets)
            else:
                await self.peers.pop(key).close()
        self._pairs = {
            (context, ours, generation, theirs): pair
            for (context, ours, generation, theirs), pair in self._pairs.items()
            if context.listed and generation.listed
            if (ours, theirs) == (context.status.instance, generation.status.instance)
        }
        for pair in self.pairs():
            pair.tend(self._probe)

    async def _resolve(self, role: Role, name: Address) -> None:
        """Every address of a name is a worker. While the name server is out of order, its last answer stands."""
        while True:
            try:
                entries = await asyncio.get_running_loop().getaddrinfo(name.host, None, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                self._note(name.endpoint, f"the name does not resolve ({error})")
                if getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA):
                    self._found[role, name] = []
            else:
                self._note(name.endpoint, None)
                # A worker with an address of each family is one worker. Like a worker's `--listen`, we prefer IPv4.
                family = min(entry[0] for entry in entries)
                self._found[role, name] = [Address(str(e[4][0]), name.port) for e in entries if e[0] == family]
            for address in self._found.get((role, name), ()):
                if (role, address) not in self.peers:
                    self.peers[role, address] = Peer(role, address, self._vocabulary, self._wire(role, address))
                    self.peers[role, address].refresh(self._secrets)
            await asyncio.sleep(_RESOLVE_SECONDS)
