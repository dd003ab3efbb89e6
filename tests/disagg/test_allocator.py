"""The allocator and real stores, against a simple model: every page is stamped with the prefix that it stands for."""

import random
from itertools import product

import numpy as np
import pytest
import torch

from disagg.engine.options import Options
from disagg.engine.sizing import Sizing
from disagg.pool import orders
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from disagg.pool.store import Store
from tests.caches import hybrid
from transceiver import Layout

B = 4


class Worker:
    """Rank 0's allocator, each rank's store, and a model that only checks and writes stamps."""

    def __init__(self, pattern="MAMA", layout="tp=1", role="context", pages=400, host_pages=0, **options):
        self.spec, layout, self.role = hybrid(pattern), Layout.parse(layout), role
        pagings = [Paging(shard, B) for shard in layout.shards(self.spec)]
        page = min(paging.page_bytes for paging in pagings)
        options = {"block_size": B, "chunk_tokens": 10, "snapshot_interval": 1000, "max_batch_size": 1} | options
        options = Options(host_pool_bytes=host_pages * page, **options)
        self.sizing = Sizing(self.spec, layout, role, options, pages * page)
        self.allocator, self.cache = self.sizing.allocators[0], self.sizing.allocators[0].cache
        pools = [Pool(paging, pages * page, torch.device("cpu")) for paging in pagings]
        self.stores = [Store(pool, options.host_pool_bytes) for pool in pools]
        self.words = [pool.data.view(torch.int64).view(pool.capacity, -1).numpy() for pool in pools]
        self.running, self.keys, self.actions = {}, map(str, range(10**9)), []

    def admit(self, prompt, salt="", more=0, commit=True, computes=False):
        holding = self.allocator.admit(next(self.keys), tuple(prompt), len(prompt) + more, salt, computes)
        if holding:
            holding.salt, holding.text, holding.limit = salt, list(prompt), len(prompt) + more
            holding.stamps = []
            self.running[holding] = holding.hit
            self.sync()
            holding.arriving = not holding.computes
            if holding.arriving and commit:
                self.commit(holding)
        return holding

    def commit(self, holding):
        self.sync()
        self.write(holding, holding.hit, len(holding.prompt), [len(holding.prompt)], {})
        self.settle(holding, len(holding.prompt))
        holding.arriving = False

    def step(self, holding, count=10, keep=None, settle=True):
        """Compute up to `count` tokens. A generation worker then keeps only `keep` of them."""
        start = self.running[holding]
        stop = min(start + count, holding.limit)
        holding.text += [9] * (stop - len(holding.text))
        self.allocator.grow(holding, start, stop)
        snapshots = self.allocator.snapshot(holding, start, stop)
        self.sync()
        self.verify(holding, start)
        kept = min(stop, start + (keep or count))
        self.write(holding, start, stop, [kept], snapshots)
        if settle:
            self.allocator.shrink(holding, kept, stop)
            self.settle(holding, kept)

    def settle(self, holding, tokens):
        self.allocator.settle(holding, tokens)
        self.running[holding] = tokens

    def release(self, holding):
        self.allocator.release(holding)
        del self.running[holding]

    def run(self, prompt, salt=""):
        holding = self.admit(prompt, salt)
        while self.running[holding] < len(prompt):
            self.step(holding)
        self.release(holding)
        return holding.hit

    def sync(self):
        for order in self.cache.orders.drain():
            self.actions.append(order.action)
            for store in self.stores:
                store.apply(order)
        for store in self.stores:
            store.mover.wait()
            used = np.dot(self.cache.device.used, store.pool.paging.pages_per_block)
            fixed = np.dot(self.sizing._fixed, store.pool.paging.pages_per_block)
            assert used - fixed == store.pool.capacity - store.pool.free

    def places(self, holding, start, stop, state_at, whole):
        """(memory, index, stamps), for those tokens' KV and for the state. A stamp goes on each page of its block."""
        holding.stamps += [self.stamp(holding, token + 1) for token in range(len(holding.stamps), stop)]
        stamps = np.array(holding.stamps[start:stop], np.int64)
        for store, data in zip(self.stores, self.words, strict=True):
            tables = zip(store.tables(holding.key), store.pool.paging.pages_per_block, strict=True)
            for group, (table, width) in zip(self.spec.groups, tables, strict=True):
                if not group.per_token:
                    yield from ((data, (table[:width], 0), self.stamp(holding, at)) for at in state_at)
                elif width:
                    tokens = np.arange(max(start, group.first_token(stop if whole else start)), stop)[:, None]
                    yield data, (table[tokens // B * width + np.arange(width)], tokens % B), stamps[tokens - start]

    def stamp(self, holding, tokens):
        return hash((holding.salt, *holding.text[:tokens]))

    def verify(self, holding, tokens):
        for data, index, stamps in self.places(holding, 0, tokens, [tokens] * (tokens > 0), True):
            assert (data[index] == stamps).all()

    def write(self, holding, start, stop, state_at, snapshots):
        for data, index, stamps in self.places(holding, start, stop, state_at, holding.arriving):
            data[index] = stamps
        for at, items in snapshots.items():
            for (store, data), item in product(zip(self.stores, self.words, strict=True), items):
                data[store.pages(item.group, item.number), 0] = self.stamp(holding, at)

    def cached(self):
        pending, items = [self.cache.root], []
        while pending:
            pending += (node := pending.pop()).children.values()
            items += node.items.values()
        return items


@pytest.mark.parametrize("seed", range(120))
def test_any_sequence_of_operations_keeps_every_request_right(seed):
    rng, role = random.Random(seed), ("context", "generation")[seed % 3 == 0]
    pattern, layout = rng.choice([("MAMA", "pp=2"), ("AA", "tp=2"), ("WW", "tp=1"), ("WAW", "tp=1"), ("MWAW", "tp=1")])
    sizes = {"pages": rng.choice([70, 120, 300]), "host_pages": rng.choice([0, 20, 200])}
    worker = Worker(pattern, layout, role, **sizes, snapshot_interval=rng.choice([8, 24]), draft_tokens=3)
    worker.sizing._fixed[:] = worker.cache.device.used[:] = worker.allocator._promised[:] = [0] * len(
        worker.spec.groups
    )
    prompts, hits = [[]], 0
    for _ in range(300):
        holding, action = rng.choice([*worker.running, None]), rng.random()
        if not holding:
            stem = rng.choice(prompts)
            prompt = [*stem[: rng.choice([999, rng.randint(0, 40)])], *rng.choices(range(3), k=rng.randint(1, 25))][:70]
            prompts = [*prompts[-7:], prompt]
            more, computes = 20 * (role == "generation"), seed % 2 and rng.random() < 0.5
            admitted = worker.admit(prompt, rng.choice("aaab"), more, commit=False, computes=bool(computes))
            hits += bool(admitted and admitted.hit)
        elif holding.arriving:
            (worker.commit if action > 0.1 else worker.release)(holding)
        elif worker.running[holding] == holding.limit or action < 0.05:
            worker.sync()
            worker.verify(holding, worker.running[holding])
            worker.release(holding)
        elif worker.running[holding] >= len(holding.prompt):
            worker.step(holding, 4, keep=rng.randint(1, 4))
        else:
            worker.step(
                holding, min(rng.randint(1, 10), len(holding.prompt) - worker.running[holding]), settle=action > 0.1
            )
            if action <= 0.1:
                worker.release(holding)
    for holding in list(worker.running):
        worker.release(holding)
    worker.sync()
    assert not any([*worker.cache.live, *worker.cache.shared, *worker.allocator._promised])
    assert len(worker.cached()) == sum(worker.cache.device.used) + sum(worker.cache.host.used)
    assert hits or sizes["pages"] < 300


def test_a_hit_needs_a_snapshot_and_a_branch_gets_one():
    worker, stem = Worker(), list(range(17))
    assert [worker.run([*stem, *[tail] * 10]) for tail in (1, 2, 3)] == [0, 0, 16]
    assert worker.run([*stem, *[1] * 20]) == 24
    assert worker.run([*stem, *[1] * 20], salt="another tenant") == 0


def test_the_default_interval_weighs_one_state_and_is_bounded():
    spec = hybrid("MAMA")
    interval = Worker(snapshot_interval=None).allocator.snapshot_interval
    assert interval == spec.state_bytes // spec.kv_bytes_per_token // B * B
    worker = Worker(snapshot_interval=8)
    worker.run(range(30))
    assert worker.run([*range(21), 99]) == 16


def test_a_snapshot_that_was_never_written_is_never_hit():
    worker = Worker()
    holding = worker.admit(range(9))
    assert worker.allocator.snapshot(holding, 0, 9)
    worker.release(holding)
    assert [worker.run(range(9)) for _ in range(2)] == [0, 8]


def test_a_snapshot_is_skipped_when_memory_is_short_and_a_hit_needs_no_room_for_two():
    state = Worker().stores[0].pool.paging.pages_per_block[1]
    tight = Worker(pages=state + 3)
    assert [tight.run(range(9)) for _ in range(2)] == [0, 0]
    roomier = Worker(pages=2 * state + 3)
    assert [roomier.run(range(9)), roomier.run(range(40))] == [0, 8]


def test_kv_makes_room_for_states_and_states_for_kv():
    worker = Worker(role="generation", pages=100)
    for seed in range(20):
        worker.release(worker.admit([seed] * 40))
    assert worker.cache.device.used[0] > 70
    while worker.admit([99]):
        pass
    assert worker.cache.live[1] * worker.stores[0].pool.paging.pages_per_block[1] > 70

    worker = Worker(pages=100)
    for seed in range(20):
        worker.run([seed] * 5)
    assert worker.cache.device.used[1] > 4
    worker.run(range(4 * 80))


def test_a_dear_snapshot_outlasts_newer_cheap_ones_but_not_for_ever():
    def hit_after(cheap):
        worker = Worker(pages=150)
        worker.run(range(201))
        for seed in range(cheap):
            worker.run([1000 + seed] * 5)
        return worker.run(range(201))

    assert (hit_after(20), hit_after(500)) == (200, 0)


def test_a_window_holds_few_blocks_however_long_the_prompt():
    worker = Worker("WW", pages=20)
    assert [worker.run(range(1000)) for _ in range(2)] == [0, 996]


def test_what_is_evicted_comes_back_from_the_host():
    worker = Worker(pages=40, host_pages=400)
    assert [worker.run([seed] * 30) for seed in (1, 2, 3, 4, 1, 2, 3, 4)] == [0] * 4 + [28] * 4
    assert any(item.on_host for item in worker.cached())


def test_a_rank_with_no_recurrent_layer_spends_nothing_on_state():
    spec, options = hybrid("MMAA"), Options(max_batch_size=50, draft_tokens=3)
    second = Paging(Layout(pp=2).shards(spec)[1])
    assert second.pages(0) == (0, 0)
    first = Paging(Layout(pp=2).shards(spec)[0])
    least = Sizing(spec, Layout(pp=2), "generation", options, 0).least_bytes()
    assert least == (50 * 2 + 50 * 4) * first.request_bytes(0)


def test_the_window_before_a_shared_branch_outlasts_those_that_only_slid_by():
    worker = Worker("WAW", pages=700)
    hits = [worker.run([*range(400), *[tail] * 1000]) for tail in range(6)]
    assert hits[2:] == [400] * 4


def test_a_snapshot_goes_with_the_window_before_it():
    worker = Worker("MW", pages=200)
    worker.run(range(41))
    worker.cache._drop(next(item for item in worker.cached() if item.group == 0 and item.node.label[0] == 20))
    assert not [item for item in worker.cached() if item.group == 1]


def test_requests_that_arrive_together_keep_one_copy_of_their_prefix():
    worker = Worker("AA", role="generation")
    holdings = [worker.admit(range(40), more=8, commit=False) for _ in range(4)]
    for holding in holdings:
        worker.commit(holding)
    assert worker.cache.live == [10]
    for holding in holdings:
        worker.step(holding, 4)


def test_offloads_stay_one_launch_when_the_host_is_full():
    worker = Worker("AA", role="generation", pages=60, host_pages=100)
    for seed in range(6):
        worker.actions.clear()
        worker.release(worker.admit([seed] * 200))
    assert worker.actions.count(orders.OFFLOAD) == worker.actions.count(orders.FORGET) == 1
