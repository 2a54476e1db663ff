"""Answers a `decide` from the scores of its rows. The same scores always give the same answer."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from evalshard.decide import betting
from evalshard.decide.contest import Contest, Standing
from evalshard.decide.trial import Trial
from evalshard.model.decisions import Answer, Finding
from evalshard.scores import metrics
from evalshard.scores.model import Score
from evalshard.state.run import Run


class Assessment:
    def __init__(
        self, run: Run, trial: Trial, scores: Mapping[str, list[Score]], unverified: Container[str] = ()
    ) -> None:
        """`scores` are those of the rows that are not out of date.

        `unverified` rows have ended in jobs that have not. An assessment that counts them must not be recorded.
        """
        self.trial, rule = trial, trial.rule
        baseline = None if rule.baseline is None else trial.candidates.index(str(rule.baseline))
        self.contest = Contest(len(trial.candidates), rule.alpha, rule.margin / rule.width, baseline)
        self._unmeasured: list[str] = []
        self._out_of_range: list[str] = []
        self.low, self.high = self._observations(run, scores, unverified)
        self.standing: Standing = self.contest.standing(self.low, self.high)

    def was_read(self, row_id: str) -> bool:
        at, column = self.trial.places[row_id]
        return at < self.standing.read[column]

    def is_needless(self, row_id: str) -> bool:
        """Whether the row can no longer change the answer."""
        return self.standing.states[self.trial.places[row_id][1]] != "open" and not self.was_read(row_id)

    def answer(self) -> Answer:
        names, standing = self.trial.candidates, self.standing
        winners = {loser: names[winner] for loser, winner in standing.beaten_by.items()}
        findings = {
            name: Finding(state=standing.states[each], read=standing.read[each], beaten_by=winners.get(each, ""))
            for each, name in enumerate(names)
        }
        next_rows = (each for each in self._out_of_range if self.trial.places[each][0] == max(standing.read))
        return Answer(
            findings=findings,
            unmeasured=sum(map(self.was_read, self._unmeasured)),
            more_rows=self._more_rows(),
            out_of_range=next((each for each in next_rows if not self.is_needless(each)), ""),
        )

    def reference(self) -> int:
        """The candidate to hold the others against: the baseline, or else the leader."""
        if self.contest.baseline is not None:
            return self.contest.baseline
        left = [each for each, state in enumerate(self.standing.states) if state != "beaten"]
        return max(left, key=lambda each: self.low[: self.standing.read[each], each].sum())

    def difference(self, first: int, second: int, read: int) -> tuple[float, float]:
        """Bounds on the first's score less the second's after `read` observations, as the decision had them."""
        sides = [(self.low[:read, each], self.high[:read, each]) for each in (first, second)]
        low, high = betting.difference(sides[0], sides[1], 2 * self.contest.alpha_per_claim)
        width = self.trial.rule.width
        return (-high * width, -low * width) if self.trial.rule.better == "lower" else (low * width, high * width)

    def _more_rows(self) -> int | None:
        standing, reference, read = self.standing, self.reference(), max(self.standing.read)
        rivals = [each for each, state in enumerate(standing.states) if state == "open" and each != reference]
        needs = [
            self.contest.observations_needed(self.low[:read], self.high[:read], reference, each) for each in rivals
        ]
        if not needs or None in needs:
            return None
        known = list(filter(None, needs))
        rows = (sum(known) + max(known)) * len(self.trial.places) / self.low.size
        return int(float(f"{math.ceil(rows):.2g}"))

    def _observations(
        self, run: Run, scores: Mapping[str, list[Score]], unverified: Container[str]
    ) -> tuple[betting.Array, betting.Array]:
        """For each value and candidate, the least and the most that the mean of its rows can be."""
        trial, rule = self.trial, self.trial.rule
        shares: dict[tuple[int, int], list[tuple[float, float]]] = defaultdict(list)
        for row_id, place in trial.places.items():
            if row_id not in trial.producers:
                has_ended = row_id in unverified or run.history.outcome(row_id) not in (None, "skipped")
                shares[place].append(self._share(row_id, scores.get(row_id, ())) if has_ended else (math.nan,) * 2)
        low, high = np.full((2, len(trial.order), len(trial.candidates)), math.nan)
        for place, own in shares.items():
            low[place], high[place] = (sum(side) / len(own) for side in zip(*own, strict=True))
        return (1 - high, 1 - low) if rule.better == "lower" else (low, high)

    def _share(self, row_id: str, scores: Sequence[Score]) -> tuple[float, float]:
        rule = self.trial.rule
        values = [(each - rule.range[0]) / rule.width for each in _values(rule.metric, scores)] or [math.nan]
        known = [each for each in values if not math.isnan(each)]
        if not all(0 <= each <= 1 for each in known):
            # The test rests on the range, so it cannot go on.
            self._out_of_range.append(row_id)
            return math.nan, math.nan
        if len(known) < len(values):
            self._unmeasured.append(row_id)
        return sum(known) / len(values), (sum(known) + len(values) - len(known)) / len(values)


def is_metric(wanted: str, task: str, metric: str) -> bool:
    return metrics.matches(metric, [wanted]) or metrics.matches(f"{task}/{metric}", [wanted])


def _values(wanted: str, scores: Sequence[Score]) -> Iterator[float]:
    """A row's score on each of its tasks. A summary of tasks counts only if the tasks themselves are not there."""
    found = [each for each in scores if is_metric(wanted, each.task, each.metric)]
    return (each.value for each in [each for each in found if not each.group] or found)
