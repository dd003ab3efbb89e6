import pytest
import torch

from disagg.engine.sampling import Sampling, choose

CHANCES = torch.tensor([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1.0), CHANCES),
        (Sampling(0.5), CHANCES**2),
        (Sampling(1.0, top_k=3), [0, 0.5, 0.15, 0.25]),
        (Sampling(1.0, top_p=0.7), [0, 0.5, 0, 0.25]),
        (Sampling(1.0, top_p=0.6, top_k=2), [0, 1, 0, 0]),
        (Sampling(1.0, top_p=0.0), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    ids = choose(CHANCES.log().expand(4000, 4), [sampling] * 4000, range(4000), 0)[0].long().flatten()
    shares, expected = ids.bincount(minlength=4) / len(ids), torch.as_tensor(weights) / sum(weights)
    assert shares.tolist() == pytest.approx(expected.tolist(), abs=0.03) and not shares[expected == 0].any()


def test_a_draw_depends_only_on_the_seed_and_the_position():
    logprobs, mine = torch.randn(60, 50).log_softmax(-1), Sampling(1.0, seed=7)
    others = [Sampling(), Sampling(0.3, top_k=2), Sampling(2.0, top_p=0.5)] * 10
    together = choose(logprobs, [*others, *[mine] * 30], range(-20, 40), 2)[:, 30:]
    alone = [choose(logprobs[30 + at, None], [mine], [10 + at], 2)[:, 0] for at in range(30)]
    assert torch.equal(together, torch.stack(alone, 1))
    assert not torch.equal(together, choose(logprobs[30:], [Sampling(1.0, seed=8)] * 30, range(10, 40), 2))
