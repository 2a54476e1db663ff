"""A run as an experiment tracker sees it: one entry for the whole, and one for each row that has something to show."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from evalshard.collect import Collected
from evalshard.files import seconds
from evalshard.report import summary
from evalshard.scores.cells import aggregate, table_of
from evalshard.scores.model import Score
from evalshard.scores.rows import scores_by_row
from evalshard.worker.evidence import sha256

# What every MLflow store takes.
MOST_KEY, MOST_VALUE = 250, 5000
_UNFIT = re.compile(r"[^A-Za-z0-9_\-. /]")


class Entry(NamedTuple):
    # Empty for the whole run.
    row_id: str
    name: str
    state: str
    began: float
    ended: float | None
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]


def entries(collected: Collected) -> list[Entry]:
    scores = scores_by_row(collected.run, collected.results)
    return [_whole(collected, scores), *_rows(collected, scores)]


def _whole(collected: Collected, scores: Mapping[str, list[Score]]) -> Entry:
    run, collection = collected.run, collected.collection
    metrics = {f"rows.{state}": float(number) for state, number in collection.counts.items()}
    metrics |= {"makespan_s": collection.parallel.makespan_s, "speedup": collection.parallel.speedup}
    # A tracker shows a bare number, so one that lacks rows stays out. That of a single row is in its own entry.
    for key, cell in aggregate(collected, scores, table_of(run.plan)).items():
        if cell.value is not None and cell.complete and cell.expected > 1:
            place = [key.unit.family, *(value for _, value in key.unit.axes), key.task, key.metric]
            metrics |= _numbers(place, cell.value, cell.stderr, cell.n)
    tags = {
        "evalshard.verdict": collection.verdict,
        "evalshard.complete_baseline": str(collection.complete_baseline).lower(),
        "evalshard.engineering_check": str(bool(summary.engineering_check(run.plan))).lower(),
    }
    tags |= {f"evalshard.{name.lower().replace(' ', '_')}": value for name, value in summary.identities(run).items()}
    ends = [result.finished_at for result in collected.results.values() if result.finished_at]
    began = seconds(run.plan.created_at)
    ended = max(began, seconds(max(ends))) if ends else None
    return Entry("", collection.run_id, collection.verdict, began, ended, {}, _texts(tags), _fitted(metrics))


def _rows(collected: Collected, scores: Mapping[str, list[Score]]) -> Iterator[Entry]:
    run = collected.run
    for row in run.rows.values():
        result, state = collected.results.get(row.id), collected.states[row.id]
        if state == "passed" and row.id not in scores:
            continue
        metrics: dict[str, float] = {}
        for score in scores.get(row.id, ()):
            metrics |= _numbers([score.task, score.metric], score.value, score.stderr, score.n)
        tags = {"evalshard.outcome": state, "evalshard.failure_class": summary.class_of(result) if result else ""}
        began = seconds((result and result.started_at) or run.plan.created_at)
        ended = seconds(result.finished_at) if result and result.finished_at else None
        yield Entry(row.id, row.id, state, began, ended, _texts(row.axes), tags, _fitted(metrics))


def _numbers(place: list[str], value: float, stderr: float | None, n: int | None) -> dict[str, float]:
    name = "/".join(filter(None, place))
    found = {name: value, f"{name}.stderr": stderr, f"{name}.n": n}
    # MLflow would store an infinity as the largest finite number.
    return {key: float(number) for key, number in found.items() if number is not None and math.isfinite(number)}


def _texts(values: Mapping[str, str]) -> dict[str, str]:
    keys = _keys(list(values))
    return {key: value[:MOST_VALUE] for key, value in zip(keys, values.values(), strict=True)}


def _fitted(metrics: Mapping[str, float]) -> dict[str, float]:
    return dict(zip(_keys(list(metrics)), metrics.values(), strict=True))


def _keys(names: list[str]) -> list[str]:
    """`acc,none` becomes `acc_none`. A name must not look like a path that leads elsewhere, nor end up as another."""
    keys: dict[str, None] = {}
    for name in names:
        key = "/".join(part.strip(". ") or "_" for part in _UNFIT.sub("_", name).split("/"))
        if key in keys or len(key) > MOST_KEY or not name.isascii():
            key = f"{key[: MOST_KEY - 9]}-{sha256(name.encode())[:8]}"
        keys[key] = None
    return list(keys)
