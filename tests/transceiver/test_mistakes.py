"""Storage that has moved and arguments of the wrong type are refused by name, and never commit."""

import threading

import numpy as np
import pytest
import torch

from tests.transceiver.small import BLOCK, PART, blocks, connected, kv_memory
from transceiver import (
    CacheSpec,
    Component,
    Group,
    Secret,
    Sender,
    Settings,
    SetupError,
    Shard,
    TransferError,
    register,
)

MOVES = {
    "resize_": lambda tensor: tensor.resize_(1 << 20),
    "share_memory_": lambda tensor: tensor.share_memory_() if tensor.is_cpu else pytest.skip("moves only host memory"),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("side", ["source", "destination"])
def test_storage_that_has_moved_ends_open_transfers_and_refuses_new_ones(side, move, device):
    with connected(device=device) as ends:
        incoming, later = ends.expect(seal=side == "source"), ends.expect()
        if side == "destination":
            incoming.receive([[0, 1]])
        MOVES[move](getattr(ends, side))
        with pytest.raises(SetupError, match="storage has moved"):
            ends.expect() if side == "source" else later.receive([[2, 3]])
        incoming.receive([[0, 1]]) if side == "source" else ends.offers[0].seal()
        with pytest.raises(TransferError, match="storage has moved"):
            incoming.wait()


@pytest.mark.parametrize(("inference", "given"), [(False, list), (True, lambda whole: whole)])
def test_the_tensor_that_the_layers_were_cut_from_is_watched_too(inference, given):
    with torch.inference_mode(inference):
        whole = torch.zeros(2, 8, BLOCK, 1, 4)
        memory = register(kv_memory(*whole).shard, {"kv": {"x": given(whole)}})
    with Sender(memory) as sender, torch.inference_mode(inference):
        whole.set_(whole.clone())
        with pytest.raises(SetupError, match="storage has moved"):
            sender.offer("a", 1, [[0]])


async def callback():
    pass


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "ports": ["9100-9110", (9100, 9110), 9100, range(0), range(9100, 9110, 2), range(65530, 65540), range(10**12)],
        "secrets": ["a secret of enough characters", ["a secret of enough characters"], None],
        "checksum": ["false", "true", 0, 1],
        "buffer_bytes": ["16MiB", 1e9, True],
        "timeout": ["60", None, True, float("nan")],
        "lease": ["60", 0],
        "liveness": ["5", float("inf"), 1e-4],
        "host": [None, "", 0, b"127.0.0.1"],
        "advertise": [("host", 1), ""],
        "route": [None, "UCX", ["ucx"]],
        "transport": ["nvlink", True],
        "lossy": ["", True, [("float32", "bfloat16")]],
        "identity": ["digest", None, {"revision": 3}],
        "changed": [None, callback, threading.Event()],
        "broken": [callback],
        "clock": [1.0],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_of_the_wrong_type_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(SetupError, match=name) as refusal:
            Settings(**{name: value})
        assert "enough characters" not in str(refusal.value)


def test_a_setting_that_can_mean_only_one_thing_is_understood():
    secret, conversion = Secret("a secret of enough characters"), "float32->bfloat16"
    given = Settings(ports=[9100, 9101], secrets=secret, lossy=iter([conversion]), timeout=np.float32(2))
    assert (given.ports, given.secrets, given.lossy, given.timeout) == (range(9100, 9102), (secret,), (conversion,), 2)


def test_other_arguments_of_the_wrong_kind_are_refused_by_name():
    memory, spec = kv_memory(blocks()), CacheSpec(1, [Group("kv", [0], 1, True, PART)])
    with Sender(memory) as sender:
        mistakes = {
            "'typo' is none of this cache's groups": lambda: sender.offer("a", 1, {"kv": [0], "typo": [1]}),
            "tables is of type int": lambda: sender.offer("a", 1, 3),
            "not a flat list": lambda: sender.offer("a", 1, [[[0, 1]]]),
            "not a flat list of block numbers": lambda: sender.offer("a", 1, [[1.0]]),
            "tokens is of type bool": lambda: sender.offer("a", True, [[0]]),
            "settings is of type dict": lambda: Sender(memory, {}),
            "memory is of type Tensor": lambda: Sender(blocks()),
            "cannot advertise": lambda: Sender(memory, Settings(advertise="localhost:9000")),
            "not on a GPU": lambda: Sender(memory, Settings("direct", transport="cuda_ipc")),
            "layout is of type str": lambda: Shard(spec, "tp=1", 0),
            "shape is of type int": lambda: Component("x", "float32", 1, 4),
            "a secret is of type bytes": lambda: Secret(bytes(32)),
            "is of type ndarray": lambda: kv_memory(blocks().numpy()),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(SetupError, match=words):
                mistake()
