"""A run as DataFrames."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from msgspec.structs import astuple

from evalshard.evidence.collect import Collected
from evalshard.lifecycle.open_attempt import OpenAttempt
from evalshard.report import summary
from evalshard.scores import records, sheet
from evalshard.scores.grid import Grid
from evalshard.scores.kept import scores_of_results
from evalshard.scores.model import Score
from evalshard.scores.standing import check
from evalshard.scores.table import score_table
from evalshard.state.run import Run

_RESULT = ("failure_class", "detail", "exit_code", "attempt", "started_at", "finished_at", "duration_s", "shard_id")
_INTEGER_COLUMNS = ("exit_code", "attempt", "n", "planned")
_FLOAT_COLUMNS = ("value", "stderr", "low", "high", "duration_s")


@dataclass(frozen=True)
class Frames:
    """A run's rows, the lines of its scores.csv, and the cells of its report's table. Axis values are text."""

    rows: pd.DataFrame
    scores: pd.DataFrame
    table: pd.DataFrame
    # Whether some rows have yet to end, or to be verified.
    provisional: bool


def load(root: Path) -> Frames:
    collected = check(Run.open(root))
    run, problems = collected.run, collected.collection.problems
    if problems:
        warnings.warn(f"{root}: evidence was rejected: {summary.describe(problems[0])}", stacklevel=3)
    scores = scores_of_results(run, collected.results).scores
    for attempt in (OpenAttempt(run, each) for each in run.history.live_attempts()):
        attempt.refresh()
        collected.results.update(attempt.results)
        collected.states.update((row_id, result.outcome) for row_id, result in attempt.results.items())
        scores |= attempt.measured.scores
    scores = {row_id: scores[row_id] for row_id in run.rows if row_id in scores}
    grid = score_table(collected, scores)
    if grid.provisional:
        warnings.warn(f"{root}: {grid.provisional}", stacklevel=3)
    axes = sheet.axes_of(run.rows.values())
    return Frames(_rows(collected), _scores(collected, scores, axes), _table(grid), bool(grid.provisional))


def _scores(collected: Collected, scores: dict[str, list[Score]], axes: list[str]) -> pd.DataFrame:
    lines, states = [], sheet.outcomes(collected)
    for row_id, own in scores.items():
        row, state = collected.run.rows[row_id], states[row_id]
        for each in own:
            values = [row_id, sheet.task_of(row, each), each.metric, each.value, each.stderr, each.n, state]
            lines.append((values, row.axes))
    frame = _frame((*sheet.COLUMNS, sheet.OUTCOME), lines, axes)
    frame[sheet.OUTCOME] = frame.pop(sheet.OUTCOME)
    return frame


def _rows(collected: Collected) -> pd.DataFrame:
    rows = collected.run.all_rows.values()
    lines = []
    for row in rows:
        result = collected.results.get(row.id)
        lines.append(([row.id, collected.states[row.id], *(getattr(result, key, None) for key in _RESULT)], row.axes))
    frame = _frame(("row_id", "outcome", *_RESULT), lines, sheet.axes_of(rows))
    for name in ("started_at", "finished_at"):
        frame[name] = pd.to_datetime(frame[name], utc=True, format="ISO8601")
    return frame


def _table(grid: Grid) -> pd.DataFrame:
    cells = [astuple(records.cell_record(key, cell)) for key, cell, _, _ in grid.cells]
    return _frame(records.COLUMNS, [(values, axes) for *values, axes in cells], grid.axes)


def _frame(columns: tuple[str, ...], lines: list[tuple[list[object], dict[str, str]]], axes: list[str]) -> pd.DataFrame:
    data = [[*values, *map(place.get, axes)] for values, place in lines]
    frame = pd.DataFrame(data, columns=[*columns, *sheet.axis_columns(axes, columns)])
    return frame.astype(
        {
            name: "Int64" if name in _INTEGER_COLUMNS else "float64"
            for name in columns
            if name in _INTEGER_COLUMNS + _FLOAT_COLUMNS
        }
    )
