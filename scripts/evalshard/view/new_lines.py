"""Works out the cells that the rows of a new checkpoint add to a table, without laying the table out again.

If the rows of `step=500` are like those of the table's last step, their cells are empty copies of that step's cells.
The same goes for any other axis that runs down the table, such as the model.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from evalshard.manifest.rows import Row
from evalshard.scores.averages import average_again
from evalshard.scores.cells import Cell, Key
from evalshard.scores.grid import Grid, Labels
from evalshard.scores.row_groups import RowGroup


class NewCell(NamedTuple):
    key: Key
    cell: Cell
    line: Labels
    # The place of the cell that it copies, whose column and contest it shares.
    original: int


class NewLines:
    def __init__(self, grid: Grid, groups: Collection[RowGroup]) -> None:
        self._grid = grid
        # A new task or metric may change the layout, and so may the second value of an axis. Those are never copied.
        axes = [each for each in grid.down if each not in (*grid.task_axes, "metric")]
        self._last = {axis: grid.values[axis][-1] for axis in axes if len(grid.values.get(axis, ())) > 1}
        # Each axis and value that some row has already.
        self._taken = {pair for row_group in groups for pair in row_group.axes}
        # For each axis, the groups and the places of the cells that have its last value.
        self._groups = {pair[0]: {each for each in groups if pair in each.axes} for pair in self._last.items()}
        self._places = {
            pair[0]: [at for at, (key, *_) in enumerate(grid.cells) if pair in key.row_group.axes]
            for pair in self._last.items()
        }

    def add(self, members: Mapping[RowGroup, list[Row]]) -> tuple[str, list[NewCell]] | None:
        """The axis on which these groups are new, and their cells. None if the table must be laid out again."""
        found = None
        for axis in self._last:
            by_value = defaultdict(list)
            for row_group in members:
                by_value[dict(row_group.axes).get(axis, "")].append(row_group)
            if all(self._repeats_last(axis, value, groups) for value, groups in by_value.items()):
                found = axis, [new for value in by_value for new in self._copies(axis, value, members)]
        self._taken.update(pair for row_group in members for pair in row_group.axes)
        return found

    def _repeats_last(self, axis: str, value: str, groups: list[RowGroup]) -> bool:
        originals = {_with_value(each, axis, self._last[axis]) for each in groups}
        cells = map(self._grid.cells.__getitem__, self._places[axis])
        # The parts of a task that cannot be merged get their cells only once they have scores.
        is_unmerged = any(not cell.parts and key.row_group not in originals for key, cell, _, _ in cells)
        return (axis, value) not in self._taken and originals == self._groups[axis] and not is_unmerged

    def _copies(self, axis: str, value: str, members: Mapping[RowGroup, list[Row]]) -> list[NewCell]:
        grid, found, copy_of = self._grid, [], dict[int, Cell]()
        # An average stands after its parts.
        for place in self._places[axis]:
            key, original, line, _ = grid.cells[place]
            key = replace(key, row_group=_with_value(key.row_group, axis, value))
            if original.parts:
                parts = [each and copy_of[id(each)] for each in original.part_cells]
                unknown = [(task, copy_of[id(each)]) for task, each in original.unknown]
                cell = average_again(replace(original, part_cells=parts, unknown=unknown))
            else:
                rows = members[key.row_group]
                cell = copy_of[id(original)] = Cell(expected=len(rows), members=rows, better=original.better)
            labels = zip(grid.down, grid.lines[line], strict=True)
            own = tuple(value if pair == (axis, self._last[axis]) else pair[1] for pair in labels)
            found.append(NewCell(key, cell, own, place))
        return found


def _with_value(row_group: RowGroup, axis: str, value: str) -> RowGroup:
    return RowGroup(tuple((name, value if name == axis else own) for name, own in row_group.axes), row_group.id_pattern)
