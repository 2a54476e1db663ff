import itertools
import runpy

import numpy as np
import pytest

from evalshard.decide import betting
from evalshard.decide.contest import Contest
from project import REPOSITORY

SIMULATIONS = runpy.run_path(str(REPOSITORY / "benchmarks/decide_simulations.py"))


def simulate(name, runs):
    return SIMULATIONS["simulate"](SIMULATIONS["CASES"][name], runs)


def judge(contest, *scores):
    values = np.tile(np.array(scores, float), (3000, 1))
    return contest.standing(values, values)


def test_no_bettor_can_expect_to_gain_at_the_true_mean():
    assert betting.WEIGHTS.sum() == pytest.approx(1)
    sequences = np.array(list(itertools.product([0.0, 1.0], repeat=8)))
    chances = np.where(sequences, 0.3, 0.7).prod(axis=1)
    assert chances @ np.exp([betting.log_wealth(each, 0.3) for each in sequences]) == pytest.approx(1)


@pytest.mark.parametrize(
    "name", [name for name in SIMULATIONS["CASES"] if "equal" in name] + ["a margin from the baseline"]
)
def test_wrong_conclusions_are_rarer_than_alpha(name):
    assert simulate(name, 40 if "ten" in name else 150).wrong <= 0.05


def test_clear_differences_need_few_seeds():
    assert simulate("60% against 80%", 400).seeds <= 110
    assert simulate("70% against 80%", 200).seeds <= 400


def test_each_ending_with_and_without_a_baseline():
    assert judge(Contest(4, 0.05, 0.05, 1), 0.9, 0.5, 0.5, 0.1).states == ["better", "baseline", "same", "worse"]
    assert judge(Contest(3, 0.05, 0.05), 0.8, 0.2, 0.8).states == ["tied", "beaten", "tied"]
    assert judge(Contest(3, 0.05), 0.8, 0.2, 0.8).states == ["open", "beaten", "open"]
    assert judge(Contest(3, 0.05), 0.8, 0.2, 0.5).states == ["best", "beaten", "beaten"]


def test_reading_waits_for_a_slow_row_and_ignores_what_lies_beyond_a_stop():
    contest, values = Contest(3, 0.05), (np.random.default_rng(0).random((900, 3)) < [0.2, 0.6, 0.8]).astype(float)
    whole = contest.standing(values, values)
    for column, read in enumerate(whole.read):
        values[read:, column] = np.nan
    assert whole.is_decided
    assert contest.standing(values, values) == whole
    values[3, 1] = np.nan
    assert contest.standing(values, values).read == [3, 3, 3]


def test_rows_that_measured_nothing_support_no_claim():
    low, high = np.tile([0.0, 0.5], (500, 1)), np.tile([1.0, 0.5], (500, 1))
    assert Contest(2, 0.05, 0.2).standing(low, high).states == ["open", "open"]
