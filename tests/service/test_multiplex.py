"""A real worker's front end, alone and behind a real router. The test plays its rank 0."""

import asyncio
import json
import multiprocessing
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Stub

import grpc
import pytest

from disagg.engine import messages as m
from disagg.engine.launch import rank_name
from disagg.engine.processes import Children, Pipe
from disagg.service.router import exchange
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs
from disagg.service.worker import multiplexer
from disagg.service.worker.ranks import Ranks
from disagg.service.worker.server import Limits, Server
from tests.integration.cluster import events_of
from tests.transceiver.rig import eventually
from transceiver import Address

ROLE = "generation"


class Worker:
    """Its rank answers `Inspect` and `Stop`, and leaves the other commands to the test."""

    role = ROLE

    def __init__(self, stage, drain_timeout):
        ours, theirs = multiprocessing.Pipe()
        self.pipe, self._commands, self._loop = Pipe(theirs, m.CODEC), queue.Queue(), stage.loop
        children = Children()
        children.pipes[rank_name(ROLE)] = Pipe(ours, m.CODEC)
        config = Stub(max_position_embeddings=1 << 20)
        self.launch = Stub(
            children=children,
            shards={ROLE: [Stub(rank=0)]},
            layouts={ROLE: "tp=1"},
            listening={ROLE: Stub(pool_bytes=1)},
            sizings={ROLE: Stub(longest=lambda limit: limit)},
            model=Stub(spec=Stub(fields=dict), identity="a", stop_tokens=(), config=config),
            options=Stub(secrets=()),
            check=lambda *_: None,
        )

        async def start():
            server, self._stop = Server(Address("127.0.0.1", 0), ()), asyncio.Event()
            self.address, self.ranks = server.address, Ranks(self.launch, ROLE)
            return server.serve(self.launch, ROLE, self.ranks, "", Limits(4, drain_timeout), self._stop)

        self.serving = asyncio.run_coroutine_threadsafe(stage.run(start()), stage.loop)
        stage.enter_context(ThreadPoolExecutor()).submit(self._answer)
        stage.callback(self.serving.exception, 30)
        stage.callback(self.stop)
        self.channel = stage.enter_context(grpc.insecure_channel(self.address.endpoint))
        grpc.channel_ready_future(self.channel).result(30)

    def command(self):
        return self._commands.get(timeout=30)

    def stop(self):
        self._loop.call_soon_threadsafe(self._stop.set)

    def crash(self):
        self.pipe.send(m.Crashed("as scripted", ""))

    def _answer(self):
        while not self.serving.done():
            if not self.pipe.end.poll(0.05):
                continue
            match self.pipe.receive():
                case m.Inspect():
                    self.pipe.send(m.Inspected(0, 0, 0, 0, 0, 0))
                case m.Stop():
                    self.pipe.send(m.Stopped())
                case command:
                    self._commands.put(command)


@pytest.fixture
def worker(stage, request):
    return Worker(stage, drain_timeout=getattr(request, "param", 0.2))


@pytest.fixture
def ask(stage, worker):
    """Starts a streamed request. Gives its key, and a future of the response, which waits for the first token."""
    http, pool = stage.router(worker), ThreadPoolExecutor()

    def ask(**more):
        body = {"model": "m", "prompt": [5], "stream": True, "return_token_ids": True, **more}
        response = pool.submit(http.open, "/v1/completions", body)
        return worker.command().key, response

    ask.http = http
    yield ask
    pool.shutdown(wait=False)


def generate(key, prompt=(5,)):
    return pb.GenerateRequest(prefill={"key": key, "prompt": prompt}, max_tokens=9)


def open_stream(worker, *calls):
    """Put None in the queue to finish writing."""
    outbox = queue.Queue()
    for call in calls:
        outbox.put(call)
    return outbox, stubs.MultiplexerStub(worker.channel).Multiplex(iter(outbox.get, None), timeout=30)


def last(key, id):
    return m.Token(key, id, -0.5, finish_reason="length"), m.Ended(key, None, 0)


def test_a_separate_call_gets_one_event_a_message_and_no_new_field(worker):
    call = stubs.WorkerStub(worker.channel).Generate(generate("a"))
    worker.command()
    worker.pipe.send(m.Token("a", 0, 0.0), m.Token("a", 7, -1.0, (7, 8), (-1.0, -2.0)), *last("a", 9))
    assert list(call) == [
        pb.Event(token={}),
        pb.Event(token={"id": 7, "logprob": -1, "top_ids": [7, 8], "top_logprobs": [-1, -2]}),
        pb.Event(token={"id": 9, "logprob": -0.5, "finish_reason": "length"}),
    ]


def test_a_step_comes_in_one_message_and_the_stream_ends_after_its_last_call(worker, monkeypatch):
    monkeypatch.setattr(multiplexer, "MAX_EVENTS", 3)
    _, stream = open_stream(worker, pb.Call(generate=generate("a")), pb.Call(generate=generate("b")), None)
    assert [worker.command().key for _ in range(2)] == ["a", "b"]
    worker.pipe.send(m.Token("b", 1, 0.0), m.Token("a", 2, 0.0))
    assert [(event.key, event.token.id) for event in next(stream).events] == [("b", 1), ("a", 2)]
    worker.pipe.send(*last("a", 3), *last("b", 4))
    kinds = [[event.WhichOneof("kind") for event in message.events] for message in stream]
    assert kinds == [["token", "ended", "token"], ["ended"]]


def test_a_refusal_or_a_fault_ends_only_its_own_call(worker, caplog):
    worker.launch.check = lambda prompt, _: 1 / prompt[0]
    calls = [pb.Call(generate=generate("good")), pb.Call(), pb.Call(prefill={"key": "role"})]
    calls += [pb.Call(generate=generate("fault", [0])), pb.Call(generate=generate("good"))]
    _, stream = open_stream(worker, *calls, None)
    events = (event for message in stream for event in message.events)
    causes = [(event.key, event.ended.cause) for event in (next(events) for _ in range(3))]
    assert causes == [("role", "wrong_role"), ("fault", "worker_lost"), ("good", "duplicate_key")]
    worker.pipe.send(*last("good", 1))
    assert [event.WhichOneof("kind") for event in events] == ["token", "ended"]
    assert [record.msg for record in caplog.records if record.exc_info] == ["fault"]
    caplog.clear()


def test_a_stream_aborts_only_its_own_calls_and_all_of_them_when_it_is_cancelled(worker):
    other = stubs.WorkerStub(worker.channel).Generate(generate("other"))
    worker.command()
    calls = [pb.Call(generate=generate(key)) for key in "ab"] + [pb.Call(abort={"key": key}) for key in ("other", "a")]
    outbox, stream = open_stream(worker, *calls)
    assert [worker.command() for _ in range(3)][-1] == m.Abort("a")
    worker.pipe.send(m.Ended("a", "it was aborted", 0, "aborted"))
    assert next(stream).events[0].ended.cause == "aborted"
    stream.cancel()
    outbox.put(None)
    assert worker.command() == m.Abort("b") and other.is_active()


def test_a_prompt_that_is_larger_than_the_pipe_arrives_whole(worker):
    prompt = tuple(range(300_000))
    _, stream = open_stream(worker, pb.Call(generate=generate("a", prompt)), pb.Call(abort={"key": "a"}), None)
    assert (worker.command().prompt, worker.command()) == (prompt, m.Abort("a"))
    stream.cancel()


def test_waiting_tokens_share_a_write_but_not_an_event_and_end_at_a_stop_string(worker, ask, language, monkeypatch):
    writes, write = [], exchange.Exchange.write
    monkeypatch.setattr(exchange.Exchange, "write", lambda self, data: writes.append(data) or write(self, data))
    key, response = ask(stop="!", stream_options={"include_usage": True})
    worker.pipe.send(*(m.Token(key, id, -0.5) for id in language.encode("a\u2028b!cd", 99)))
    *chunks, usage = events_of(response.result())
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["a", "", "", "\u2028", "b", ""]
    assert writes[0].count(b"data: ") == 6 and writes[0].isascii()
    assert usage["usage"]["completion_tokens"] == ask.http.metric("disagg_generated_tokens_total") == 6
    assert worker.command() == m.Abort(key)


def test_a_failure_follows_its_tokens_and_a_client_that_leaves_disturbs_no_other(worker, ask):
    (failing, failed), (leaving, left), (staying, stayed) = ask(), ask(), ask()
    step = [m.Token(key, 40, -0.5) for key in (failing, leaving, staying)]
    worker.pipe.send(*step, m.Ended(failing, "as scripted", 0, "not_a_number"))
    token, error = events_of(failed.result())
    assert (token["choices"][0]["token_ids"], error["error"]["code"]) == ([40], "not_a_number")
    left.result().close()
    assert worker.command() == m.Abort(leaving)
    worker.pipe.send(m.Token(leaving, 41, -0.5), *last(staying, 42))
    assert [chunk["choices"][0]["token_ids"] for chunk in events_of(stayed.result())] == [[40], [42]]


@pytest.mark.parametrize("how", ["crash", "stop"])
def test_a_worker_that_goes_ends_every_answer(worker, ask, how):
    answers = dict([ask(), ask()])
    worker.pipe.send(*(m.Token(key, 40, -0.5) for key in answers))
    streams = [events_of(response.result()) for response in answers.values()]
    getattr(worker, how)()
    assert [list(stream)[-1]["error"]["code"] for stream in streams] == ["worker_lost"] * 2


@pytest.mark.parametrize("worker", [20], indirect=True)
def test_a_stopping_worker_refuses_new_calls_and_ends_a_stream_that_its_client_keeps_open(worker):
    outbox, stream = open_stream(worker, pb.Call(generate=generate("a")))
    worker.command()
    stubs.WorkerStub(worker.channel).Drain(pb.DrainRequest())
    outbox.put(pb.Call(generate=generate("late")))
    assert next(stream).events[0].ended.cause == "draining"
    worker.pipe.send(*last("a", 1))
    assert len(list(stream)) == 1 and stream.code() == grpc.StatusCode.OK
    outbox.put(None)


def test_a_broken_stream_fails_its_calls_and_the_next_request_opens_another(worker, ask, monkeypatch, caplog):
    key, response = ask()
    worker.pipe.send(m.Token(key, 40, -0.5))
    events = events_of(response.result())
    next(events)
    with monkeypatch.context() as patch:
        patch.setattr(multiplexer, "fill", lambda *_: 1 / 0)
        worker.pipe.send(m.Token(key, 41, -0.5))
        assert next(events)["error"]["code"] == "worker_lost" and worker.command() == m.Abort(key)
    caplog.clear()
    key, response = ask()
    worker.pipe.send(*last(key, 42))
    assert [chunk["choices"][0]["token_ids"] for chunk in events_of(response.result())] == [[42]]


def test_a_client_that_does_not_read_is_dropped_and_holds_up_no_other(worker, ask, logged, monkeypatch):
    monkeypatch.setattr(exchange, "CLIENT_SECONDS", 0.2)
    body = json.dumps({"model": "m", "prompt": [5], "stream": True, "logprobs": 20}).encode()
    with socket.create_connection(("127.0.0.1", int(ask.http.url.rpartition(":")[2])), 10) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        slow = worker.command().key
        key, response = ask()
        tokens = [m.Token(slow, 40, -0.5, tuple(range(20)), (-1 / 3,) * 20)] * 100
        eventually(lambda: worker.pipe.send(*tokens) or logged("request"))
        assert logged("request")[0]["outcome"] == "client_left" and worker.command() == m.Abort(slow)
    worker.pipe.send(*last(key, 42))
    assert len(list(events_of(response.result()))) == 1
