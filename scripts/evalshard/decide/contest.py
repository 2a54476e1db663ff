"""Decides between candidates from their scores, which are from 0 to 1 with higher better.

`low` and `high` have a line for each observation and a column for each candidate. They are equal where a score was
measured, and NaN where it is still to come. Lines are read strictly in order, and reading stops at the first that lacks
a candidate who is still in. So the order in which scores arrive changes nothing.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from evalshard.decide import betting
from evalshard.decide.betting import Array
from evalshard.model.decisions import State

# Lines are multiplied up this many at a time, and wealth is capped in between, so that it cannot overflow.
_BLOCK, _RICHEST = 64, 1e100
# No estimate of the observations that are still needed goes beyond this.
MOST_FORESEEN = 1_000_000


@dataclass(frozen=True)
class Standing:
    states: list[State]
    # How many observations of each candidate were read.
    read: list[int]
    # For each candidate that was beaten, the one that beat it.
    beaten_by: dict[int, int]

    @property
    def is_decided(self) -> bool:
        return "open" not in self.states


@dataclass(frozen=True)
class Contest:
    candidates: int
    alpha: float
    margin: float = 0
    baseline: int | None = None

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Each claim that one candidate is ahead of another."""
        pairs = itertools.permutations(range(self.candidates), 2)
        return [pair for pair in pairs if self.baseline is None or self.baseline in pair]

    @property
    def alpha_per_claim(self) -> float:
        return self.alpha / ((self.candidates if self.baseline is None else 2) * (self.candidates - 1))

    def standing(self, low: Array, high: Array) -> Standing:
        states: list[State] = ["open"] * self.candidates
        read, beaten_by = np.zeros(self.candidates, int), dict[int, int]()
        ahead, behind = np.array(self.pairs).T
        # Each claim is tested against a tie, and against being behind by the margin.
        means = [0.5, (1 - self.margin) / 2] if self.margin else [0.5]
        wealth, at = np.tile(betting.WEIGHTS, (len(means), len(ahead), 1)), 0
        while "open" in states:
            leads = betting.lead(low[at : at + _BLOCK, ahead], high[at : at + _BLOCK, behind])
            leads = leads[: _first(np.isnan(leads).any(axis=1))]
            if not len(leads):
                break
            paths = np.stack([betting.factors(leads, mean) for mean in means], axis=1).cumprod(axis=0) * wealth
            shown = paths.sum(axis=-1) >= 1 / self.alpha_per_claim
            wins, close = shown[:, 0], self._within_margin(shown[:, -1], ahead, behind)
            step = min(_first((wins | close).any(axis=1)), len(leads) - 1)
            at += step + 1
            read[ahead] = at
            self._conclude(states, beaten_by, np.c_[ahead, behind][wins[step]], ahead[close[step]])
            is_in = np.array([state == "open" for state in states])
            stays = is_in[ahead] & is_in[behind]
            ahead, behind, wealth = ahead[stays], behind[stays], np.minimum(paths[step][:, stays], _RICHEST)
        return Standing(states, read.tolist(), beaten_by)

    def _within_margin(self, shown: np.ndarray, ahead: np.ndarray, behind: np.ndarray) -> np.ndarray:
        """For each line and pair, whether the pair ends as a tie. Without a baseline, all pairs do so together."""
        if not self.margin:
            return np.zeros_like(shown)
        if self.baseline is None:
            return np.broadcast_to(shown.all(axis=1, keepdims=True), shown.shape)
        # The pairs are sorted, so sorting them by their second candidate puts each in the place of its reverse.
        both: np.ndarray = shown & shown[:, np.lexsort((ahead, behind))]
        return both

    def _conclude(self, states: list[State], beaten_by: dict[int, int], wins: np.ndarray, close: np.ndarray) -> None:
        for each in close.tolist():
            if each != self.baseline:
                states[each] = "tied" if self.baseline is None else "same"
        for winner, loser in wins.tolist():
            if self.baseline is None:
                states[loser] = "beaten"
                beaten_by.setdefault(loser, winner)
            elif loser == self.baseline:
                states[winner] = "better"
            else:
                states[loser] = "worse"
        left = [each for each, state in enumerate(states) if state in ("open", "tied")]
        if len(left) == 1:
            states[left[0]] = "best" if self.baseline is None else "baseline"

    def observations_needed(self, low: Array, high: Array, first: int, second: int) -> int | None:
        """Roughly how many more would settle a pair, if they were like these. None if that is out of reach."""
        leads = [betting.lead(low[:, one], high[:, other]) for one, other in ((first, second), (second, first))]
        needed = min(self._to_show(each, 0.5) for each in leads)
        if self.margin:
            needed = min(needed, max(self._to_show(each, (1 - self.margin) / 2) for each in leads))
        return max(1, math.ceil(needed)) if needed <= MOST_FORESEEN else None

    def _to_show(self, leads: Array, mean: float) -> float:
        gained = np.log(betting.factors(leads, mean)).sum(axis=0)
        lacking = -np.log(self.alpha_per_claim * betting.WEIGHTS) - gained
        return float((lacking[gained > 0] / gained[gained > 0] * len(leads)).min(initial=math.inf))


def _first(flags: np.ndarray | np.bool_) -> int:
    """The index of the first that is set, or their number."""
    return int(flags.argmax()) if flags.any() else flags.size
