"""The table as plain records, for JSON, CSV and DataFrames."""

from typing import Literal

from msgspec import Struct

from evalshard.scores.cell_text import remarks
from evalshard.scores.cells import Cell, Key, Mark
from evalshard.scores.grid import Grid
from evalshard.scores.model import Better

# A step, a value, and the low and high edge of the band.
Point = tuple[float, float | None, float | None, float | None]


class CellRecord(Struct, kw_only=True, gc=False):
    """One cell. `low` and `high` are its 95% interval, and `rows` of `expected` contributed. None is unknown."""

    row: str
    task: str
    metric: str
    value: float | None
    stderr: float | None
    low: float | None
    high: float | None
    n: int | None
    planned: int | None
    rows: int
    expected: int
    complete: bool
    is_average: bool
    better: Better
    # `tied` cannot be told from the best.
    mark: Mark
    remarks: str
    axes: dict[str, str]


class CurveRecord(Struct, kw_only=True):
    """A score against the table's `x`."""

    row: str
    axes: dict[str, str]
    task: str
    metric: str
    points: list[Point]


class TableRecord(Struct, kw_only=True):
    """What `evalshard scores RUN --format json` prints."""

    schema: Literal["evalshard_table_v1"] = "evalshard_table_v1"
    provisional: bool
    cautions: list[str]
    cells: list[CellRecord]
    x: str
    curves: list[CurveRecord]


# The columns of a cell in a CSV file or a DataFrame. The axes follow them.
COLUMNS = CellRecord.__struct_fields__[:-1]


def cell_record(key: Key, cell: Cell) -> CellRecord:
    low, high = cell.interval or (None, None)
    return CellRecord(
        row=key.row_group.id_pattern,
        task=key.task,
        metric=key.metric,
        value=cell.value,
        stderr=cell.stderr,
        low=low,
        high=high,
        n=cell.n,
        planned=cell.planned,
        rows=len(cell.scored),
        expected=cell.expected,
        complete=cell.complete,
        is_average=bool(cell.parts),
        better=cell.better,
        mark=cell.mark,
        remarks="; ".join(remarks(cell)),
        axes=dict(key.row_group.axes),
    )


def _point(step: float, cell: Cell) -> Point:
    low, high = cell.interval or (None, None)
    return step, cell.value, low, high


def table_record(grid: Grid) -> TableRecord:
    curves = [
        CurveRecord(
            row=key.row_group.id_pattern,
            axes=dict(key.row_group.axes),
            task=key.task,
            metric=key.metric,
            points=[_point(step, cell) for step, cell in points],
        )
        for key, points in grid.curves
    ]
    cells = [cell_record(key, cell) for key, cell, _, _ in grid.cells]
    return TableRecord(provisional=bool(grid.provisional), cautions=grid.cautions, cells=cells, x=grid.x, curves=curves)


SCHEMAS = {"table": TableRecord}
