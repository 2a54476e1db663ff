"""Seeded simulations of the code that `decide` runs: python benchmarks/decide_simulations.py [RUNS [CASE...]]"""

import sys
from typing import NamedTuple

import numpy as np

from evalshard.decide.contest import Contest, Standing

ALPHA = 0.05


class Case(NamedTuple):
    # Each candidate's chance of success.
    rates: tuple[float, ...]
    planned: int
    margin: float = 0
    baseline: int | None = None
    # The first candidate's successes end ten times as soon as other rows, and the test looks while rows are going.
    successes_first: bool = False
    # The share of the first candidate's failures that measure nothing.
    lost: float = 0


class Result(NamedTuple):
    # Shares of the runs, and means over them.
    wrong: float
    decided: float
    seeds: float
    rows: float


CASES = {
    "two equal": Case((0.5,) * 2, 2000),
    "ten equal": Case((0.5,) * 10, 500),
    "two equal, successes first": Case((0.5,) * 2, 500, successes_first=True),
    "ten equal, successes first": Case((0.5,) * 10, 200, successes_first=True),
    "two equal, failures lost": Case((0.5,) * 2, 500, lost=0.5),
    "a margin from the baseline": Case((0.5, 0.4, 0.6), 1000, margin=0.1, baseline=0),
    "60% against 80%": Case((0.6, 0.8), 500),
    "70% against 80%": Case((0.7, 0.8), 2000),
    "ten from 35% to 80%": Case(tuple(np.linspace(0.35, 0.8, 10)), 2000, margin=0.02),
}


def is_wrong(case: Case, standing: Standing) -> bool:
    rates, states, margin = case.rates, standing.states, case.margin - 1e-9
    if case.baseline is None:
        tied = [rate for rate, state in zip(rates, states, strict=True) if state == "tied"]
        is_spread = bool(tied) and max(tied) - min(tied) >= margin
        return is_spread or any(rates[loser] >= rates[winner] for loser, winner in standing.beaten_by.items())
    leads = [rate - rates[case.baseline] for rate in rates]
    return any(
        {"better": lead <= 0, "worse": lead >= 0, "same": abs(lead) >= margin}.get(state, False)
        for lead, state in zip(leads, states, strict=True)
    )


def simulate(case: Case, runs: int) -> Result:
    rng, totals = np.random.default_rng(0), np.zeros(4)
    contest = Contest(len(case.rates), ALPHA, case.margin, case.baseline)
    for _ in range(runs):
        low = (rng.random((case.planned, len(case.rates))) < case.rates).astype(float)
        high = low.copy()
        if case.lost:
            high[rng.random(case.planned) < case.lost, 0] = 1
        looks = []
        if case.successes_first:
            ends = 10 * rng.random(low.shape)
            ends[low[:, 0] == 1, 0] /= 10
            looks = [contest.standing(*np.where(ends < now, [low, high], np.nan)) for now in (1, 5, 9, 9.9)]
        last = contest.standing(low, high)
        totals += any(is_wrong(case, each) for each in (*looks, last)), last.is_decided, max(last.read), sum(last.read)
    return Result(*(totals / runs).tolist())


def main(runs: int, names: list[str]) -> None:
    print("| Case | Seeds planned | Wrong | Decided | Seeds read | Fewer rows |\n|---|---|---|---|---|---|")
    for name in names or CASES:
        case = CASES[name]
        wrong, decided, seeds, rows = simulate(case, runs)
        saving = case.planned * len(case.rates) / rows
        print(f"| {name} | {case.planned:,} | {wrong:.2%} | {decided:.1%} | {seeds:,.0f} | {saving:.2f}x |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000, sys.argv[2:])
