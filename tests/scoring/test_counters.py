import pytest

from draftsmith.engine.counters import Counters
from draftsmith.scoring.replay import walk_rounds
from draftsmith.verifier.answers import Answer

TOKENS = list(range(10, 21))
PERFECT = [[token + 1, token + 2, token + 3] for token in TOKENS]


def test_only_the_chains_that_the_engine_reaches_are_counted():
    drafts = [[0, 0, 0] for _ in TOKENS]
    drafts[0] = [11, 12, 0]  # two accepted, and the verifier adds token 13
    drafts[1] = drafts[2] = [12, 13, 14]  # stepped over
    drafts[3] = [0, 15, 16]  # right guesses behind a wrong one are lost
    drafts[4] = [15, 16, 17]
    assert walk_rounds(drafts, Answer(TOKENS, length=8)) == Counters(3, (2, 2, 1))


@pytest.mark.parametrize(("length", "rounds"), [(1, 0), (2, 1), (5, 1), (6, 2)])
def test_the_last_round_counts_drafts_past_the_end(length, rounds):
    assert walk_rounds(PERFECT, Answer(TOKENS, length)) == Counters(rounds, (rounds,) * 3)


def test_acceptance_length():
    counters = Counters(4, (2, 1, 0)) + Counters(6, (4, 2, 1))
    assert counters.rates == [0.6, 0.3, 0.1]
    assert counters.acceptance_length == pytest.approx(2.0)
    assert Counters.zero(3).acceptance_length == 1
