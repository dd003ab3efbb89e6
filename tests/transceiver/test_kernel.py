"""The Triton kernel under Triton's interpreter, so that a host with no GPU checks its arithmetic too."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from tests.transceiver.test_copy import reshard, sum_shards
from transceiver.copy.gpu.launch import lay_out


@pytest.fixture(scope="module")
def run(device):
    if device.type == "cuda":
        pytest.skip("test_copy runs the real kernel here")
    kernel = importlib.import_module("transceiver.copy.gpu.kernel")
    sums, total = kernel.new_sums(device), torch.zeros(1, dtype=torch.int64)

    def run(copy):
        for width in copy.jobs.widths:
            launch, tasks, tiles = lay_out(copy.cut(), width, kernel.TILE)
            arrays = torch.from_numpy(copy.jobs.array), torch.from_numpy(launch)
            kernel.move[(tiles,)](*arrays, sums, tasks, *kernel.constants(copy.jobs, width))
        if copy.checksum:
            kernel.collect[(1,)](sums, total)
            copy.checksum.add(total[0])

    return run


@pytest.mark.parametrize("seed", range(12))
def test_the_interpreted_kernel_reshards_exactly(seed, run):
    reshard(seed, torch.device("cpu"), run, most=3)


@pytest.mark.parametrize("seed", range(6))
def test_the_interpreted_kernel_gives_the_same_checksum(seed, run):
    sum_shards(seed, torch.device("cpu"), run, most=2)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from transceiver.copy.gpu import kernel
names = kernel.move.arg_names
signature = dict(zip(names, ["*i64", "*i32", "*i64", "i32", *["constexpr"] * 8], strict=True))
for flags in ((0, 0, 0, 0, 0, 16), (1, 0, 1, 0, 1, 16), (0, 1, 1, 1, 1, 2), (0, 0, 0, 1, 0, 4), (0, 0, 0, 1, 0, 16)):
    source = triton.compiler.ASTSource(kernel.move, signature, dict(zip(names[4:], (*flags, 32, kernel.TILE))))
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernel.WARPS})
    assert built.asm["cubin"] and not built.metadata.global_scratch_size
    assert flags[-1] < 16 or "st.global.v4" in built.asm["ptx"]
source = triton.compiler.ASTSource(kernel.collect, {"sums": "*i64", "total": "*i64"})
assert not triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1}).metadata.shared
"""


def test_the_kernel_compiles_for_an_h100_with_its_widest_accesses():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
