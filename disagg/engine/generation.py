"""The generation worker's scheduler."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from disagg.engine import messages as m
from disagg.engine.drafts import Text
from disagg.engine.options import Options
from disagg.engine.scheduler import ABORTED, Emit, Scheduler, drain
from disagg.engine.sizing import Sizing
from disagg.errors import NotANumber
from transceiver import Incoming

_NOT_A_NUMBER = NotANumber("the model's output is not a number; if it overflowed, use --dtype bf16 or fp32")


@dataclass
class _Answer:
    request: m.Generate
    text: Text
    tokens: int = 0
    last: int = 0
    running: int = 0
    """In how many of the running steps it has a row."""
    over: bool = False
    error: Exception | None = None

    @property
    def next_start(self) -> int:
        return len(self.request.prompt) + self.tokens + self.running - 1


class GenerationScheduler(Scheduler):
    """Reserves only against a live offer. An answer's first token leaves at its commit, and it joins the next step.

    A request with no sender is computed here, in the same steps as the answers.
    """

    def __init__(self, sizing: Sizing, options: Options, emit: Emit, transfers: Mapping[str, Incoming]) -> None:
        super().__init__(sizing, options, emit)
        self._transfers = transfers
        self._arriving: dict[str, m.Generate] = {}
        self._answers: dict[str, _Answer] = {}
        self._expect: list[m.Expect] = []
        self._connect: list[m.Connect] = []
        self._committed: list[str] = []
        self._accept: list[m.Accept] = []
        self._free_scratch = list(range(options.max_batch_size if sizing.drafts else 0))

    def submit(self, command: m.Command) -> None:
        match command:
            case m.Connect():
                self._connect.append(command)
            case m.Generate(key, sender, prompt) if self._arrive(command):
                self._arriving[key] = command
                if sender:
                    self._expect.append(m.Expect(key, sender, len(prompt)))
            case m.Abort(key) if self._arriving.pop(key, None) or self._answers.pop(key, None):
                self._end(key, ABORTED)

    def _hear_transfers(self) -> None:
        for key in list(self._arriving):
            if (transfer := self._transfers.get(key)) and transfer.done:
                self._take_over(self._arriving.pop(key), transfer)

    def _admit_offered(self) -> None:
        for key in self._admissible():
            if (transfer := self._transfers.get(key)) and transfer.offered and not self._admit(self._waiting[key]):
                return

    def _complete(self, step: m.Step) -> m.Step:
        return replace(
            step,
            connect=drain(self._connect),
            committed=drain(self._committed),
            accept=tuple(accept for accept in drain(self._accept) if accept.key in self._answers),
            expect=tuple(expect for expect in drain(self._expect) if expect.key in self._arriving),
        )

    def _answer_rows(self) -> list[m.Row]:
        """The answers are spread evenly over the stages' steps."""
        most, awaited = -(-len(self._answers) // self._sizing.stages), self._awaited()
        rows: list[m.Row] = []
        for key, answer in self._answers.items():
            due = answer.tokens + answer.running < answer.request.max_tokens and (key in awaited or not answer.running)
            if due and len(rows) < most:
                rows.append(self._answer_row(key, answer, awaited.get(key, answer.last)))
        for row in rows:
            # To the back of the line, in case more are due than a step takes.
            self._answers[row.key] = self._answers.pop(row.key)
        return rows

    def _awaited(self) -> dict[str, int]:
        """The ids by which a row can name its request's token while the running step is still choosing it.

        That takes a single stage, where the token is chosen by the ranks that need it, and no drafts, which follow it.
        """
        if not self._running or self._sizing.stages > 1 or self._sizing.drafts:
            return {}
        rows = self._running[0].rows
        samples = sum(row.samples for row in rows)
        return {row.key: number - samples for number, row in enumerate(rows) if not row.prompt}

    def _answer_row(self, key: str, answer: _Answer, last: int) -> m.Row:
        draft = answer.text.draft(self._sizing.drafts) if self._free_scratch else []
        start, ids = answer.next_start, (last, *draft)
        answer.running += 1
        self._allocator(key).grow(self._holdings[key], start, start + len(ids))
        scratch = self._free_scratch.pop() if draft else None
        return m.Row(key, start, ids, answer.request.sampling, samples=len(ids), scratch=scratch)

    def _decoded(self, row: m.Row, chosen: list[m.Sample], batch_size: int) -> None:
        """A draft is accepted as far as it equals what the model chose itself, so the answer does not change."""
        if row.scratch is not None:
            self._free_scratch.append(row.scratch)
        if not (answer := self._answers.get(row.key)):
            return
        answer.running -= 1
        right = 0
        while right + 1 < len(row.ids) and row.ids[right + 1] == chosen[right].id:
            right += 1
        if row.scratch is not None:
            allocator, holding = self._allocator(row.key), self._holdings[row.key]
            allocator.shrink(holding, row.start + right + 1, row.start + len(row.ids))
            allocator.settle(holding, row.start + right + 1)
            self._accept.append(m.Accept(row.key, row.scratch, right))
        for position, sample in enumerate(chosen[: right + 1]):
            if not answer.over:
                self._add(answer, sample.token(row.key, batch_size, drafted=position < right))
        self._end_if_over(answer)

    def _prefilled(self, first: m.Token) -> None:
        self._end_if_over(self._begin(self._arriving.pop(first.key), first))

    def _take_over(self, request: m.Generate, transfer: Incoming) -> None:
        if transfer.error:
            return self._end(request.key, type(transfer.error)(f"the transfer failed: {transfer.error}"))
        holding = self._holdings[request.key]
        self._committed.append(request.key)
        self._events.append(m.Committed(request.key, holding.hit, *transfer.receipt, transfer.ended_at))
        answer = self._begin(request, m.CODEC.decode(transfer.note))
        # Caching a long prompt's blocks takes milliseconds, which the first token need not wait for.
        self._flush()
        self._allocator(request.key).settle(holding, len(request.prompt))
        self._more_room = True
        self._end_if_over(answer)

    def _begin(self, request: m.Generate, first: m.Token) -> _Answer:
        answer = self._answers[request.key] = _Answer(request, Text(request.prompt if self._sizing.drafts else ()))
        self._add(answer, first)
        return answer

    def _add(self, answer: _Answer, token: m.Token) -> None:
        if math.isnan(token.logprob):
            answer.over, answer.error = True, _NOT_A_NUMBER
            return
        answer.text.append(token.id)
        answer.tokens, answer.last = answer.tokens + 1, token.id
        full = answer.tokens == answer.request.max_tokens
        reason = "stop" if token.id in answer.request.stop_tokens else "length" if full else ""
        answer.over = bool(reason)
        self._events.append(replace(token, finish_reason=reason) if reason else token)

    def _end_if_over(self, answer: _Answer) -> None:
        if answer.over:
            del self._answers[answer.request.key]
            self._end(answer.request.key, answer.error)
