"""Keeps a table true after `decide` has stopped rows.

Two things would mislead. The rows that had ended beyond the stop are the quick ones, so they are left out. And usual
intervals assume that the number of rows was fixed beforehand, so they give way to ones that hold at any stop.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean

import numpy as np

from evalshard.decide import betting
from evalshard.manifest.table import Table
from evalshard.scores.cells import Cell, Key
from evalshard.scores.decision import is_metric
from evalshard.scores.intervals import ALPHA, UNBOUNDED, Bounds, on_scale
from evalshard.state.run import Run


def widen(run: Run, cells: Mapping[Key, Cell], table: Table) -> None:
    """Replace the errors of the cells that sum up several values of `over`."""
    rule = run.plan.decide
    assert rule
    for key, cell in cells.items():
        axes = [row.axes for row, _ in cell.scored if rule.by in row.axes and rule.over in row.axes]
        if len({each[rule.over] for each in axes}) < 2:
            continue
        repeats, cell.repeats, cell.stderr, cell.rate, cell.interval = cell.repeats, None, None, None, None
        cell.is_stopped_early = True
        if is_metric(rule.metric, key.task, key.metric):
            cell.bounds = rule.range
        low, high = cell.bounds
        is_bounded = cell.bounds != UNBOUNDED and all(low <= each <= high for each in (repeats or {}).values())
        if not (repeats and is_bounded and rule.over in table.repeats and cell.complete):
            cell.note("stopped early, so no interval")
            continue
        by_value, at = defaultdict(list), table.repeats.index(rule.over)
        for repeat, value in repeats.items():
            by_value[repeat[at]].append(value)
        cell.observations = {value: fmean(own) for value, own in by_value.items()}
        cell.interval = _interval(cell.observations.values(), cell.bounds, ALPHA)
        cell.note("stopped early")


def change_bounds(old: Cell, new: Cell, alpha: float, *, same_run: bool) -> Bounds | None:
    """Bounds on the change between two cells, of which at least one was stopped early."""
    before, after = _observations(old), _observations(new)
    bounds = min(old.bounds[0], new.bounds[0]), max(old.bounds[1], new.bounds[1])
    if not (before and after and math.isfinite(width := bounds[1] - bounds[0])):
        return None
    if same_run and (shared := [value for value in before if value in after]):
        # Both follow the run's one order, so the values that they share are the start of that order.
        first, second = (_shares([each[value] for value in shared], bounds) for each in (after, before))
        low, high = betting.difference((first, first), (second, second), alpha)
        return low * width, high * width
    was, now = (_interval(each.values(), bounds, alpha / 2) for each in (before, after))
    return now[0] - was[1], now[1] - was[0]


def _observations(cell: Cell) -> Mapping[str, float]:
    if cell.is_stopped_early:
        return cell.observations or {}
    # Repeats over several axes are not independent of each other.
    return {repeat[0]: value for repeat, value in (cell.repeats or {}).items() if len(repeat) == 1}


def _shares(values: Collection[float], bounds: Bounds) -> betting.Array:
    return np.array([(value - bounds[0]) / (bounds[1] - bounds[0]) for value in values])


def _interval(values: Collection[float], bounds: Bounds, alpha: float) -> Bounds:
    shares = _shares(values, bounds)
    low, high = betting.interval(shares, shares, alpha)
    return on_scale(low, bounds), on_scale(high, bounds)
