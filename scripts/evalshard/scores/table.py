"""The one table of a run's scores. The terminal, the reports, `evalshard.load` and the exports all show it."""

from collections.abc import Iterable, Mapping

from evalshard.evidence.collect import Collected
from evalshard.manifest.table import Table
from evalshard.scores.aggregate import RowStates, aggregate
from evalshard.scores.averages import averages, task_axes
from evalshard.scores.best import mark_best
from evalshard.scores.cells import Cell, Key, table_of
from evalshard.scores.curves import step_cautions
from evalshard.scores.grid import Grid, lay_out
from evalshard.scores.kept import scores_of_results
from evalshard.scores.left_out import left_out_notes
from evalshard.scores.metrics import unmatched
from evalshard.scores.model import Score
from evalshard.scores.sheet import axes_of
from evalshard.support.errors import abbreviate

# The state of a row that may still add to the table.
PENDING = "pending"


def verified_table(collected: Collected) -> tuple[dict[str, list[Score]], Grid]:
    """The scores of each verified row, and their table."""
    measured = scores_of_results(collected.run, collected.results)
    return measured.scores, score_table(collected, measured.scores, measured.left_out.values())


def score_table(rows: RowStates, scores: Mapping[str, list[Score]], left_out: Iterable[list[str]] = ()) -> Grid:
    """`left_out` has, for each row, the keys and files that gave no score."""
    table = table_of(rows.run.plan)
    grid = arrange(aggregate(rows, scores, table), table, axes_of(rows.run.rows.values()))
    grid.cautions.extend(unmatched(table, scores.values()))
    grid.cautions += left_out_notes(name for own in left_out for name in own)
    if pending := list(rows.states.values()).count(PENDING):
        total = len(rows.run.rows)
        grid.provisional = f"Provisional: {total - pending:,} of {total:,} rows have ended."
    elif rows.run.history.live_attempts():
        grid.provisional = "Provisional: every row has ended, but not all are verified."
    return grid


def arrange(cells: Mapping[Key, Cell], table: Table, axes: list[str]) -> Grid:
    """Add the averages, lay the cells out and mark the best. `axes` are in the manifest's order."""
    choosing = task_axes(cells)
    means, cautions = averages(cells, table, choosing)
    errors = dict.fromkeys(cell.error for cell in cells.values() if cell.error)
    cells = {**cells, **means}
    grid = lay_out(cells, table, axes, choosing)
    grid.best = list(map(mark_best, grid.contests))
    unplaced = step_cautions(table.x, grid.values.get(table.x, ()))
    grid.cautions += [*([f"Error: {abbreviate(errors, 3)}."] if errors else []), *cautions, *unplaced]
    return grid
