from disagg.service.router.prefixes import Prefixes, prefix_hashes


def test_the_share_is_that_of_the_blocks_before_the_first_difference():
    prefixes = Prefixes()
    prefixes.add(prefix_hashes((1,) * 64))
    shares = [prefixes.share(prefix_hashes((1,) * same + (2,) * (64 - same))) for same in (0, 15, 16, 50, 64)]
    assert shares == [0, 0, 0.25, 0.75, 1]
    assert prefixes.share(prefix_hashes((1,) * 64, "salt")) == prefixes.share([]) == 0


def test_old_prompts_are_forgotten_unless_they_come_again():
    prefixes, (again, once, *others) = Prefixes(8), [prefix_hashes((id,) * 64) for id in range(8)]
    prefixes.add(once)
    for other in others:
        prefixes.add(again)
        prefixes.add(other)
    assert [prefixes.share(each) for each in (once, again, others[-1])] == [0, 1, 1]
