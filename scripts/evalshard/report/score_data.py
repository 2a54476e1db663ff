"""The table of scores as the page's data: its cells, which of them compete, their rows, and the curves."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from evalshard.manifest.rows import Row
from evalshard.manifest.table import Table
from evalshard.report.columns import coded
from evalshard.report.trend import Course
from evalshard.scores import metrics
from evalshard.scores.cell_text import basis, format_interval, format_number, remarks
from evalshard.scores.cells import Cell
from evalshard.scores.curves import Curve, step_cautions
from evalshard.scores.grid import LEGEND, UNTESTED, Grid, column_title
from evalshard.scores.model import Score
from evalshard.support.errors import abbreviate

MOST_NAMED = 6
# Without `table.x`, curves are drawn over an axis with such a name.
_STEP_AXIS = re.compile(r"(.*_)?(steps?|ckpt|checkpoint|epoch|iter|iteration)", re.I)


def build(grid: Grid, row_place: Mapping[str, int]) -> dict[str, Any]:
    """`row_place` has the place of each row in the page's list of rows."""
    cells = [cell for _, cell, _, _ in grid.cells]
    place = {id(cell): index for index, cell in enumerate(cells)}
    x, drawn = drawn_curves(grid)
    measures = _measures(grid)
    first_of = dict(zip(reversed(measures), reversed(grid.cells), strict=True))
    return {
        "caption": grid.caption,
        "legend": (LEGEND.format("Bold", "underlined"), UNTESTED),
        "warnings": grid.warnings,
        "down": [(name, coded(line[at] for line in grid.lines)) for at, name in enumerate(grid.down)],
        "lines": len(grid.lines),
        "columns": [(column_title(column), column) for column in grid.columns],
        "line": [line for _, _, line, _ in grid.cells],
        "column": coded(column for _, _, _, column in grid.cells),
        "measure": coded(measures),
        "measures": [
            {"metric": key.metric, "better": cell.better, "average": bool(cell.parts)}
            for key, cell, _, _ in map(first_of.__getitem__, range(len(first_of)))
        ],
        "rivals": bool(grid.contests),
        "value": [_rounded(cell.value) for cell in cells],
        "interval": coded(map(_interval, cells)),
        "about": coded(map(_about, cells)),
        "rows": coded(_rows(cell, row_place) for cell in cells),
        "x": x,
        "curves": [
            {
                "labels": [key.row_group.id_pattern, *map("=".join, key.row_group.axes), key.task],
                "steps": [step for step, _ in points],
                "cells": [place[id(cell)] for _, cell in points],
                "trend": Course(points).trend(x),
            }
            for key, points in drawn
        ],
    }


def of_cell(cell: Cell, row_place: Mapping[str, int]) -> tuple[Any, ...]:
    """What one cell has in the columns `value`, `interval`, `about` and `rows`."""
    return _rounded(cell.value), _interval(cell), _about(cell), _rows(cell, row_place)


def of_row(scores: Iterable[Score], table: Table) -> str:
    """The first of one row's scores, in words. Empty if the table shows none of them."""
    shown = [each for each in scores if metrics.is_shown(each.metric, table)]
    return abbreviate([f"{each.task} {each.metric} {format_number(each.value)}".strip() for each in shown], MOST_NAMED)


def drawn_curves(grid: Grid) -> tuple[str, list[Curve]]:
    """The axis that the page draws curves over, and those curves."""
    if grid.x:
        return grid.x, grid.curves
    for axis in filter(_STEP_AXIS.fullmatch, grid.axes):
        found = [] if step_cautions(axis, grid.values[axis]) else grid.curves_over(axis)
        if any(len(curve.points) > 1 for curve in found):
            return axis, found
    return "", []


def _rounded(value: float | None) -> float | None:
    return value if value is None or abs(value) > 1e7 else float(f"{value:.7g}")


def _interval(cell: Cell) -> tuple[float | None, ...] | None:
    return cell.interval and tuple(map(_rounded, cell.interval))


def _about(cell: Cell) -> tuple[str, str, str, bool, str, bool]:
    return format_interval(cell), basis(cell), cell.mark, cell.complete, "; ".join(remarks(cell)), cell.may_win


def _measures(grid: Grid) -> list[int]:
    """Number the cells that are drawn together: those that compete or, if none do, those of one metric."""
    if grid.contests:
        number_of = {id(cell): number for number, contest in enumerate(grid.contests) for cell in contest}
        return [number_of[id(cell)] for _, cell, _, _ in grid.cells]
    numbers: dict[str, int] = {}
    return [numbers.setdefault(key.metric, len(numbers)) for key, _, _, _ in grid.cells]


def _rows(cell: Cell, row_place: Mapping[str, int]) -> tuple[int, ...]:
    """The rows that the cell lacks, or if it lacks none, those that it has. An average has those that it lacks."""
    if not cell.parts:
        return tuple([row_place[row.id] for row in _lacking_rows(cell) or cell.members])
    parts = [*filter(None, cell.part_cells), *(each for _, each in cell.unknown)] if cell.lacking else []
    return tuple(sorted({row_place[row.id] for part in parts for row in _lacking_rows(part)}))


def _lacking_rows(cell: Cell) -> list[Row]:
    if len(cell.scored) == cell.expected:
        return []
    scored = {row.id for row, _ in cell.scored}
    return [row for row in cell.members if row.id not in scored]
