"""The CPU's loop copies a run's whole lines of 64 bytes apart from its ragged ends."""

import numpy as np
import pytest
import torch

from tests.caches import POISON
from transceiver import CacheSpec, Component, Group, Layout, register
from transceiver.copy.cpu import kernel
from transceiver.copy.jobs import Copy, Jobs
from transceiver.layouts.layout import Shard
from transceiver.layouts.mark import PAST_THE_END, Mark
from transceiver.layouts.plan import plan
from transceiver.memory.tables import NO_TABLES, FlatTables

LINE = 64
BLOCK = FlatTables.of([np.zeros(1, np.int32)])


@pytest.mark.parametrize("size", [255, 256, 257, 319, 320, 40_001])
@pytest.mark.parametrize("packs", [False, True])
def test_a_run_lands_whole_at_any_alignment_and_no_byte_beside_it_changes(size, packs):
    spec = CacheSpec(1, [Group("state", [0], 1, False, [Component("bytes", "uint8", 1, [size])])])
    shard, pieces = Shard(spec, Layout(), 0), plan(spec, Layout(), Layout())[0, 0]
    source = torch.from_numpy(np.random.default_rng(size).integers(0, POISON, size, np.uint8))

    def memory_of(run):
        return register(shard, {"state": {"bytes": [run.view(1, 1, size)]}})

    for offset in range(LINE, 2 * LINE):
        around = torch.full([size + 3 * LINE], POISON, dtype=torch.uint8)
        wanted, run = around.clone(), around[offset : offset + size]
        wanted[offset : offset + size] = source
        ends = memory_of(source).placement, None if packs else memory_of(run).placement
        jobs = Jobs(spec, pieces, *ends, source.device)
        span = jobs.span(1, Mark(), Mark(1, 1, PAST_THE_END))
        kernel.run(Copy(jobs, span, BLOCK, NO_TABLES if packs else BLOCK, run.data_ptr() if packs else 0))
        assert torch.equal(around, wanted), offset
