"""The wire to a vLLM server: its own completions API, in token ids, with `kv_transfer_params`."""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import aiohttp

from disagg.engine.roles import Role
from disagg.service.errors import Failure
from disagg.service.router.wire import LIVENESS_SECONDS, SILENT, Call, Unreachable
from disagg.service.rpc import worker_pb2 as pb
from transceiver.address import Address
from transceiver.secret import Secret

_LINE_BYTES = 1 << 24
_PREFILL = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}


class Vllm:
    overlaps = False

    def __init__(self, role: Role, address: Address, key: str | None) -> None:
        self._role, self._url = role, f"http://{address.endpoint}"
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._session: aiohttp.ClientSession | None = None
        self._model = self._instance = ""
        self._tickets: dict[str, str] = {}

    async def status(self, secrets: Sequence[Secret]) -> pb.StatusReply:
        if not self._session:
            # vLLM closes a connection that is idle for 5 s, and a request sent just then would be lost.
            connector, self._instance = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), uuid.uuid4().hex
            options: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": _LINE_BYTES}
            self._session = aiohttp.ClientSession(self._url, connector=connector, headers=self._headers, **options)
        options = {
            "timeout": aiohttp.ClientTimeout(LIVENESS_SECONDS),
            "raise_for_status": True,
            "allow_redirects": False,
        }
        try:
            async with self._session.get("/health", **options), self._session.get("/v1/models", **options) as response:
                model = (await response.json())["data"][0]
            self._model = model["id"]
            return pb.StatusReply(role=self._role.upper(), instance=self._instance, max_tokens=model["max_model_len"])
        except TimeoutError as error:
            raise Unreachable(SILENT) from error
        except aiohttp.ClientResponseError as error:
            remedy = "; give the router its --api-key in --worker-key-file" * (error.status == 401)
            raise Unreachable(f"it answers with the status {error.status}{remedy}") from error
        except (aiohttp.ClientError, LookupError, TypeError, ValueError) as error:
            raise Unreachable("no vLLM server answers there") from error

    def sender(self, status: pb.StatusReply, key: str) -> str:
        return self._tickets.get(key, "")

    async def events(self, request: Call) -> AsyncGenerator[pb.Event, None]:
        try:
            if isinstance(request, pb.PrefillRequest):
                async with self._post(request, _PREFILL) as response:
                    answer = _checked(await response.json(), transfers=True)
                if ticket := answer.get("kv_transfer_params"):
                    self._tickets[request.key] = json.dumps(ticket)
                elif len(request.prompt) > 1:
                    raise Failure("incompatible", "the context server offers no cache; check its --kv-transfer-config")
                yield _prefilled(answer)
                await asyncio.Event().wait()  # As long as the attempt lasts, its ticket does.
            else:
                async with self._post(request.prefill, _generation(request)) as response:
                    async for event in _events(response, request):
                        yield event
        except (aiohttp.ClientError, LookupError, TypeError, ValueError) as error:
            raise Failure("worker_lost", "the connection to a worker broke") from error
        finally:
            self._tickets.pop(getattr(request, "key", ""), None)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _post(self, request: pb.PrefillRequest, more: dict[str, Any]) -> Any:
        if not self._session:
            raise aiohttp.ClientConnectionError
        body = {"model": self._model, "prompt": list(request.prompt), "cache_salt": request.salt or None, **more}
        return self._session.post("/v1/completions", json=body, allow_redirects=False)


def _generation(request: pb.GenerateRequest) -> dict[str, Any]:
    sampling = request.prefill.sampling
    return {
        "max_tokens": request.max_tokens,
        # Only an answer that is not streamed says how its cache came.
        "stream": request.max_tokens > 1,
        "ignore_eos": request.ignore_eos,
        "stop_token_ids": list(request.stop_tokens),
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, 1e-9) if sampling.HasField("top_p") else 1,
        "top_k": sampling.top_k,
        "seed": sampling.seed % (1 << 63),
        # Otherwise the model's generation_config.json would set these two.
        "repetition_penalty": 1,
        "min_p": 0,
        "logprobs": sampling.top_logprobs,
        "return_tokens_as_token_ids": True,
        "kv_transfer_params": json.loads(request.sender) if request.sender else None,
    }


async def _events(response: aiohttp.ClientResponse, request: pb.GenerateRequest) -> AsyncGenerator[pb.Event, None]:
    """A whole answer is one line of JSON, and so is each chunk of a stream."""
    begun = False
    async for line in response.content:
        if not (data := line.removeprefix(b"data: ")).startswith(b"{"):
            continue
        answer = _checked(json.loads(data), transfers=bool(request.sender) and not begun)
        for token in _tokens(answer["choices"][0], request.prefill.sampling.top_logprobs):
            if not begun:
                yield _committed(answer, request) if request.sender else _prefilled(answer)
            begun = True
            yield pb.Event(token=token)
            if token.finish_reason:
                return
    raise Failure("worker_lost", "the worker's answer broke off")


def _checked(answer: dict[str, Any], transfers: bool) -> dict[str, Any]:
    if error := answer.get("error"):
        cause = "invalid_request" if error["code"] == 400 else "transfer_error" if transfers else "worker_lost"
        raise Failure(cause, f"vLLM says: {str(error['message'])[:500]}")
    return answer


def _committed(answer: dict[str, Any], request: pb.GenerateRequest) -> pb.Event:
    flows = (answer.get("kv_transfer_params") or {}).get("flows")
    if flows is None and request.max_tokens == 1:
        raise Failure("incompatible", "the generation server loads no cache; check its --kv-transfer-config")
    return pb.Event(committed={"flows": flows})


def _prefilled(answer: dict[str, Any]) -> pb.Event:
    details = (answer.get("usage") or {}).get("prompt_tokens_details") or {}
    return pb.Event(prefilled={"cached_tokens": details.get("cached_tokens") or 0})


def _tokens(choice: dict[str, Any], top: int) -> Iterator[pb.Token]:
    """A chunk may hold several."""
    reason, logprobs = choice.get("finish_reason") or "", choice["logprobs"]
    if reason not in ("", "stop", "length"):
        raise Failure("worker_lost", "the worker aborted the answer")
    for index, (name, logprob) in enumerate(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)):
        likeliest = sorted(logprobs["top_logprobs"][index].items(), key=lambda entry: -entry[1])[:top] if top else []
        yield pb.Token(
            id=int(name.removeprefix("token_id:")),
            logprob=logprob,
            top_ids=[int(each.removeprefix("token_id:")) for each, _ in likeliest],
            top_logprobs=[value for _, value in likeliest],
            finish_reason=reason if index == len(logprobs["tokens"]) - 1 else "",
        )
