"""Marks, against the sets of (layer, token) that they stand for. Token `LENGTH` stands for a layer's state."""

from itertools import product

from transceiver.layouts.mark import PAST_THE_END, Mark

LENGTH, LAYERS = 3, 3
MARKS = [Mark(*each) for each in product(range(LENGTH + 1), range(LAYERS), [*range(LENGTH + 1), PAST_THE_END])]


def cells(mark):
    every = product(range(LAYERS), range(LENGTH + 1))
    return {(at, token) for at, token in every if token < mark.tokens or (at < mark.layers and token < mark.through)}


def test_a_mark_is_within_another_just_if_it_has_nothing_more():
    for one, other in product(MARKS, repeat=2):
        assert one.within(other) == (cells(one) <= cells(other))


def test_a_join_takes_nothing_back_and_invents_nothing():
    for one, other in product(MARKS, repeat=2):
        assert cells(one) <= cells(one.join(other)) <= cells(one) | cells(other)
        if one.through == other.through == PAST_THE_END:
            assert cells(one.join(other)) == cells(one) | cells(other)


def test_both_ends_reach_the_same_mark_whichever_of_the_senders_marks_they_have_seen():
    for earlier, later, have in product(MARKS, MARKS, range(LENGTH + 1)):
        if earlier.within(later):
            held = Mark(have)
            for mark in (held.join(earlier).join(later), earlier.join(held).join(later), later.join(held)):
                assert cells(mark) == cells(held) | cells(later)


def test_a_mark_beyond_its_request_does_not_fit():
    assert all(mark.fits(LENGTH) for mark in MARKS)
    wrong = Mark(-1), Mark(LENGTH + 1), Mark(0, -1), Mark(0, 1 << 63), Mark(0, 1, -1), Mark(0, 1, 1 << 63)
    assert not any(mark.fits(LENGTH) for mark in wrong)
