"""The Triton kernel under Triton's interpreter, so that a host with no GPU checks its arithmetic too."""

import importlib

import pytest
import torch

from tests.transceiver.test_copy import reshard
from transceiver.copy.launch import lay_out


@pytest.fixture(scope="module")
def run(device):
    if device.type == "cuda":
        pytest.skip("test_copy runs the real kernel here")
    kernel = importlib.import_module("transceiver.copy.kernel")

    def run(copy):
        launch, tasks, tiles = lay_out(copy.cut(), copy.jobs.width, kernel.TILE)
        arrays = torch.from_numpy(copy.jobs.array), torch.from_numpy(launch)
        kernel.move[(tiles,)](*arrays, tasks, *kernel.constants(copy.jobs))

    return run


@pytest.mark.parametrize("seed", range(12))
def test_the_interpreted_kernel_reshards_exactly(seed, run):
    reshard(seed, torch.device("cpu"), run, most=3)
