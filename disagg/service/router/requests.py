"""The bodies of OpenAI's two completion requests. A parameter that cannot be honoured is refused."""

import difflib
import json
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from disagg.service.errors import Failure

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH, MAX_MESSAGES, MAX_TOP_LOGPROBS = 128, 16, 256, 4096, 20
_Text = Annotated[str, Field(max_length=1 << 30)]
"""A constraint makes pydantic check that the text is valid Unicode."""
_Count = Annotated[int, Field(ge=1, lt=1 << 31)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _parse(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        # This is several times slower, but it takes more, such as a byte-order mark, and names a fault more exactly.
        return json.loads(body)


class _Form(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    NEUTRAL: ClassVar[dict[str, Any]] = {}
    """Parameters that we lack, each with the value at which it asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_others(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if name in cls.model_fields or value is None or (name in cls.NEUTRAL and value == cls.NEUTRAL[name]):
                continue
            near = [] if name in cls.NEUTRAL else difflib.get_close_matches(name[:80], cls.model_fields, 1, 0.8)
            remedy = f"did you mean {near[0]!r}?" if near else "leave it out"
            raise Failure("unsupported_parameter", f"{name[:80]!r} is not supported; {remedy}", name[:80])
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(_Form):
    NEUTRAL = {"include_obfuscation": False}
    include_usage: bool = False


class Request(_Form):
    NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}}
    model: _Text
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
    ] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # The rest are not OpenAI's. They have the names that vLLM gives them.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    return_token_ids: bool = False

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = _parse(body)
        except (ValueError, RecursionError) as error:
            raise Failure("invalid_request", f"the body is not valid JSON: {error}") from error
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"])) or None
            reason = first["msg"].removeprefix("Value error, ") if name else "it must be a JSON object"
            raise Failure("invalid_request", f"{name or 'the body'}: {reason}", name) from error

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""
        raise NotImplementedError


class CompletionRequest(Request):
    NEUTRAL = Request.NEUTRAL | {"echo": False, "suffix": "", "best_of": 1}
    prompt: list[Any]
    """Each is text or a list of token ids."""
    logprobs: _TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, given: Any) -> list[Any]:
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"give at most {MAX_CHOICES} prompts")
        for prompt in prompts:
            if isinstance(prompt, str):
                if prompt.encode(errors="replace").decode() != prompt:
                    raise ValueError("the text is not valid Unicode")
            elif not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
                raise ValueError("give text, a list of token ids, or a list of either")
        return prompts

    @property
    def top(self) -> int | None:
        return self.logprobs


class Message(_Form):
    NEUTRAL = {"tool_calls": [], "annotations": []}
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text
    name: _Text | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in given):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in given)

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatRequest(Request):
    NEUTRAL = Request.NEUTRAL | {"tools": [], "tool_choice": "none", "store": False, "modalities": ["text"]}
    NEUTRAL |= {"response_format": {"type": "text"}}
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Failure("invalid_request", "top_logprobs needs logprobs to be true", "top_logprobs")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise Failure("invalid_request", "max_tokens and max_completion_tokens differ; give one", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
