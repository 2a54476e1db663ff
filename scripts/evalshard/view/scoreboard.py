"""Keeps the live page's table up to date, without making it again for each result.

`update` replaces the cells that new results belong to, with their averages, marks and trends, at a cost that does not
depend on the run's size. It adds the lines of a new checkpoint too. A new best or a new rival changes the test of its
whole column, so that waits for `catch_up`, as do cells of very many rows. Whatever else changes the table's layout or
its warnings, such as the first result of a new task, needs a new `Scoreboard`. Until that is made, this one goes on
with the cells that it has.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from evalshard.live.counted import CountedRows
from evalshard.live.scores import LiveScores
from evalshard.manifest.rows import Row
from evalshard.report import score_data
from evalshard.report.trend import Course, Point, Trend
from evalshard.scores.aggregate import aggregate_group
from evalshard.scores.averages import average_again
from evalshard.scores.best import mark_best, mark_of
from evalshard.scores.cells import Cell, Key, table_of
from evalshard.scores.curves import step_of
from evalshard.scores.row_groups import RowGroup, group_rows, members_of
from evalshard.view.new_lines import NewCell, NewLines

# A cell or an average of more rows than this waits for `catch_up`.
MOST_ROWS = 2000
_CONTENT = [name for name in Cell.__struct_fields__ if name != "mark"]


class Scoreboard:
    """Cells are known by their place in the table's list. They change in place, since averages and curves hold them."""

    def __init__(self, scores: LiveScores, row_place: Mapping[str, int]) -> None:
        """`scores` must not change until this returns."""
        run, grid = scores.run, scores.table()
        self.name, self._row_place = secrets.token_hex(8), row_place
        # The page's data as the table was made. `patch` gives all that has changed since.
        self.first = score_data.build(grid, row_place)
        # Whether only a new table can show all results.
        self._is_outgrown = False
        # Whether results have come that must not stand beside the out-of-date ones in this table.
        self._would_mix = False
        self._counted = CountedRows(scores)
        self._left_out = {name for names in scores.left_out.values() for name in names}
        self._rows_read, self._revisions_read = len(scores.changed), len(run.revisions)
        rows = [row for row in run.rows.values() if row.id not in self._counted.beyond_a_stop]
        self._group_of = group_rows(rows, table_of(run.plan))
        self._members = members_of(rows, self._group_of)

        self._grid, self._new_lines = grid, NewLines(grid, self._members)
        self._cells: list[Cell] = []
        self._place: dict[int, int] = {}
        self._by_group: dict[RowGroup, dict[Key, Cell]] = defaultdict(dict)
        # For each cell, the averages that it is part of; and for each average, the number of its parts' rows.
        self._averages_of: dict[int, list[int]] = defaultdict(list)
        self._average_rows: dict[int, int] = defaultdict(int)
        for key, cell, _, _ in grid.cells:
            self._enter(key, cell)
        self._contests, self._best = grid.contests, grid.best
        self._contest_of = {id(cell): number for number, own in enumerate(grid.contests) for cell in own}
        self._x, curves = score_data.drawn_curves(grid)
        self._courses = [Course(each.points) for each in curves]
        self._point_of: dict[int, tuple[int, Point]] = {
            id(point[1]): (number, point) for number, own in enumerate(curves) for point in own.points
        }
        self._trends: dict[int, Trend | None] = {}
        self._steps = {step for _, (step, _) in self._point_of.values()}
        # The lines that were added, and for each added cell its line and the place of the cell that it copies.
        self._added_lines: dict[tuple[str, ...], int] = {}
        self._added_cells: dict[int, tuple[int, tuple[str, ...], int]] = {}

        # What has yet to be computed again: groups of rows, averages, and the contests whose best may have changed.
        self._stale_groups: set[RowGroup] = set()
        self._stale_averages: set[int] = set()
        self._unmarked: set[int] = set()
        # `added`, `cell` or `trend` and its place, each time that a cell is added or one of these changes.
        self._changed: list[tuple[str, int]] = []

    @property
    def is_behind(self) -> bool:
        return self.may_be_outgrown or bool(self._stale_groups or self._stale_averages or self._unmarked)

    @property
    def may_be_outgrown(self) -> bool:
        return self._is_outgrown or self._counted.is_in_doubt

    def is_outgrown(self, scores: LiveScores) -> bool:
        """This may look at all rows. Given a frozen copy of the scores, it can run beside `update`."""
        if self._counted.is_in_doubt and not self._is_outgrown:
            if not (counted := CountedRows(scores)).agrees_with(self._counted):
                return True
            self._counted = counted
        return self._is_outgrown

    def patch(self, since: int) -> dict[str, Any]:
        changed = dict.fromkeys(self._changed[since:])
        cells = [(at, *score_data.of_cell(self._cells[at], self._row_place)) for kind, at in changed if kind == "cell"]
        trends = [(at, self._trends[at]) for kind, at in changed if kind == "trend"]
        added = [self._added(at) for kind, at in changed if kind == "added"]
        return {"table": self.name, "patched": len(self._changed), "added": added, "cells": cells, "trends": trends}

    def _added(self, place: int) -> tuple[object, ...]:
        """A cell's place, its line with the labels, the cell that it copies, and its curve and step if it has any."""
        curve, (step, _) = self._point_of.get(id(self._cells[place]), (None, (None, None)))
        return place, *self._added_cells[place], curve, step

    def update(self, scores: LiveScores, most_rows: float = MOST_ROWS) -> None:
        """Any revisions since the last call must only have appended rows."""
        revisions, self._revisions_read = scores.run.revisions[self._revisions_read :], len(scores.run.revisions)
        appended = [row for revision in revisions for row in revision.rows if row.selection == "selected"]
        if appended and not self._is_outgrown:
            self._append(scores, appended)
        row_ids, self._rows_read = scores.changed[self._rows_read :], len(scores.changed)
        self._would_mix |= self._counted.shows_outdated and any(each in scores.scores for each in row_ids)
        self._is_outgrown |= self._would_mix or any(self._needs_new_table(scores, each) for each in row_ids)
        if self._would_mix:
            return
        self._counted.follow(scores.run)
        # A row has no group if it lies beyond a stop, or if it is new and has to wait for a new table.
        self._stale_groups.update(self._group_of[row_id] for row_id in row_ids if row_id in self._group_of)
        for row_group in [each for each in self._stale_groups if len(self._members[each]) <= most_rows]:
            self._stale_groups.remove(row_group)
            self._update_group(scores, row_group)
        for place in [each for each in self._stale_averages if self._average_rows[each] <= most_rows]:
            self._stale_averages.remove(place)
            self._replace(self._cells[place], average_again(self._cells[place]))

    def catch_up(self, scores: LiveScores) -> None:
        self.update(scores, MOST_ROWS if self._is_outgrown else math.inf)
        while self._unmarked and not self._is_outgrown:
            contest = self._contests[number := self._unmarked.pop()]
            marks = [cell.mark for cell in contest]
            self._best[number] = mark_best(contest)
            moved = (cell for cell, mark in zip(contest, marks, strict=True) if cell.mark != mark)
            self._changed += (("cell", self._place[id(cell)]) for cell in moved)

    def _enter(self, key: Key, cell: Cell) -> int:
        place = self._place[id(cell)] = len(self._cells)
        self._cells.append(cell)
        if not cell.parts:
            self._by_group[key.row_group][key] = cell
        for part in filter(None, cell.part_cells):
            self._averages_of[self._place[id(part)]].append(place)
            self._average_rows[place] += part.expected
        return place

    def _append(self, scores: LiveScores, rows: list[Row]) -> None:
        group_of = group_rows(rows, table_of(scores.run.plan))
        members = members_of(rows, group_of)
        axis, cells = self._new_lines.add(members) or ("", [])
        values = {dict(new.key.row_group.axes)[axis] for new in cells}
        # Only a new step can join the curves. A new model needs new curves, and a missing or repeated step a warning.
        steps = {step_of(value) for value in values} - {None} - self._steps
        fits_curves = not self._x or (axis == self._x and len(steps) == len(values))
        if not (cells and fits_curves and all(self._competes_in_its_column(new.original) for new in cells)):
            self._is_outgrown = True
            return
        self._group_of |= group_of
        self._members |= members
        for new in cells:
            self._add_cell(new)

    def _competes_in_its_column(self, place: int) -> bool:
        if (number := self._contest_of.get(id(self._cells[place]))) is None:
            return False
        columns = [self._grid.cells[self._place[id(cell)]][3] for cell in self._contests[number][:2]]
        return len(columns) == 2 and columns[0] == columns[1]

    def _add_cell(self, new: NewCell) -> None:
        place, original = self._enter(new.key, new.cell), self._cells[new.original]
        line = self._added_lines.setdefault(new.line, len(self._grid.lines) + len(self._added_lines))
        self._added_cells[place] = line, new.line, new.original
        self._changed += [("added", place), ("cell", place)]
        number = self._contest_of[id(new.cell)] = self._contest_of[id(original)]
        self._contests[number].append(new.cell)
        self._unmarked.add(number)
        if id(original) in self._point_of and (step := step_of(dict(new.key.row_group.axes)[self._x])) is not None:
            self._point_of[id(new.cell)] = self._point_of[id(original)][0], (step, new.cell)
            self._steps.add(step)

    def _needs_new_table(self, scores: LiveScores, row_id: str) -> bool:
        adds_warning = not self._left_out.issuperset(scores.left_out.get(row_id, ()))
        # Whether out-of-date results are shown depends on all the others.
        return adds_warning or scores.states[row_id] == "rejected" or row_id in self._counted.outdated

    def _update_group(self, scores: LiveScores, row_group: RowGroup) -> None:
        rows, shown = self._members[row_group], self._by_group[row_group]
        counted = self._counted
        own = {row.id: scores.scores[row.id] for row in rows if row.id in scores.scores and counted.counts(row.id)}
        if not own:
            self._is_outgrown |= any(cell.scored for cell in shown.values())
            return
        fresh = aggregate_group(scores, own, row_group, rows, is_stopped_early=counted.is_stopped_early)
        self._is_outgrown |= not shown.keys() <= fresh.keys()
        for key, cell in fresh.items():
            # The parts of a task that cannot be merged have groups of their own.
            old = self._by_group[key.row_group].get(key)
            if old and (old.better, old.error) == (cell.better, cell.error):
                self._replace(old, cell)
            else:
                self._is_outgrown = True

    def _replace(self, old: Cell, new: Cell) -> None:
        could_win = old.may_win
        for name in _CONTENT:
            setattr(old, name, getattr(new, name))
        place = self._place[id(old)]
        self._changed.append(("cell", place))
        self._stale_averages.update(self._averages_of.get(place, ()))
        if (number := self._contest_of.get(id(old))) is not None and old.better != "neither":
            self._mark(old, number, could_win=could_win)
        if id(old) in self._point_of:
            number, point = self._point_of[id(old)]
            self._courses[number].update(point)
            self._trends[number] = self._courses[number].trend(self._x)
            self._changed.append(("trend", number))

    def _mark(self, cell: Cell, number: int, *, could_win: bool) -> None:
        """Mark a cell that has changed, or leave its whole contest to `catch_up` if the best may be another now."""
        best = self._best[number]
        if not (cell.may_win or could_win):
            return
        if cell.may_win and best and self._rank(cell) > self._rank(best):
            cell.mark = mark_of(cell, best, self._contests[number])
        else:
            self._unmarked.add(number)

    def _rank(self, cell: Cell) -> tuple[float, int]:
        """The best comes first, and of equal cells the earliest."""
        return (cell.value or 0) * (-1 if cell.better == "higher" else 1), self._place[id(cell)]
