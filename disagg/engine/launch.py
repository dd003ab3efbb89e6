"""Starts the ranks that this process is in charge of, of one worker or of two, and sizes their pools."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any, Self

import torch

from disagg.engine import host, rank
from disagg.engine import messages as m
from disagg.engine.options import POOL_SHARE, Options
from disagg.engine.processes import Children
from disagg.engine.roles import Role
from disagg.engine.sizing import Sizing
from disagg.engine.team import Team
from disagg.errors import DisaggError
from disagg.models.decoder import Model
from disagg.sizes import show_size
from transceiver import Layout, Shard


def rank_name(role: Role, number: int = 0) -> str:
    return f"{role} rank {number}"


class Launch:
    def __init__(self, model: Model, layouts: dict[Role, Layout], options: Options, team: Team | None = None) -> None:
        """Starts nothing: `check` works at once, and `start` brings the ranks up."""
        self.model, self.layouts, self.options, self.team = model, layouts, options, team or Team()
        for layout in layouts.values():
            if layout.cp > 1:
                raise DisaggError(f"the workers cannot run {layout}; only `plan` and the transceiver take cp")
        self.shards = {
            role: [Shard(model.spec, layout, number) for number in self.team.ranks(layout)]
            for role, layout in layouts.items()
        }
        self.children = Children()
        self.listening: dict[Role, m.Listening] = {}
        """What each worker's first rank here has said."""
        self.sizings: dict[Role, Sizing] = {}
        """Once the pools' size is known."""
        self._host = self.team.address(options.host)
        self._cleanup = ExitStack()
        if options.pool_bytes is not None:
            self._size(options.pool_bytes)
        ranks, free = sum(map(len, self.shards.values())) * self.team.local_size, host.free_bytes()
        if ranks * options.host_pool_bytes > free:
            raise DisaggError(
                f"{ranks} host pools of {show_size(options.host_pool_bytes)} do not fit in the {show_size(free)} "
                "that is free; lower --host-pool-size"
            )

    def check(self, prompt: Sequence[int], max_tokens: int) -> None:
        words, limit = self.model.config.vocab_size, self.model.config.max_position_embeddings
        if not prompt:
            raise DisaggError("the prompt is empty; give at least one token")
        if max_tokens < 1:
            raise DisaggError(f"cannot generate {max_tokens} tokens; set --max-tokens to 1 or more")
        if len(prompt) + max_tokens > limit:
            raise DisaggError(
                f"a prompt of {len(prompt)} tokens and {max_tokens} more is too long for this model's {limit}; "
                "shorten it or lower --max-tokens"
            )
        if (stray := next((token for token in (min(prompt), max(prompt)) if not 0 <= token < words), None)) is not None:
            raise DisaggError(f"the token id {stray} is outside the vocabulary; use ids from 0 to {words - 1}")
        for sizing in self.sizings.values():
            sizing.check_request(len(prompt), max_tokens)

    def start(
        self, progress: Callable[[int, int], None] = lambda *_: None, target: Callable[..., None] = rank.run
    ) -> Self:
        """`progress` gets the layers loaded, and their total."""
        with ExitStack() as cleanup:
            seats = self._seats(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="disagg-")))
            cleanup.enter_context(self.children)
            for seat in seats:
                self.children.start(rank_name(seat.role, seat.shard.rank), target, self.model, self.options, seat)
            total, layers = sum(len(seat.shard.layers) for seat in seats), count(1)
            progress(0, total)
            self._gather(m.Loaded, len(seats), lambda: progress(next(layers), total))
            self._tell_all(m.Measure())
            free = min(event.free_bytes for event in self._gather(m.Measured, len(seats)).values())
            sharing = -(-len(seats) * self.team.local_size // max(self._gpus(), 1))
            self._tell_all(m.Allocate(self._budget(free // sharing)))
            events = self._gather(m.Listening, len(seats))
            self.listening = {role: events[rank_name(role, shards[0].rank)] for role, shards in self.shards.items()}
            self._size(min(event.pool_bytes for event in events.values()))
            self._ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _ready(self) -> None:
        """The last step of `start`."""

    def _size(self, pool_bytes: int) -> None:
        self.sizings = self._sizings(pool_bytes)
        for sizing in self.sizings.values():
            sizing.check()

    def _sizings(self, pool_bytes: int) -> dict[Role, Sizing]:
        spec = self.model.spec
        return {role: Sizing(spec, layout, role, self.options, pool_bytes) for role, layout in self.layouts.items()}

    def _gpus(self) -> int:
        return torch.cuda.device_count() if self.options.device == "cuda" else 0

    def _seats(self, folder: str) -> list[rank.Seat]:
        """A host's ranks take its GPUs in turn. NCCL needs a worker's ranks on different ones."""
        gpus, team = self._gpus(), self.team
        cores = host.cores() // max(layout.tp for layout in self.layouts.values())
        threads = 1 if gpus else int(os.environ.get("OMP_NUM_THREADS") or max(1, cores))
        seats: list[rank.Seat] = []
        for role, shards in self.shards.items():
            backend = "nccl" if len(shards) * team.local_size <= gpus else "gloo"
            if 0 < gpus < (ranks := len(shards) * team.local_size):
                logging.getLogger("disagg").warning(
                    f"the {role} worker has {ranks} ranks on this host but only {gpus} GPU{'s' * (gpus > 1)}, so its "
                    "ranks share them and talk through gloo, which is slow; give each rank a GPU"
                )
            store = f"{folder}/{role}" if team.size == 1 else None
            for shard in shards:
                turn = self.options.first_gpu + team.local_index * len(shards) + len(seats)
                device = torch.device("cuda", turn % gpus) if gpus else torch.device("cpu")
                seats.append(rank.Seat(role, shard, device, backend, store, threads, self._host, team.first_host))
        return seats

    def _budget(self, free_bytes: int) -> int:
        options, budget = self.options, self.options.pool_bytes
        if budget is None:
            budget = int(POOL_SHARE[options.device] * free_bytes)
            if options.expected_tokens:
                budget = min(budget, max(s.useful_bytes(options.expected_tokens) for s in self._sizings(0).values()))
        buffer = max(options.buffer_cap(shard) for shards in self.shards.values() for shard in shards)
        if budget + buffer > free_bytes:
            raise DisaggError(
                f"a pool of {show_size(budget)} and a transfer buffer of {show_size(buffer)} do not fit: "
                f"each rank has {show_size(free_bytes)} free; lower --pool-size or --transfer-buffer-size"
            )
        self._size(budget)
        return budget

    def _tell_all(self, command: m.Command) -> None:
        for name in self.children.processes:
            self.children.send(name, command)

    def _gather(self, kind: type, ranks: int, other: Callable[[], None] = lambda: None) -> dict[str, Any]:
        events: dict[str, Any] = {}
        while len(events) < ranks:
            name, event = self.children.receive()
            if isinstance(event, kind):
                events[name] = event
            else:
                other()
        return events
