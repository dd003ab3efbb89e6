import multiprocessing
import os
import threading

import pytest

from disagg.engine import messages as m
from disagg.engine.processes import Children, Pipe
from disagg.errors import DisaggError

TOKENS = [m.Token("key", id, -0.5) for id in range(32)]


@pytest.fixture
def pipes():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        yield Pipe(ours, m.CODEC), Pipe(theirs, m.CODEC)


def test_several_messages_take_one_write_and_one_read(pipes, monkeypatch):
    writes, write = [], os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda *arguments: writes.append(1) or write(*arguments))
        pipes[0].send()
        pipes[0].send(*TOKENS)
    assert len(writes) == 1 and list(pipes[1].receive_ready()) == TOKENS


def test_receive_gives_one_message_and_leaves_the_next_to_be_polled(pipes):
    pipes[0].send(*TOKENS)
    for token in TOKENS:
        assert pipes[1].end.poll() and pipes[1].receive() == token
    assert not pipes[1].end.poll()


def test_a_message_may_be_cut_at_any_byte(pipes):
    data = pipes[0].pack(*TOKENS[:2])
    for cut in range(1, len(data)):
        os.write(pipes[0].end.fileno(), data[:cut])
        whole = list(pipes[1].receive_ready())
        os.write(pipes[0].end.fileno(), data[cut:])
        assert whole + [pipes[1].receive() for _ in range(2 - len(whole))] == TOKENS[:2]


def test_a_message_may_be_larger_than_the_pipe(pipes):
    long = m.Prefill("key", tuple(range(300_000)), "")
    threading.Thread(target=pipes[0].send, args=(long, m.Stop())).start()
    assert [pipes[1].receive(), pipes[1].receive()] == [long, m.Stop()]
    pipes[0].end.close()
    with pytest.raises(EOFError):
        pipes[1].receive()


def test_the_messages_before_a_crash_arrive(pipes):
    children = Children()
    children.pipes["rank"] = pipes[1]
    pipes[0].send(TOKENS[0], m.Crashed("as scripted", ""))
    messages = children.receive_ready("rank")
    assert next(messages) == TOKENS[0]
    with pytest.raises(DisaggError, match="rank: as scripted"):
        next(messages)
