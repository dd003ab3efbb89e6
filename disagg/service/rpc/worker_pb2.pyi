from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    CONTEXT: _ClassVar[Role]
    GENERATION: _ClassVar[Role]
ROLE_UNSPECIFIED: Role
CONTEXT: Role
GENERATION: Role

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "seed", "top_logprobs")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int
    top_logprobs: int
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., top_logprobs: _Optional[int] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("key", "prompt", "salt", "sampling")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    key: str
    prompt: _containers.RepeatedScalarFieldContainer[int]
    salt: str
    sampling: Sampling
    def __init__(self, key: _Optional[str] = ..., prompt: _Optional[_Iterable[int]] = ..., salt: _Optional[str] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("prefill", "sender", "max_tokens", "ignore_eos", "stop_tokens")
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prefill: PrefillRequest
    sender: str
    max_tokens: int
    ignore_eos: bool
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prefill: _Optional[_Union[PrefillRequest, _Mapping]] = ..., sender: _Optional[str] = ..., max_tokens: _Optional[int] = ..., ignore_eos: _Optional[bool] = ..., stop_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("prefilled", "committed", "token", "ended", "key")
    PREFILLED_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    prefilled: Prefilled
    committed: Committed
    token: Token
    ended: Ended
    key: str
    def __init__(self, prefilled: _Optional[_Union[Prefilled, _Mapping]] = ..., committed: _Optional[_Union[Committed, _Mapping]] = ..., token: _Optional[_Union[Token, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ..., key: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("prefill", "generate", "abort")
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    prefill: PrefillRequest
    generate: GenerateRequest
    abort: AbortRequest
    def __init__(self, prefill: _Optional[_Union[PrefillRequest, _Mapping]] = ..., generate: _Optional[_Union[GenerateRequest, _Mapping]] = ..., abort: _Optional[_Union[AbortRequest, _Mapping]] = ...) -> None: ...

class Events(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Ended(_message.Message):
    __slots__ = ("cause", "error")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    cause: str
    error: str
    def __init__(self, cause: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class Prefilled(_message.Message):
    __slots__ = ("cached_tokens", "queued_seconds", "seconds")
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    queued_seconds: float
    seconds: float
    def __init__(self, cached_tokens: _Optional[int] = ..., queued_seconds: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class Committed(_message.Message):
    __slots__ = ("kept_tokens", "flows", "waiting_seconds", "moving_seconds")
    KEPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    kept_tokens: int
    flows: _containers.RepeatedCompositeFieldContainer[Flow]
    waiting_seconds: float
    moving_seconds: float
    def __init__(self, kept_tokens: _Optional[int] = ..., flows: _Optional[_Iterable[_Union[Flow, _Mapping]]] = ..., waiting_seconds: _Optional[float] = ..., moving_seconds: _Optional[float] = ...) -> None: ...

class Flow(_message.Message):
    __slots__ = ("source", "destination", "route", "transport", "kv_bytes", "state_bytes")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    source: int
    destination: int
    route: str
    transport: str
    kv_bytes: int
    state_bytes: int
    def __init__(self, source: _Optional[int] = ..., destination: _Optional[int] = ..., route: _Optional[str] = ..., transport: _Optional[str] = ..., kv_bytes: _Optional[int] = ..., state_bytes: _Optional[int] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "top_ids", "top_logprobs", "finish_reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    finish_reason: str
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., finish_reason: _Optional[str] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class AbortReply(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: bool
    def __init__(self, found: _Optional[bool] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("role", "layout", "draining", "instance", "sender", "identity", "secret_names", "vocabulary", "max_tokens", "requests", "pool", "buffer", "rejected_messages", "multiplexes")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SECRET_NAMES_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    REJECTED_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    MULTIPLEXES_FIELD_NUMBER: _ClassVar[int]
    role: Role
    layout: str
    draining: bool
    instance: str
    sender: str
    identity: str
    secret_names: _containers.RepeatedScalarFieldContainer[str]
    vocabulary: str
    max_tokens: int
    requests: int
    pool: Pool
    buffer: Buffer
    rejected_messages: int
    multiplexes: bool
    def __init__(self, role: _Optional[_Union[Role, str]] = ..., layout: _Optional[str] = ..., draining: _Optional[bool] = ..., instance: _Optional[str] = ..., sender: _Optional[str] = ..., identity: _Optional[str] = ..., secret_names: _Optional[_Iterable[str]] = ..., vocabulary: _Optional[str] = ..., max_tokens: _Optional[int] = ..., requests: _Optional[int] = ..., pool: _Optional[_Union[Pool, _Mapping]] = ..., buffer: _Optional[_Union[Buffer, _Mapping]] = ..., rejected_messages: _Optional[int] = ..., multiplexes: _Optional[bool] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("capacity_bytes", "live_bytes", "cached_bytes")
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    capacity_bytes: int
    live_bytes: int
    cached_bytes: int
    def __init__(self, capacity_bytes: _Optional[int] = ..., live_bytes: _Optional[int] = ..., cached_bytes: _Optional[int] = ...) -> None: ...

class Buffer(_message.Message):
    __slots__ = ("capacity_bytes", "used_bytes", "peak_bytes")
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    capacity_bytes: int
    used_bytes: int
    peak_bytes: int
    def __init__(self, capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
