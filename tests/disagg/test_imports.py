"""PyTorch and numba take seconds to load, so whatever needs neither must not load them."""

import subprocess
import sys

import pytest

import transceiver

DESCRIBE_AND_PLAN = """
from transceiver import CacheSpec, Component, Group, Layout, Volume, plan
spec = CacheSpec(2, [Group("attention", range(2), 4, True, [Component("k", "bfloat16", 4, (8,))])])
assert all(Volume(spec, pieces)(16) for pieces in plan(spec, Layout(tp=2), Layout(pp=2)).values())
"""
SETTINGS = """
from transceiver import Address, Secret, Settings
assert Address.parse("127.0.0.1:1").is_loopback and Settings(secrets=Secret("a secret for a test"))
"""


@pytest.mark.parametrize(
    ("code", "also_unloaded"),
    [
        pytest.param(DESCRIBE_AND_PLAN, {"numpy", "zmq"}, id="describing and planning"),
        pytest.param(SETTINGS, {"numpy"}, id="settings"),
        pytest.param("import disagg.cli.main", {"numpy", "psutil"}, id="the command line"),
        pytest.param("import disagg.service.router.server, disagg.service.router.vllm.api", set(), id="the router"),
    ],
)
def test_neither_torch_nor_numba_is_loaded_by(code, also_unloaded):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert not ({"torch", "numba"} | also_unloaded).intersection(loaded)


def test_every_public_name_loads_and_no_other_does():
    for name in transceiver.__all__:
        getattr(transceiver, name)
    assert not hasattr(transceiver, "Placement")
