"""The artifacts of a run that could be promoted, ranked by a score."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from evalshard.evidence.collect import Collected
from evalshard.scores import Score, cells, metrics
from evalshard.scores.rows import scores_by_row
from evalshard.support.errors import UserError, abbreviate, suggest
from evalshard.worker import evidence

MAX_SHOWN = 50


class Candidate(NamedTuple):
    row_id: str
    file: str
    sha256: str
    # None if the row lacks the score, or the score is not finite.
    value: float | None

    @property
    def path(self) -> str:
        return f"{self.row_id}/{self.file}"


def rank(collected: Collected, pattern: str, score: str, lowest: bool | None) -> tuple[list[Candidate], bool]:
    """Rank the matching files of passed rows, best first and unscored last.

    Also returns whether the lowest score is the best.
    """
    passing = {row_id: result for row_id, result in collected.results.items() if result.outcome == "passed"}
    found = [
        (row_id, name, digest)
        for row_id, result in passing.items()
        for name, digest in result.artifacts.items()
        if (fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")) and evidence.is_file_digest(digest)
    ]
    if not found:
        names = dict.fromkeys(name for result in passing.values() for name in result.artifacts)
        raise UserError(f"no passed row has a file {pattern}; {suggest(pattern, names)}")
    scores = scores_by_row(collected.run, {row_id: passing[row_id] for row_id, _, _ in found})
    chosen: dict[str, Score] = {}
    for row_id, own in scores.items():
        named = [each for each in own if score in (each.metric, f"{each.task}/{each.metric}")]
        # Fall back to a looser match, in which `acc` finds lm-eval's `acc,none`.
        named = named or [each for each in own if metrics.matches(each.metric, [score])]
        if len(named) > 1:
            choices = abbreviate([f"{each.task}/{each.metric}" for each in named])
            raise UserError(f"row {row_id} has several scores named {score}; give one of {choices}")
        if named and math.isfinite(named[0].value):
            chosen[row_id] = named[0]
    if not chosen:
        known = dict.fromkeys(each.metric for own in scores.values() for each in own)
        raise UserError(f"no row with {pattern} has a finite score {score}; {suggest(score, known)}")
    if lowest is None:
        plan, sample = collected.run.plan, next(iter(chosen.values()))
        lowest = metrics.better_of(sample.metric, sample.better, cells.table_of(plan), sample.task) == "lower"
    candidates = [Candidate(*each, chosen[each[0]].value if each[0] in chosen else None) for each in found]
    sign = 1 if lowest else -1
    return sorted(candidates, key=lambda each: math.inf if each.value is None else sign * each.value), lowest


def table(candidates: Sequence[Candidate], score: str, lowest: bool) -> Iterator[str]:
    yield f"candidates by {score}, {'lowest' if lowest else 'highest'} first:"
    for place, each in enumerate(candidates[:MAX_SHOWN], 1):
        ranking = f"{'-':>4}  {'no score':<12}" if each.value is None else f"{place:>4}  {each.value:<12.6g}"
        yield f"{ranking}  {each.sha256[:12]}  {each.path}"
    if len(candidates) > MAX_SHOWN:
        yield f"... and {len(candidates) - MAX_SHOWN:,} more"


def pick(candidates: Sequence[Candidate], name: str) -> Candidate:
    named = [each for each in candidates if name in (each.row_id, each.path)]
    if not named:
        raise UserError(
            f"`{name}` is not a candidate; {suggest(name, dict.fromkeys(each.row_id for each in candidates))}"
        )
    if len(named) > 1:
        raise UserError(f"row {name} has several such files; give one of {abbreviate([each.path for each in named])}")
    if named[0].value is None:
        raise UserError(f"row {name} has no such score, so it is not ranked; pick a ranked candidate")
    return named[0]
