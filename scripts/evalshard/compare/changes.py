"""Compares two tables cell by cell."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from evalshard.compare.flips import flips
from evalshard.compare.records import Change, Result
from evalshard.manifest.table import Table
from evalshard.scores import metrics, significance
from evalshard.scores.averages import averages, task_axes
from evalshard.scores.cells import Cell, Key
from evalshard.scores.model import Better
from evalshard.support.errors import abbreviate


class Pairing(NamedTuple):
    """Two tables to compare. If they are values of one axis in one run, `values` names them."""

    old: Mapping[Key, Cell]
    new: Mapping[Key, Cell]
    values: tuple[str, str] | None = None


def changes(pairings: Iterable[Pairing], table: Table, alpha: float, concurrent: tuple[bool, bool]) -> list[Change]:
    """Compare the cells and the averages of each pairing, and correct for all the tests together.

    `concurrent` says, for each side, whether several rows could call a provider at once.
    """
    found, tested, stopped = [], [], []
    for pairing in pairings:
        old, new = _with_averages(pairing, table)
        for key in {**old, **new}:
            change, test = _change(key, old.get(key), new.get(key), pairing.values, table, concurrent)
            found.append(change)
            if test:
                tested.append((change, test))
            elif change.change is not None and (old[key].is_stopped_early or new[key].is_stopped_early):
                stopped.append((change, old[key], new[key]))
    share = len(tested) / max(1, len(tested) + len(stopped)) or 1
    for change, before, after in stopped:
        _test_after_early_stop(change, before, after, alpha / (len(tested) + len(stopped)))
    findings = significance.bonferroni([test for _, test in tested], alpha * share)
    for (change, _), among_tested in zip(tested, findings, strict=True):
        finding = among_tested._replace(p_adjusted=min(1, among_tested.p_adjusted / share))
        change.low, change.high, change.p, change.p_adjusted, detectable = finding
        change.detectable = detectable if math.isfinite(detectable) else None
        if change.change and not change.note:
            is_significant = finding.p_adjusted < alpha
            change.result = _direction_result(change.change, change.better) if is_significant else "inconclusive"
    return found


def _test_after_early_stop(change: Change, old: Cell, new: Cell, alpha: float) -> None:
    from evalshard.scores.early_stop import change_bounds

    if bounds := change_bounds(old, new, alpha, same_run=change.values is not None):
        change.method, (change.low, change.high) = "sequential", bounds
        if change.change and not change.note:
            is_shown = bounds[0] > 0 or bounds[1] < 0
            change.result = _direction_result(bounds[0], change.better) if is_shown else "inconclusive"


def _with_averages(pairing: Pairing, table: Table) -> tuple[dict[Key, Cell], dict[Key, Cell]]:
    """Add the averages that have the same parts on both sides. Others would differ merely by their tasks."""
    axes = task_axes([*pairing.old, *pairing.new])
    old, new = (averages(cells, table, axes)[0] for cells in (pairing.old, pairing.new))
    shared = [key for key in old if key in new and set(old[key].parts) == set(new[key].parts)]
    return {**pairing.old, **{key: old[key] for key in shared}}, {**pairing.new, **{key: new[key] for key in shared}}


def _change(
    key: Key,
    old: Cell | None,
    new: Cell | None,
    values: tuple[str, str] | None,
    table: Table,
    concurrent: tuple[bool, bool],
) -> tuple[Change, significance.Test | None]:
    sides = [cell for cell in (new, old) if cell]
    change = Change(
        row=key.row_group.id_pattern,
        axes=dict(key.row_group.axes),
        task=key.task,
        metric=key.metric,
        values=values,
        better=next((cell for cell in sides if cell.scored), sides[0]).better,
        old=old.value if old else None,
        new=new.value if new else None,
        note=_why_incomplete(old, new, *values or ("OLD", "NEW")),
    )
    is_timing = any(metrics.is_timing(metric, task) for task, metric in sides[0].parts or [(key.task, key.metric)])
    if is_timing and any(map(_shared_a_provider, (old, new), concurrent)):
        change.result, change.note = "refused", "measured under provider concurrency; run both with purpose=latency"
        change.old = change.new = None
        return change, None
    if change.note:
        change.result = "missing"
    elif old is None:
        change.result = "added"
    if not (old and new and old.value is not None and new.value is not None):
        return change, None
    change.change = significance.difference(old.value, new.value)
    change.rose, change.fell = flips(old, new, table)
    if found := significance.compare_cells(old, new):
        change.method, change.pairs = found.method, found.pairs
        return change, found.test
    change.method = "no error estimate"
    if change.change and not change.note:
        change.result = "untested"
    return change, None


def _direction_result(change: float, better: Better) -> Result:
    if better == "neither":
        return "changed"
    return "better" if (change > 0) == (better == "higher") else "worse"


def _shared_a_provider(cell: Cell | None, concurrent: bool) -> bool:
    return concurrent and cell is not None and any(row.provider for row, _ in cell.scored)


def _why_incomplete(old: Cell | None, new: Cell | None, old_name: str, new_name: str) -> str:
    if new is None:
        return f"not in {new_name}"
    for name, cell in ((new_name, new), (old_name, old)):
        if cell and cell.error:
            return f"in {name}, {cell.error}"
        if cell and cell.lacking:
            return f"{name} lacks {abbreviate(cell.lacking, 3)}"
        if cell and not cell.complete:
            return "; ".join([f"{len(cell.scored)} of {cell.expected} rows in {name}", *cell.notes])
    if old and new.expected < old.expected and not new.is_stopped_early:
        return f"{new.expected} of {old_name}'s {old.expected} rows in {new_name}"
    if old and old.n and new.n is not None and new.n < old.n:
        return f"{new.n:,} of {old_name}'s {old.n:,} samples in {new_name}"
    return ""


def count_tests(found: Iterable[Change]) -> int:
    return sum(change.p is not None or change.method == "sequential" for change in found)
