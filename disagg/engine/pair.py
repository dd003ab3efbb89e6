"""A context worker and a generation worker on this host, and requests that go through both."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

import torch

from disagg.engine import host, rank
from disagg.engine import messages as m
from disagg.engine.options import Options, Role
from disagg.engine.processes import Children
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError
from disagg.models.decoder import Model
from disagg.sizes import show_size
from transceiver.layout import Layout

POOL_SHARE = {"cpu": 0.25, "cuda": 0.7}
"""Of the memory that is free after the weights and a warm-up. The rest is for activations and transfer buffers."""
_LEADERS = {"context": "context rank 0", "generation": "generation rank 0"}


@dataclass
class Answer:
    key: str
    tokens: list[m.Token] = field(default_factory=list)
    prefill: m.Prefilled | None = None
    transfer: m.Committed | None = None
    ended: dict[str, m.Ended] = field(default_factory=dict)

    @property
    def error(self) -> str | None:
        return next((ended.error for ended in self.ended.values() if ended.error), None)


class Pair:
    def __init__(self, model: Model, context: Layout, generation: Layout, options: Options) -> None:
        """Starts nothing: `check` works at once, and `start` brings the workers up."""
        self.model, self.options = model, options
        self.layouts: dict[Role, Layout] = {"context": context, "generation": generation}
        for layout in self.layouts.values():
            layout.check(model.spec)
        self.children = Children()
        self._pool_bytes = options.pool_bytes
        self._answers: dict[str, Answer] = {}
        self._keys = count()
        self._sender = ""
        self._cleanup = ExitStack()
        if options.pool_bytes is not None:
            for sizing in self._sizings(options.pool_bytes):
                sizing.check()
        ranks, free = context.ranks + generation.ranks, host.free_bytes()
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
        if (stray := next((token for token in prompt if not 0 <= token < words), None)) is not None:
            raise DisaggError(f"the token id {stray} is outside the vocabulary; use ids from 0 to {words - 1}")
        if self._pool_bytes is not None:
            for sizing in self._sizings(self._pool_bytes):
                sizing.check_request(len(prompt), max_tokens)

    def start(
        self, progress: Callable[[int, int], None] = lambda *_: None, target: Callable[..., None] = rank.run
    ) -> Self:
        """Returns once every route is connected and warm. `progress` gets the layers loaded, and their total."""
        with ExitStack() as cleanup:
            seats = self._seats(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="disagg-")))
            cleanup.enter_context(self.children)
            for seat in seats:
                self.children.start(f"{seat.role} rank {seat.shard.rank}", target, self.model, self.options, seat)
            total, layers = sum(len(seat.shard.layers) for seat in seats), count(1)
            progress(0, total)
            self._gather(m.Loaded, len(seats), lambda: progress(next(layers), total))
            self._tell_all(m.Measure())
            measured = self._gather(m.Measured, len(seats))
            sharing = max(Counter(seat.device for seat in seats).values())
            self._allocate(min(event.free_bytes for event in measured.values()) // sharing)
            self._sender = self._gather(m.Listening, len(seats))[_LEADERS["context"]].address
            self.children.send(_LEADERS["generation"], m.Connect(self._sender))
            self._gather(m.Connected, self.layouts["generation"].ranks)
            self._cleanup = cleanup.pop_all()
        return self

    def submit(
        self, prompt: Sequence[int], max_tokens: int, ignore_eos: bool = False, salt: str = "", label: str = ""
    ) -> Answer:
        """Start both sides at once. The answer fills as `poll` or `wait` is called."""
        self.check(prompt, max_tokens)
        key, stop = f"{next(self._keys)}:{label}", () if ignore_eos else self.model.stop_tokens
        self.children.send(_LEADERS["generation"], m.Generate(key, self._sender, tuple(prompt), salt, max_tokens, stop))
        self.children.send(_LEADERS["context"], m.Prefill(key, tuple(prompt), salt))
        return self._answers.setdefault(key, Answer(key))

    def abort(self, answer: Answer) -> None:
        for leader in _LEADERS.values():
            self.children.send(leader, m.Abort(answer.key))

    def poll(self) -> None:
        """Wait for one event from the workers."""
        name, event = self.children.receive()
        answer = self._answers[event.key]
        match event:
            case m.Token():
                answer.tokens.append(event)
            case m.Prefilled():
                answer.prefill = event
            case m.Committed():
                answer.transfer = event
            case m.Ended():
                answer.ended[name] = event
                if len(answer.ended) == len(_LEADERS):
                    del self._answers[event.key]
                elif event.error:
                    self.abort(answer)

    def wait(self, answer: Answer) -> Answer:
        """Returns once both workers have released the request. A failed transfer is an error, never a recompute."""
        while answer.key in self._answers:
            self.poll()
        if answer.error:
            raise DisaggError(answer.error)
        return answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _sizings(self, pool_bytes: int) -> list[Sizing]:
        return [
            Sizing(self.model.spec, layout, role, self.options, pool_bytes) for role, layout in self.layouts.items()
        ]

    def _seats(self, folder: str) -> list[rank.Seat]:
        """Ranks take the GPUs in turn. NCCL needs a worker's ranks on different ones."""
        gpus = torch.cuda.device_count() if self.options.device == "cuda" else 0
        threads = (
            1 if gpus else max(1, len(os.sched_getaffinity(0)) // max(layout.tp for layout in self.layouts.values()))
        )
        seats: list[rank.Seat] = []
        for role, layout in self.layouts.items():
            backend = "nccl" if layout.ranks <= gpus else "gloo"
            for shard in layout.shards(self.model.spec):
                device = torch.device("cuda", len(seats) % gpus) if gpus else torch.device("cpu")
                seats.append(rank.Seat(role, shard, device, backend, f"{folder}/{role}", threads))
        return seats

    def _allocate(self, free_bytes: int) -> None:
        options = self.options
        if self._pool_bytes is None:
            self._pool_bytes = int(POOL_SHARE[options.device] * free_bytes)
            if options.expected_tokens:
                useful = max(sizing.useful_bytes(options.expected_tokens) for sizing in self._sizings(0))
                self._pool_bytes = min(self._pool_bytes, useful)
        shards = [shard for layout in self.layouts.values() for shard in layout.shards(self.model.spec)]
        if self._pool_bytes + (buffer := max(map(options.buffer_cap, shards))) > free_bytes:
            raise DisaggError(
                f"a pool of {show_size(self._pool_bytes)} and a transfer buffer of {show_size(buffer)} do not fit: "
                f"each rank has {show_size(free_bytes)} free; lower --pool-size or --transfer-buffer-size"
            )
        for sizing in self._sizings(self._pool_bytes):
            sizing.check()
        self._tell_all(m.Allocate(self._pool_bytes))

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
