"""The plan and the kernels, with no sockets. With `--device cuda` these run the Triton kernel."""

import queue
import random
import weakref
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from disagg.geometry.kinds import Dtypes
from tests.caches import (
    Holder,
    converted,
    hybrid,
    paged_memory,
    random_counterpart,
    random_layout,
    random_spec,
    strided_memory,
    unsharded,
)
from transceiver import Layout
from transceiver.copy import checksum, convert
from transceiver.copy.checksum import Checksum
from transceiver.copy.jobs import Copy, Jobs
from transceiver.layouts.compatibility import travelling
from transceiver.layouts.mark import PAST_THE_END, Mark
from transceiver.layouts.plan import Volume, plan
from transceiver.memory.tables import NO_TABLES, FlatTables
from transceiver.parts import Parts

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def run(device):
    finished = queue.Queue()
    loop = Parts().loop(device, lambda: None, finished.put)
    copier = Parts().copier(SimpleNamespace(device=device, check_in_place=lambda: None), loop)
    loop.start()

    def run(copy):
        copier.prepare(copy.jobs)
        with loop.lock:
            copier.follow_caller()
            copier.copy(copy, finished.put)
        assert finished.get() is None

    yield run
    loop.close()
    copier.close()


def holders(spec, layout, tokens, rng, device):
    """Those of the first replica, by rank."""
    ranks = [shard.rank for shard in layout.shards(spec) if not shard.replica]
    kinds = [paged_memory, strided_memory]
    return {rank: Holder.make(spec, layout, rank, tokens, rng, device, rng.choice(kinds)) for rank in ranks}


def reshard(seed, device, run, most=12):
    rng = random.Random(seed)
    spec, tokens = random_spec(rng), rng.choice([1, 2, 15, 16, 17, 50])
    other = rng.choice([spec, random_counterpart(rng, spec)])
    whole, have = unsharded(spec, tokens, seed), rng.choice([0, rng.randint(0, tokens)])
    source, destination = (random_layout(rng, spec, most) for _ in range(2))
    senders, receivers = holders(spec, source, tokens, rng, device), holders(other, destination, tokens, rng, device)
    reads, writes = ({r: tuple(each.reserve(tokens)) for r, each in side.items()} for side in (senders, receivers))
    for rank, holder in senders.items():
        holder.write(whole, reads[rank])

    marks, sent = [Mark(have)], travelling(spec, other)
    for through in (rng.randint(0, tokens), PAST_THE_END):
        marks.append(marks[-1].join(Mark(rng.randint(0, tokens), rng.randint(0, spec.layers), through)))
    buffer = torch.empty(rng.choice([1008, 4096, 1 << 16]), dtype=torch.uint8, device=device)
    for (s, d), pieces in plan(sent, source, destination).items():
        ours, theirs = senders[s].memory.placement, receivers[d].memory.placement
        checks, read, write = rng.random() < 0.5, FlatTables.of(reads[s]), FlatTables.of(writes[d])
        pack, unpack = (Jobs(sent, pieces, *ends, device, checks) for ends in ((ours, None), (None, theirs)))
        direct = Jobs(sent, pieces, ours, theirs, device)
        assert sum(Volume(sent, pieces)(tokens, have)) == direct.span(tokens, Mark(have), Mark(tokens, 99)).stop
        for since, until in pairwise([*marks, Mark(tokens, spec.layers + 1)]):
            step = direct.span(tokens, since, until)
            if step.stop and rng.random() < 0.5:
                run(Copy(direct, step, read, write))
                continue
            for start in range(0, step.stop, len(buffer)):
                chunk, sums = (
                    step._replace(start=start, stop=min(start + len(buffer), step.stop)),
                    (Checksum(), Checksum()),
                )
                run(Copy(pack, chunk, read, NO_TABLES, buffer.data_ptr(), sums[0]))
                run(Copy(unpack, chunk, NO_TABLES, write, buffer.data_ptr(), sums[1]))
                assert sums[0] == sums[1]

    for rank, holder in receivers.items():
        holder.converts, wanted = other != spec, converted(whole, spec, other)
        holder.check(wanted, writes[rank], have)
        holder.check_nothing_else(wanted, writes[rank])


def checksum_of(whole, spec):
    """From its definition, on the unsharded tensors."""
    total = 0
    for (g, layer, c), tensor in whole.items():
        rows = tensor.reshape(*tensor.shape[:2], -1)
        words = np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % 4))).view("<u4")
        unit, token, word = np.indices(words.shape, np.uint32)
        key = np.uint32(checksum.seed(layer, spec.groups[g].name, spec.groups[g].components[c].name, 0))
        key = key + unit * checksum.PER_UNIT + token * checksum.PER_TOKEN
        for shift, factor in zip((15, 12), checksum.MIX, strict=True):
            key = (key ^ key >> shift) * factor
        total += int((((key ^ key >> 15 | 1) + word * checksum.STEP).astype(np.uint64) * words).sum())
    return total % 2**64


def sum_shards(seed, device, run, most=12):
    """However a cache is sharded and laid out, its parts' checksums add up to that of the whole."""
    rng = random.Random(seed)
    spec, total = random_spec(rng), Checksum()
    whole, layout = unsharded(spec, 19, seed), random_layout(rng, spec, most)
    senders, buffer = holders(spec, layout, 19, rng, device), torch.empty(1 << 20, dtype=torch.uint8, device=device)
    for (rank, _), pieces in plan(spec, layout, Layout()).items():
        tables, jobs = (
            tuple(senders[rank].reserve(19)),
            Jobs(spec, pieces, senders[rank].memory.placement, None, device, checks=True),
        )
        senders[rank].write(whole, tables)
        run(Copy(jobs, jobs.span(19, Mark(), Mark(19, 99)), FlatTables.of(tables), NO_TABLES, buffer.data_ptr(), total))
    assert total.value == checksum_of(whole, spec)


@pytest.mark.parametrize("seed", range(30))
def test_the_checksum_survives_resharding(seed, device, run):
    sum_shards(seed, device, run)


def test_the_checksum_tells_bytes_in_the_wrong_place():
    spec = hybrid("AA", heads=4, kv_heads=4)
    whole = unsharded(spec, 8)
    swaps = [{key: np.roll(tensor, 2 if axis == 2 else 1, axis) for key, tensor in whole.items()} for axis in range(3)]
    swaps += [{(g, 1 - layer, c): t for (g, layer, c), t in whole.items()}]
    swaps += [{(g, layer, 1 - c): t for (g, layer, c), t in whole.items()}]
    assert len({checksum_of(each, spec) for each in (whole, *swaps)}) == 6


def test_jobs_keep_their_conversion_tables_alive(device):
    """Two threads that miss the shared cache together each make a table, and it keeps only one."""
    spec, wider = (hybrid("A", dtypes=Dtypes(*[dtype] * 3)) for dtype in ("bfloat16", "float32"))
    holder = Holder.make(wider, Layout(), 0, 1, random.Random(0), device)
    jobs = Jobs(spec, plan(spec, Layout(), Layout())[0, 0], None, holder.memory.placement, device)
    table = weakref.ref(convert.table("bfloat16", "float32", device=device))
    convert.table.cache_clear()
    assert table().data_ptr() in jobs.array


@pytest.mark.parametrize("seed", range(150))
def test_every_rank_equals_its_slice_of_the_unsharded_cache(seed, device, run):
    reshard(seed, device, run)
