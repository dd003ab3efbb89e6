"""Why a request failed, in a form that crosses gRPC and HTTP."""

from typing import Any

import grpc

MAX_MESSAGE_LENGTH = 1000
"""Of a failure, as it crosses gRPC."""
_KEY = "disagg-cause"
_CODES = {
    "invalid_request": grpc.StatusCode.INVALID_ARGUMENT,
    "too_long": grpc.StatusCode.OUT_OF_RANGE,
    "duplicate_key": grpc.StatusCode.ALREADY_EXISTS,
    "wrong_role": grpc.StatusCode.UNIMPLEMENTED,
    "incompatible": grpc.StatusCode.FAILED_PRECONDITION,
    "overloaded": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "draining": grpc.StatusCode.UNAVAILABLE,
    "worker_lost": grpc.StatusCode.UNAVAILABLE,
    "not_a_number": grpc.StatusCode.INTERNAL,
}


class Failure(Exception):
    """`cause` is one word from a fixed set, fit for a log or a label. The message may quote the request."""

    def __init__(self, cause: str, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.parameter = cause, parameter

    @classmethod
    def of(cls, error: grpc.aio.AioRpcError) -> "Failure":
        cause = next((value for key, value in error.trailing_metadata() or () if key == _KEY), None)
        return cls(cause, error.details() or "") if cause else cls.connection_broke()

    @classmethod
    def connection_broke(cls) -> "Failure":
        return cls("worker_lost", "the connection to a worker broke")

    async def end_call(self, call: Any) -> None:
        code = _CODES.get(self.cause, grpc.StatusCode.ABORTED)
        await call.abort(code, str(self)[:MAX_MESSAGE_LENGTH], ((_KEY, self.cause),))
