"""A context worker and a generation worker on this host, and requests that go through both."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from disagg.engine import messages as m
from disagg.engine.launch import Launch, rank_name
from disagg.engine.options import Options
from disagg.engine.sampling import GREEDY, Sampling
from disagg.errors import DisaggError
from disagg.models.decoder import Model
from transceiver import Layout

_LEADERS = {"context": rank_name("context"), "generation": rank_name("generation")}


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


class Pair(Launch):
    """`start` returns once every route is connected and warm."""

    def __init__(self, model: Model, context: Layout, generation: Layout, options: Options) -> None:
        super().__init__(model, {"context": context, "generation": generation}, options)
        self._answers: dict[str, Answer] = {}
        self._keys = count()

    def submit(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        ignore_eos: bool = False,
        salt: str = "",
        label: str = "",
        sampling: Sampling = GREEDY,
    ) -> Answer:
        """Start both sides at once. The answer fills as `poll` or `wait` is called."""
        self.check(prompt, max_tokens)
        key, stop = f"{next(self._keys)}:{label}", () if ignore_eos else self.model.stop_tokens
        request = m.Generate(key, self.listening["context"].address, tuple(prompt), salt, max_tokens, stop, sampling)
        self.children.send(_LEADERS["generation"], request)
        self.children.send(_LEADERS["context"], m.Prefill(key, request.prompt, salt, sampling))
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

    def _ready(self) -> None:
        self.children.send(_LEADERS["generation"], m.Connect(self.listening["context"].address))
        self._gather(m.Connected, self.layouts["generation"].ranks)
