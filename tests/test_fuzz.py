"""Mutated inputs for the three parsers. Each gives a result or one of our errors, in bounded time and memory."""

import json
import random
import resource
import time

import msgpack
import psutil
import pytest

from disagg.errors import DisaggError
from disagg.geometry.builtin import GEOMETRIES
from disagg.geometry.config import load_config
from disagg.geometry.dtypes import cache_dtypes
from disagg.geometry.families import describe
from tests.caches import hybrid
from transceiver import Layout, TransceiverError
from transceiver.control import messages as m
from transceiver.layouts.mark import Mark
from transceiver.layouts.plan import plan
from transceiver.memory.lease import Lease
from transceiver.parts import CODEC
from transceiver.routes.staged.messages import Chunk, Vouch

# Of the processor's time, so a busy host does not matter. An input takes about a millisecond.
SECONDS, BYTES = 5, 512 << 20
ODD = [None, True, -1, 0, 1, 3, 4096, 2**24, 2**31, 2**63 - 1, 0.5, float("inf"), float("nan"), "", "x", "é" * 9999]
ODD += [[], [[]], [None], {}, {"a": 1}, [0] * 5000, "mamba", "float32"]
MESSAGES = [
    m.Hello(hybrid(), {"weights": "a"}, Layout(2, 2, (3, 4)), 1, b"nonce"),
    m.Welcome(b"nonce", hybrid("A"), Layout(), 0, ("127.0.0.1:1",), {"ucx": b"invitation"}),
    m.Offer("key", b"id", Mark(1, 2), b"note", (b"\0" * 8,), 5, Lease(1, 2), 0),
    Chunk(b"id", 7, 32, Mark(), 0, 16),
    Vouch(b"id", 2**64 - 1),
    m.Report("key", b"id", m.Failure("Cancelled", "why"), (m.Flow(0, 1, "ucx", "tcp", 1, 2),), 0.5),
    m.Renew((b"a", b"b")),
]


def reshape(rng, value):
    """Change one place in nested lists and dicts."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.08:
        return rng.choice([*ODD, [value], [value] * 50])
    place, copy = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    if rng.random() < 0.1:
        del copy[place]
    else:
        copy[place] = reshape(rng, value[place])
    return copy


def splice(rng, data):
    for _ in range(rng.choice([0, 0, 1, 2, 5])):
        start, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 4, 99])
        patch = rng.choice(
            [rng.randbytes(size), data[start : start + size] * rng.choice([2, 2000]), b"\xdd\xff\xff\xff\xff"]
        )
        data = data[:start] + patch + data[start + size :]
    return data


def message(rng, folder):
    data = msgpack.packb(reshape(rng, msgpack.unpackb(CODEC.encode(rng.choice(MESSAGES)))))
    decoded = CODEC.decode(splice(rng, data))
    assert CODEC.encode(CODEC.decode(CODEC.encode(decoded))) == CODEC.encode(decoded)


def layout(rng, folder):
    values = [
        "1",
        "2",
        "4",
        "16",
        "3+4",
        "0",
        "-1",
        "",
        "1024",
        "65536",
        "9" * 5000,
        "\u0663",
        "1e3",
        " 2 ",
        "1+" * 999 + "1",
    ]
    names = ["tp", "pp", "layers", "attention_dp", "cp", "cp_block", "TP ", ""]
    texts = [
        ",".join(f"{n}={rng.choice(values[: rng.choice([4, 99])])}" for n in rng.sample(names, rng.randint(1, 3)))
        for _ in "ab"
    ]
    first, second = (
        Layout.parse(splice(rng, texts[0].encode()).decode(errors="surrogateescape")),
        Layout.parse(texts[1]),
    )
    assert Layout.parse(str(first)).shards(hybrid()) and plan(hybrid(), first, second)


def config(rng, folder):
    values = rng.choice(list(GEOMETRIES.values())) | {"num_nextn_predict_layers": 1}
    values = reshape(rng, rng.choice([values, {"text_config": values}]))
    (folder / "config.json").write_bytes(splice(rng, json.dumps(values).encode()))
    spec = describe(read := load_config(str(folder)), cache_dtypes(read), drafts=rng.random() < 0.3)
    assert plan(spec, Layout(), Layout(pp=2)) and spec.kv_bytes_per_token + spec.state_bytes > 0


@pytest.fixture
def capped():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("target", [message, layout, config])
@pytest.mark.parametrize("seeds", [range(3000), pytest.param(range(3000, 100_000), marks=pytest.mark.long)], ids=len)
def test_every_input_gives_a_result_or_a_clear_error(target, seeds, tmp_path, capped):
    accepted = 0
    for seed in seeds:
        started = time.thread_time()
        try:
            target(random.Random(seed), tmp_path)
            accepted += 1
        except (DisaggError, TransceiverError) as error:
            assert len(str(error)) < 2000, (seed, str(error)[:200])
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
        assert time.thread_time() - started < SECONDS, seed
    assert 0.005 < accepted / len(seeds) < 0.9
