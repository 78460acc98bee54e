"""The intervals against simulation, in which the true figure is known."""

import numpy as np
import pytest

from draftsmith.engine.counters import Counters
from draftsmith.scoring.intervals import Tally, paired_difference, t_quantile, total


def simulated(random, prompts):
    """Two heads' tallies. Prompts differ in length and difficulty, and the second head accepts 0.05 more."""
    rounds, chances = random.integers(10, 100, prompts), random.uniform(0.2, 0.8, prompts)
    return [[*map(Tally, rounds.tolist(), random.binomial(rounds, chances + gain).tolist())] for gain in (0, 0.05)]


@pytest.mark.parametrize("prompts", [8, 60])
def test_an_interval_holds_the_true_figure_19_times_in_20(prompts):
    random, holds = np.random.default_rng(0), []
    for _ in range(1000):
        first, second = simulated(random, prompts)
        length = total([Counters(rounds, (accepted,)) for rounds, accepted in first], 1).interval
        gain = paired_difference(second, first)
        holds.append((length[0] <= 1.5 <= length[1], gain[0] <= 0.05 <= gain[1]))
    assert np.mean(holds, axis=0) == pytest.approx([0.95, 0.95], abs=0.025)


@pytest.mark.parametrize(("degrees", "tabled"), [(2, 4.303), (4, 2.776), (15, 2.131), (120, 1.980)])
def test_students_t_is_that_of_the_tables(degrees, tabled):
    assert t_quantile(degrees) == pytest.approx(tabled, rel=0.01)


def test_two_prompts_give_no_interval_and_three_stay_within_what_is_possible():
    extremes = [Counters(5, (0, 0)), Counters(5, (5, 5))]
    assert total(extremes, 2).interval is None
    assert total([*extremes, Counters(5, (5, 0))], 2).interval == (1, 3)
