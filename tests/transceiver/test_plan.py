import random
from collections import Counter

import pytest

from tests.caches import dealt, hybrid, random_layout, random_spec
from transceiver.errors import SetupError
from transceiver.layouts.layout import Layout
from transceiver.layouts.plan import Volume, plan


@pytest.mark.parametrize("seed", range(60))
def test_every_destination_unit_has_exactly_one_source_that_holds_it(seed):
    rng = random.Random(seed)
    spec = random_spec(rng)
    source, destination = random_layout(rng, spec), random_layout(rng, spec)

    def held(layout):
        return {
            (shard.rank, layer, g, c, unit, token)
            for shard in layout.shards(spec)
            for g, group in enumerate(spec.groups)
            for layer in shard.layers_of(group)
            for c, component in enumerate(group.components)
            for unit in shard.units(group, component)
            for token in (dealt(layout, shard.rank, 50) if group.per_token else [0])
            if not shard.replica
        }

    moves = [
        (pair, (piece.layer, piece.group, piece.component, unit, token))
        for pair, pieces in plan(spec, source, destination).items()
        for piece in pieces
        for unit in range(piece.first, piece.first + piece.units)
        for token in filter(piece.deal.has, range(50 if spec.groups[piece.group].per_token else 1))
    ]
    assert Counter((d, *what) for (_, d), what in moves) == Counter(held(destination))
    assert {(s, *what) for (s, _), what in moves} <= held(source)


@pytest.mark.parametrize("seed", range(20))
def test_the_volumes_that_reach_a_rank_add_up_to_what_it_lacks(seed):
    rng = random.Random(seed)
    spec = random_spec(rng)
    source, destination = random_layout(rng, spec), random_layout(rng, spec)
    have = rng.randint(0, 50)
    for pieces in plan(spec, source, destination).values():
        wanted = Counter()
        for piece in pieces:
            group = spec.groups[piece.group]
            tokens = sum(map(piece.deal.has, range(max(have, group.first_token(50)), 50))) if group.per_token else 1
            wanted[group.per_token] += tokens * piece.units * group.components[piece.component].unit_bytes
        assert Volume(spec, pieces)(50, have) == (wanted[True], wanted[False])
    for shard in destination.shards(spec):
        arriving = [pieces for (_, rank), pieces in plan(spec, source, destination).items() if rank == shard.twin]
        assert sum(sum(Volume(spec, pieces)(50)) for pieces in arriving) == shard.request_bytes(50)


def test_two_kv_heads_at_tp_4_are_held_as_0_0_1_1():
    spec = hybrid("A", heads=8, kv_heads=2)
    group = spec.groups[0]
    assert [list(shard.units(group, group.components[0])) for shard in Layout(4).shards(spec)] == [[0], [0], [1], [1]]


@pytest.mark.parametrize("destination", [1, 2, 4, 8])
def test_replicas_share_the_sending_evenly(destination):
    spec, sent = hybrid("AMAMAMAM", heads=8, kv_heads=2, groups=2), Counter()
    for (source, _), pieces in plan(spec, Layout(8), Layout(destination)).items():
        sent[source] += sum(Volume(spec, pieces)(100))
    assert len(sent) == 8 and len(set(sent.values())) == 1


def test_equal_layouts_pair_rank_with_rank():
    layout = Layout(4, 2)
    assert list(plan(hybrid(groups=1), layout, layout)) == [(rank, rank) for rank in range(8)]


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("tp=2,pp=3", Layout(2, 3)),
        (" PP = 2 ", Layout(1, 2)),
        ("layers=20+32,tp=4", Layout(4, 2, (20, 32))),
        ("tp=4,attention_dp=2,cp=3,cp_block=8", Layout(4, attention_dp=2, cp=3, cp_block=8)),
    ],
)
def test_layouts_parse(text, layout):
    assert Layout.parse(text) == layout == Layout.parse(str(layout))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("tp=two", "cannot read 'tp=two'"),
        ("dp=2", "cannot read 'dp=2'"),
        ("tp=1+1", "cannot read"),
        ("tp=2,tp=4", "tp twice"),
        ("tp=0", "at least 1"),
        ("pp=3,layers=3+4", "disagrees"),
        ("tp=999999", "at most 1024"),
        ("tp=3", "does not divide this model's 4 attention heads; use 1, 2 or 4"),
        ("tp=4,attention_dp=3", "does not divide tp=4"),
        ("tp=6,attention_dp=2", "tp/attention_dp=3 does not divide"),
        ("pp=8", "more than this model's 7 layers"),
        ("layers=3+3", "add up to 7"),
    ],
)
def test_impossible_layouts_name_their_cause(text, cause):
    with pytest.raises(SetupError, match=cause):
        Layout.parse(text).check(hybrid())


def test_the_first_stages_take_the_remainder():
    assert [len(Layout(pp=3).stage_layers(stage, 7)) for stage in range(3)] == [3, 2, 2]
