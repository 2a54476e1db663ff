"""Arranges cells in lines and columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import repeat

from evalshard.manifest.table import BUILT_IN, Table
from evalshard.scores.averages import joined_name
from evalshard.scores.cells import Cell, Key
from evalshard.scores.curves import Curve, curves

FEW_COLUMNS, TASK_COLUMNS, MAX_COLUMNS = 5, 12, 40
LEGEND, UNTESTED = "{}: the best; {}: not significantly worse.", "Scores without an interval are not tested."
_ID_PATTERN = "\0row"
_AVERAGES = " In an average, each task weighs the same."
_BARE_VALUE = re.compile(r"[-+]?\.?\d[-+.\de]*|true|false", re.I)
Labels = tuple[str, ...]
# For each axis, the label of every cell.
LabelsByAxis = dict[str, list[str]]
# Cells that compete for the mark of the best.
Contest = list[Cell]


@dataclass
class Grid:
    down: list[str]
    lines: list[Labels]
    columns: list[Labels]
    # Each entry is a key, its cell, and the indexes of its line and its column.
    cells: list[tuple[Key, Cell, int, int]]
    caption: str
    # The axes that some cell has, in the manifest's order, each with its values.
    values: dict[str, list[str]]
    # The axes that choose the task.
    task_axes: list[str]
    # Every cell is in one, unless no two cells compete.
    contests: list[Contest]
    # For each contest, the cell that the others were held against.
    best: list[Cell | None] = field(default_factory=list)
    # The axis that the curves run over, if any.
    x: str = ""
    cautions: list[str] = field(default_factory=list)
    # If rows have yet to end, a sentence that says so.
    provisional: str = ""

    @property
    def axes(self) -> list[str]:
        return list(self.values)

    @cached_property
    def curves(self) -> list[Curve]:
        return self.curves_over(self.x) if self.x else []

    def curves_over(self, axis: str) -> list[Curve]:
        return curves(((key, cell) for key, cell, _, _ in self.cells), axis)

    @property
    def header(self) -> list[str]:
        return [*self.down, *map(column_title, self.columns)]

    @property
    def warnings(self) -> list[str]:
        return [*filter(None, [self.provisional]), *self.cautions]

    def filled(
        self, label: Callable[[str], str], show: Callable[[Cell], str], most: int | None = None
    ) -> list[list[str]]:
        """The text of each line, or of the first `most`: its labels, then its cells."""
        label = cache(label)
        lines = [[*map(label, labels), *[""] * len(self.columns)] for labels in self.lines[:most]]
        for _, cell, line, column in self.cells:
            if line < len(lines):
                lines[line][len(self.down) + column] = show(cell)
        return lines

    def legend(self, best: str, tied: str) -> str:
        """Explain the marks, given how each looks. Empty if no cell is marked."""
        if not any(self.best):
            return ""
        has_untested = any(cell.interval is None and cell.complete for _, cell, _, _ in self.cells)
        return LEGEND.format(best, tied) + f" {UNTESTED}" * has_untested


def lay_out(cells: Mapping[Key, Cell], table: Table, axes: list[str], task_axes: Collection[str] = ("task",)) -> Grid:
    """Arrange the cells as `table` asks. `axes` must be in the manifest's order, and `task_axes` choose the task."""
    values = _axis_values(cells, axes)
    labels = _labels(cells, values)
    used = {name for name, own in labels.items() if any(own)}
    order = [
        name for name in dict.fromkeys([*table.rows, *table.columns, _ID_PATTERN, *axes, *BUILT_IN]) if name in used
    ]
    tasks = [name for name in order if name in task_axes]
    across = _column_axes(labels, order, table, tasks)
    down = _without(order, across)
    lines: dict[Labels, int] = {}
    columns: dict[Labels, int] = {}
    at_line = [lines.setdefault(own, len(lines)) for own in _picked(labels, down)]
    at_column = [columns.setdefault(own, len(columns)) for own in _picked(labels, across)]
    placed = list(zip(cells, cells.values(), at_line, at_column, strict=True))
    headed = [tuple(map(_column_label, across, column)) for column in columns]
    return Grid(
        down=[name.lstrip("\0") for name in down],
        lines=[*lines],
        columns=headed,
        cells=placed,
        caption=_caption(table) + _AVERAGES * any(cell.parts for cell in cells.values()),
        x=table.x,
        values={axis: list(filter(None, dict.fromkeys(own))) for axis, own in values.items() if any(own)},
        task_axes=tasks,
        contests=_contests(cells, list(_picked(labels, ["metric", *tasks])), at_column, at_line),
    )


def _column_axes(labels: LabelsByAxis, order: list[str], table: Table, tasks: list[str]) -> list[str]:
    size = len(labels["task"])
    across = [name for name in order if name in table.columns or (name == "metric" and name not in table.rows)]
    # The task and the axes that choose it stay together, so that an average stands beside its parts.
    with_tasks = [name for name in order if name in across or (name in tasks and name not in table.rows)]
    if set(tasks) & set(table.columns):
        across = with_tasks
    elif with_tasks != across and not table.columns and not set(tasks) & set(table.rows):
        # Put the tasks side by side, as papers do, if there are lines to compare and the table stays narrow.
        columns, lines = (set(_picked(labels, names)) for names in (with_tasks, _without(order, with_tasks)))
        if len(lines) > 1 and len(columns) <= TASK_COLUMNS and 2 * size > len(columns) * len(lines):
            return with_tasks
    width = len(set(_picked(labels, across)))
    if width <= FEW_COLUMNS:
        return across
    # Use a single column if the table would be too wide, or mostly empty because rows have different metrics.
    down = _without(order, across)
    sparse = 2 * size < width * len(set(_picked(labels, down)))
    return [] if width > MAX_COLUMNS or (sparse and not table.columns) else across


def _without(names: list[str], others: list[str]) -> list[str]:
    return [name for name in names if name not in others]


def _axis_values(keys: Collection[Key], axes: list[str]) -> LabelsByAxis:
    values = {axis: [""] * len(keys) for axis in axes}
    for at, key in enumerate(keys):
        for axis, value in key.row_group.axes:
            if axis in values:
                values[axis][at] = value
    return values


def _labels(keys: Collection[Key], values: LabelsByAxis) -> LabelsByAxis:
    """Add the task and the metric to the axes' values, and a row's ID where the axes do not tell rows apart.

    An axis called `task` or `metric` is joined with the harness's name if the two differ.
    """
    labels = dict(values)
    for name, own in (("task", [key.task for key in keys]), ("metric", [key.metric for key in keys])):
        labels[name] = list(map(cache(joined_name), values[name], own)) if name in values else own
    if any(key.row_group.id_pattern for key in keys):
        sharing = Counter((key.row_group.axes, key.task, key.metric) for key in keys)
        labels[_ID_PATTERN] = [
            key.row_group.id_pattern * (not key.row_group.axes or sharing[key.row_group.axes, key.task, key.metric] > 1)
            for key in keys
        ]
    return labels


def _picked(labels: LabelsByAxis, names: list[str]) -> Iterable[Labels]:
    """Each cell's labels on these axes."""
    return zip(*(labels[name] for name in names), strict=True) if names else repeat((), len(labels["task"]))


def _contests(
    cells: Mapping[Key, Cell], names: list[Labels], at_column: list[int], at_line: list[int]
) -> list[Contest]:
    """Cells of one task and metric compete within their column or, if the models run across the table, their line."""
    for places in (at_column, at_line):
        found = defaultdict(list)
        for place, name, cell in zip(places, names, cells.values(), strict=True):
            found[place, name].append(cell)
        if any(len(contest) > 1 and metric for (_, (metric, *_)), contest in found.items()):
            return list(found.values())
    return []


def _column_label(axis: str, label: str) -> str:
    """Prefix a number or a boolean with its axis, since `5` or `true` alone says nothing."""
    return f"{axis}={label}" if _BARE_VALUE.fullmatch(label) else label


def column_title(column: Labels) -> str:
    return " · ".join(dict.fromkeys(filter(None, column))) or "score"


def _caption(table: Table) -> str:
    merged = f"Parts are merged over {', '.join(table.splits)}. " if table.splits else ""
    if table.repeats:
        return f"{merged}Means over {', '.join(table.repeats)}, with 95% intervals from their spread."
    return f"{merged}Intervals are 95%, from the standard error or the number of samples."
