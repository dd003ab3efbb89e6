import pytest

from disagg.engine.drafts import Text


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 8, 9, 5, 2, 3, 4, 4, 4, 1, 2, 3], [7, 8, 9]),
        ([7, 8, 7, 8], [7, 8, 7]),
        ([1, 2, 3, 2], []),
        ([5], []),
        # The ending's bytes occur earlier, but not at a token's start.
        ([1 << 8, 2 << 8, 0, 1, 2], []),
    ],
)
def test_a_draft_continues_the_longest_earlier_match(tokens, draft):
    assert Text(tokens).draft(3) == draft
