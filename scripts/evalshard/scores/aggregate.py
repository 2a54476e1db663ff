"""Gathers the scores of a run's rows into the table's cells."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from functools import cache
from typing import Protocol, TypeVar

from evalshard.decide.trial import trial_of
from evalshard.evidence.identities import out_of_date
from evalshard.manifest.rows import Row
from evalshard.manifest.table import Merge, Table
from evalshard.manifest_kinds import kind_named
from evalshard.scores import combine, metrics
from evalshard.scores.cells import Cell, Key, ScoreName, retries_note, table_of
from evalshard.scores.model import Score
from evalshard.scores.row_groups import RowGroup, axis_values, group_rows, members_of
from evalshard.state.run import Run

T = TypeVar("T")
Scored = list[tuple[Row, Score]]
# The task and metric of a cell whose rows left no scores, when its names cannot be inferred.
UNKNOWN_NAME = ("", "")


class RowStates(Protocol):
    """A run and the state of each of its rows, whether it was audited or is being followed live."""

    @property
    def run(self) -> Run: ...
    @property
    def states(self) -> Mapping[str, str]: ...


def aggregate(
    collected: RowStates,
    scores: Mapping[str, list[Score]],
    table: Table,
    group_of: Mapping[str, RowGroup] | None = None,
) -> dict[Key, Cell]:
    """Build the table's cells, in the order of the manifest. Rows beyond an early stop are left out."""
    run = collected.run
    outdated = left_out_as_outdated(run, scores)
    scores = _without(scores, outdated)
    missing = _rows_missing_scores(collected, scores) | outdated
    if not scores and not missing:
        return {}
    is_stopped_early = run.history.has_skipped_rows
    rows = _without(run.rows, rows_beyond_a_stop(run, scores) if is_stopped_early else set())
    members = members_of(rows.values(), group_of or group_rows(rows.values(), table))
    empty = _names_of_empty_cells(members, scores, missing) if missing else {}
    cells = dict(_cells(members, scores, empty, table))
    return _described(cells, table, run, collected.states, is_stopped_early=is_stopped_early)


def aggregate_group(
    collected: RowStates,
    scores: Mapping[str, list[Score]],
    row_group: RowGroup,
    rows: list[Row],
    *,
    is_stopped_early: bool,
) -> dict[Key, Cell]:
    """The cells in which one group has scores. `scores` and `rows` have only those that count."""
    table, states = table_of(collected.run.plan), {row.id: collected.states[row.id] for row in rows}
    cells = dict(_cells({row_group: rows}, scores, {}, table))
    return _described(cells, table, collected.run, states, is_stopped_early=is_stopped_early)


def _without(by_row: Mapping[str, T], row_ids: Set[str]) -> Mapping[str, T]:
    return {row_id: each for row_id, each in by_row.items() if row_id not in row_ids} if row_ids else by_row


def _by_name(rows: list[Row], scores: Mapping[str, list[Score]]) -> dict[ScoreName, Scored]:
    named: dict[ScoreName, Scored] = {}
    for row in rows:
        for score in scores.get(row.id, ()):
            named.setdefault((score.task, score.metric), []).append((row, score))
    return named


def _cells(
    members: Mapping[RowGroup, list[Row]],
    scores: Mapping[str, list[Score]],
    empty: Mapping[RowGroup, tuple[ScoreName, ...]],
    table: Table,
) -> Iterator[tuple[Key, Cell]]:
    """`empty` names the cells of the groups that have no scores but should."""
    is_shown = cache(lambda metric: metrics.is_shown(metric, table))
    for row_group, rows in members.items():
        is_split = table.splits and len({axis_values(row, table.splits) for row in rows}) > 1
        named = _by_name(rows, scores) or {name: [] for name in empty.get(row_group, ())}
        for (task, metric), scored in named.items():
            if not is_shown(metric):
                continue
            key = Key(row_group, task, metric)
            merge = metrics.merge_of(scored[0][1], table) if is_split and scored else None
            if merge and (reason := _why_not_merged(merge, scored)):
                yield from _cells_per_part(key, rows, scored, table, reason)
            else:
                yield key, _cell(rows, scored, table, merge)


def _cell(rows: list[Row], scored: Scored, table: Table, merge: Merge | None = None) -> Cell:
    cell = Cell(expected=len(rows), members=rows, scored=scored)
    for _, score in scored:
        if not math.isfinite(score.value):
            cell.note(f"a row gave {score.value}")
    if cell.notes:
        cell.scored = [pair for pair in scored if math.isfinite(pair[1].value)]
    if cell.scored:
        combine.compute_value(cell, merge, table)
    return cell


def _described(
    cells: dict[Key, Cell], table: Table, run: Run, states: Mapping[str, str], *, is_stopped_early: bool
) -> dict[Key, Cell]:
    """Give the cells their direction, and tell of their rows' failures, retries and early stop."""
    direction = cache(lambda metric, stated, task: metrics.better_of(metric, stated, table, task))
    # A cell without scores takes the direction that a harness has stated for its metric elsewhere.
    stated = {key.metric: cell.scored[0][1].better for key, cell in cells.items() if cell.scored}
    for key, cell in cells.items():
        cell.better = direction(
            key.metric, cell.scored[0][1].better if cell.scored else stated.get(key.metric), key.task
        )
    if failed := {row_id for row_id, state in states.items() if state == "failed"}:
        for cell in cells.values():
            cell.failed = sum(row.id in failed for row, _ in cell.scored)
    if counters := run.unmeasured_retry_counters:
        for cell in cells.values():
            if number := sum(each.get(row.id, 0) for each in counters for row in cell.members):
                cell.note(retries_note(number))
    if is_stopped_early:
        # Imported here, since it loads numpy.
        from evalshard.scores.early_stop import widen

        widen(run, cells, table)
    return cells


def rows_beyond_a_stop(run: Run, scores: Mapping[str, list[Score]]) -> set[str]:
    """The rows that lie beyond their candidate's stop, whether they were skipped or had run already.

    `scores` has only those that count.
    """
    # Imported here, since it loads numpy.
    from evalshard.scores.decision import Assessment

    trial = trial_of(run)
    return set(filter(Assessment(run, trial, scores).is_needless, trial.places)) if trial else set()


def left_out_as_outdated(run: Run, scores: Mapping[str, list[Score]]) -> set[str]:
    """The out-of-date rows with scores. If all scores are out of date in the same way, nothing mixes and they stay."""
    reasons = out_of_date(run)
    return scores.keys() & reasons.keys() if reasons and len({reasons.get(each) for each in scores}) > 1 else set()


def _rows_missing_scores(collected: RowStates, scores: Mapping[str, list[Score]]) -> set[str]:
    """The IDs of rows that have no scores but should.

    Such a row declared scores, or it did not pass and has the same axes as a row with scores.
    """
    run = collected.run
    lacking = [row for row in run.rows.values() if row.id not in scores] if len(scores) < len(run.rows) else []
    shapes = {tuple(run.rows[row_id].axes) for row_id in scores} - {()} if lacking else set()
    kind, missing = kind_named(run.plan.manifest_kind), set()
    for row in lacking:
        expected = kind.expects_scores(row)
        if expected is None:
            expected = bool(row.scores) or (collected.states[row.id] != "passed" and tuple(row.axes) in shapes)
        if expected:
            missing.add(row.id)
    return missing


def _why_not_merged(merge: Merge, scored: Scored) -> str:
    if merge == "never":
        return "parts not merged: not known to be a mean; see table.merge"
    if merge in ("weighted", "geometric") and any(score.n is None for _, score in scored):
        return "parts not merged: no sample count"
    return ""


def _cells_per_part(key: Key, rows: list[Row], scored: Scored, table: Table, reason: str) -> Iterator[tuple[Key, Cell]]:
    """Make a separate cell for each part of a split task that cannot be merged."""
    parts, by_id = defaultdict(list), {pair[0].id: pair for pair in scored}
    for row in rows:
        parts[axis_values(row, table.splits)].append(row)
    for part, own in parts.items():
        cell = _cell(own, [by_id[row.id] for row in own if row.id in by_id], table)
        cell.note(reason)
        axes = tuple(sorted([*key.row_group.axes, *zip(table.splits, part, strict=True)]))
        yield Key(RowGroup(axes, key.row_group.id_pattern), key.task, key.metric), cell


def _names_of_empty_cells(
    members: Mapping[RowGroup, list[Row]], scores: Mapping[str, list[Score]], missing: set[str]
) -> dict[RowGroup, tuple[ScoreName, ...]]:
    """For each group that should have scores but has none, the tasks and metrics that similar groups suggest."""
    absent = [
        row_group
        for row_group, rows in members.items()
        if not missing.isdisjoint([row.id for row in rows]) and not any(scores.get(row.id) for row in rows)
    ]
    if not absent:
        return {}
    # An axis predicts the names if groups with the same value on it all report the same names. A trait is an axis
    # with its value, or () for what all groups have in common.
    names: dict[tuple[str, ...], set[tuple[ScoreName, ...]]] = defaultdict(set)
    for row_group, rows in members.items():
        if named := tuple(_by_name(rows, scores)):
            for trait in ((), *row_group.axes):
                names[trait].add(named)
    found = {}
    undecided = {trait[:1] for trait, variants in names.items() if len(variants) > 1}
    for row_group in absent:
        deciding = [trait for trait in ((), *row_group.axes) if trait in names and trait[:1] not in undecided]
        guesses = {variant for trait in deciding for variant in names[trait]}
        # Reject a guess whose task is named like another value of one of the group's axes: it belongs to that value.
        tasks = {task for guess in guesses for task, _ in guess}
        foreign = any((axis, task) in names and task != value for axis, value in row_group.axes for task in tasks)
        found[row_group] = guesses.pop() if len(guesses) == 1 and not foreign else (UNKNOWN_NAME,)
    return found
