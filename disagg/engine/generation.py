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
from transceiver.incoming import Incoming

_MAX_PADDING, _FREE_TOKENS = 2, 16384
"""A step gathers at most that many times its rows' own tokens, unless it gathers fewer than this anyway."""


@dataclass
class _Answer:
    request: m.Generate
    text: Text
    tokens: int = 0
    last: int = 0

    @property
    def cached(self) -> int:
        return len(self.request.prompt) + self.tokens - 1


class GenerationScheduler(Scheduler):
    """Reserves only against a live offer. A request joins the running batch at the step after its commit.

    A request with no sender is computed here, and its chunks take turns with the running batch.
    """

    def __init__(self, sizing: Sizing, options: Options, emit: Emit, transfers: Mapping[str, Incoming]) -> None:
        super().__init__(sizing, options, emit)
        self._transfers = transfers
        self._arriving: dict[str, m.Generate] = {}
        self._answers: dict[str, _Answer] = {}
        self._expect: list[m.Expect] = []
        self._connect: list[m.Connect] = []
        self._accept: list[m.Accept] = []
        self._just_prefilled = False

    def submit(self, command: m.Command) -> None:
        match command:
            case m.Connect():
                self._connect.append(command)
            case m.Generate(key, sender, prompt) if self._fits_ever(key, len(prompt), command.max_tokens, not sender):
                self._arriving[key] = command
                if sender:
                    self._expect.append(m.Expect(key, sender, len(prompt)))
            case m.Abort(key) if self._arriving.pop(key, None) or self._answers.pop(key, None):
                self._end(key, ABORTED)

    def next_step(self) -> m.Step:
        for key in [key for key in self._arriving if key in self._transfers and self._transfers[key].done]:
            self._take_over(self._arriving.pop(key), self._transfers[key])
        admit = self._admit_offered()
        if self._prefilling and not (self._just_prefilled and self._answers):
            step = self._next_chunk(self._prefilling)
        else:
            step = m.Step(rows=(rows := self._next_rows()), sample=bool(rows))
        self._just_prefilled = step.prefill
        return replace(
            step,
            connect=drain(self._connect),
            release=drain(self._release),
            accept=tuple(accept for accept in drain(self._accept) if accept.key in self._answers),
            expect=tuple(expect for expect in drain(self._expect) if expect.key in self._arriving),
            orders=self._orders(),
            admit=admit,
        )

    def ran(self, step: m.Step, samples: m.Samples) -> None:
        if not step.prefill:
            self._decoded(step, samples)
        elif token := self._ran_chunk(step, samples):
            self._begin(self._arriving.pop(token.key), token)

    def _decoded(self, step: m.Step, samples: m.Samples) -> None:
        """A draft is accepted as far as it equals what the model chose itself, so the answer does not change."""
        for index, (row, chosen) in enumerate(zip(step.rows, samples, strict=True)):
            right = 0
            while right + 1 < len(row.ids) and row.ids[right + 1] == chosen[right][0]:
                right += 1
            holding = self._holdings[row.key]
            self._allocator(row.key).shrink(holding, row.start + right + 1, row.start + len(row.ids))
            self._allocator(row.key).settle(holding, row.start + right + 1)
            if len(row.ids) > 1:
                self._accept.append(m.Accept(row.key, index, right))
            # To the back of the line, in case more are running than a step takes.
            self._answers[row.key] = self._answers.pop(row.key)
            for position, sample in enumerate(chosen[: right + 1]):
                if row.key in self._answers:
                    self._add(m.Token(row.key, *sample, batch_size=len(step.rows), drafted=position < right))

    def _admit_offered(self) -> tuple[m.Admit, ...]:
        admitted = []
        for key, request in self._arriving.items():
            due = key in self._transfers and self._transfers[key].offered if request.sender else not self._prefilling
            if due and key not in self._holdings:
                if not (admit := self._admit(request, request.max_tokens, computes=not request.sender)):
                    break
                admitted.append(admit)
        return tuple(admitted)

    def _next_batch(self) -> dict[str, _Answer]:
        """Attention gathers every row out to the longest, so a long request and many short ones take turns."""
        batch: dict[str, _Answer] = {}
        longest = total = 0
        for key, answer in self._answers.items():
            gathered = (len(batch) + 1) * max(longest, answer.cached)
            if gathered <= max(_MAX_PADDING * (total + answer.cached), _FREE_TOKENS):
                batch[key], longest, total = answer, max(longest, answer.cached), total + answer.cached
            if len(batch) == self._options.max_batch_size:
                break
        return batch

    def _next_rows(self) -> tuple[m.Row, ...]:
        """If any request has a draft, the others get one of zeros, which is verified like any other."""
        answers, count = self._next_batch(), self._sizing.drafts
        drafts = [answer.text.draft(count) if count else [] for answer in answers.values()]
        filler, rows = [0] * count * any(drafts), []
        for (key, answer), draft in zip(answers.items(), drafts, strict=True):
            rows.append(m.Row(key, answer.cached, (answer.last, *(draft or filler)), answer.request.sampling))
            self._allocator(key).grow(self._holdings[key], answer.cached, answer.cached + len(rows[-1].ids))
        return tuple(rows)

    def _take_over(self, request: m.Generate, transfer: Incoming) -> None:
        if transfer.error:
            return self._end(request.key, type(transfer.error)(f"the transfer failed: {transfer.error}"))
        self._emit(m.Committed(request.key, self._holdings[request.key].hit, *transfer.receipt, transfer.ended_at))
        self._allocator(request.key).settle(self._holdings[request.key], len(request.prompt))
        self._refused = None
        self._begin(request, m.CODEC.decode(transfer.note))

    def _begin(self, request: m.Generate, first: m.Token) -> None:
        self._answers[request.key] = _Answer(request, Text(request.prompt))
        self._add(first)

    def _add(self, token: m.Token) -> None:
        if math.isnan(token.logprob):
            del self._answers[token.key]
            error = NotANumber("the model's output is not a number; if it overflowed, use --dtype bf16 or fp32")
            return self._end(token.key, error)
        answer = self._answers[token.key]
        answer.text.append(token.id)
        answer.tokens, answer.last = answer.tokens + 1, token.id
        full = answer.tokens == answer.request.max_tokens
        reason = "stop" if token.id in answer.request.stop_tokens else "length" if full else ""
        self._emit(replace(token, finish_reason=reason))
        if reason:
            del self._answers[token.key]
            self._end(token.key)
