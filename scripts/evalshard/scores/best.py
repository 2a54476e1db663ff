"""Marks the best of the cells that compete, and those that cannot be told from it."""

from collections.abc import Sequence
from operator import attrgetter

from evalshard.scores import significance
from evalshard.scores.cells import Cell, Mark
from evalshard.scores.intervals import ALPHA


def mark_best(contest: Sequence[Cell]) -> Cell | None:
    """Mark every cell. Returns the one that the others were held against, if there is one."""
    for cell in contest:
        cell.mark = ""
    cells = [cell for cell in contest if cell.may_win]
    if len(cells) < 2 or cells[0].better == "neither":
        return None
    best = (max if cells[0].better == "higher" else min)(cells, key=attrgetter("value"))
    # Cells with the same numbers get the same answer, unless their repeats or samples can be paired with the best's.
    can_pair = bool(best.repeats) or any(score.samples for _, score in best.scored)
    known: dict[object, Mark] = {}
    for cell in cells:
        if can_pair or cell.is_stopped_early or best.is_stopped_early:
            cell.mark = mark_of(cell, best, contest)
        else:
            numbers = (cell.value, cell.stderr, cell.n, cell.freedom, cell.bounds, cell.rate)
            if (mark := known.get(numbers)) is None:
                mark = known[numbers] = mark_of(cell, best, contest)
            cell.mark = mark
    return best


def mark_of(cell: Cell, best: Cell, contest: Sequence[Cell]) -> Mark:
    """The mark of a cell that may win."""
    # Corrected for the number of rivals, so that the one that is truly best is marked in at least 95% of tables.
    # Incomplete rivals count too, so that a mark does not change just because another cell has finished.
    alpha = ALPHA / (len(contest) - 1)
    if not significance.difference(best.value or 0, cell.value or 0):
        return "best"
    if cell.is_stopped_early or best.is_stopped_early:
        from evalshard.scores.early_stop import change_bounds

        bounds = change_bounds(cell, best, alpha, same_run=True)
        return "tied" if bounds and bounds[0] <= 0 <= bounds[1] else ""
    found = significance.compare_cells(cell, best)
    return "tied" if found and not found.test.is_significant(alpha) else ""
