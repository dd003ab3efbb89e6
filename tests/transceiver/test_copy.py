"""The plan and the kernels, with no sockets. With `--device cuda` these run the Triton kernel."""

import queue
import random

import pytest
import torch

from tests.caches import Holder, paged_memory, random_layout, random_spec, strided_memory, unsharded
from transceiver import cuda
from transceiver.copy.jobs import Copy, Jobs, Mark
from transceiver.copy.lane import open_lane
from transceiver.loop import Loop
from transceiver.plan import plan

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def run(device):
    loop, finished = Loop(lambda: None, 0.001, cuda.context(device)), queue.Queue()
    lane = open_lane(device, loop)
    loop.start()

    def run(copy):
        with loop.lock:
            lane.prepare(copy.jobs)
            lane.follow_caller()
            lane.copy(copy, finished.put)
        assert finished.get() is None

    yield run
    loop.close()
    lane.close()


def reshard(seed, device, run, most=12):
    rng = random.Random(seed)
    spec, tokens = random_spec(rng), rng.choice([1, 2, 15, 16, 17, 50])
    whole, have = unsharded(spec, tokens, seed), rng.choice([0, rng.randint(0, tokens)])
    source, destination = (random_layout(rng, spec, most) for _ in range(2))
    senders, receivers = (
        [
            Holder.make(spec, layout, rank, tokens, rng, device, rng.choice([paged_memory, strided_memory]))
            for rank in range(layout.ranks)
        ]
        for layout in (source, destination)
    )
    reads, writes = ([tuple(holder.reserve(tokens)) for holder in side] for side in (senders, receivers))
    for holder, tables in zip(senders, reads, strict=True):
        holder.write(whole, tables)

    middle = Mark(rng.randint(have, tokens), rng.randint(0, spec.layers))
    buffer = torch.empty(rng.choice([1008, 4096, 1 << 16]), dtype=torch.uint8, device=device)
    for (s, d), pieces in plan(spec, source, destination).items():
        ours, theirs = senders[s].memory.placement, receivers[d].memory.placement
        pack, unpack, direct = Jobs(pieces, ours, None), Jobs(pieces, None, theirs), Jobs(pieces, ours, theirs)
        for since, until in ((Mark(have), middle), (middle, Mark(tokens, spec.layers))):
            step = direct.span(tokens, since, until)
            if step.stop and rng.random() < 0.5:
                run(Copy(direct, step, reads[s], writes[d]))
                continue
            for start in range(0, step.stop, len(buffer)):
                chunk = step._replace(start=start, stop=min(start + len(buffer), step.stop))
                run(Copy(pack, chunk, source=reads[s], buffer=buffer.data_ptr()))
                run(Copy(unpack, chunk, destination=writes[d], buffer=buffer.data_ptr()))

    for holder, tables in zip(receivers, writes, strict=True):
        holder.check(whole, tables, have)
        assert holder.written_bytes() == holder.expected_bytes(whole, have)


@pytest.mark.parametrize("seed", range(150))
def test_every_rank_equals_its_slice_of_the_unsharded_cache(seed, device, run):
    reshard(seed, device, run)
