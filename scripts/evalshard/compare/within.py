"""Compares the values of one axis, such as the models, within one run."""

import itertools

from msgspec.structs import replace

from evalshard.compare.changes import Pairing, changes, count_tests
from evalshard.compare.records import Comparison
from evalshard.evidence.collect import Collected
from evalshard.manifest.table import Table
from evalshard.report import summary
from evalshard.scores.aggregate import aggregate
from evalshard.scores.cells import Cell, Key
from evalshard.scores.metrics import unmatched
from evalshard.scores.row_groups import RowGroup, group_rows
from evalshard.scores.rows import scores_by_row
from evalshard.scores.sheet import axes_of
from evalshard.support.errors import UserError, suggest

# Without a baseline every pair is compared, and this many values make 190 pairs.
MAX_VALUES = 20


def compare_within(collected: Collected, axis: str, baseline: str | None, table: Table, alpha: float) -> Comparison:
    run = collected.run
    pairs = _pairs(collected, axis, baseline)
    table = replace(
        table,
        repeats=tuple(each for each in table.repeats if each != axis),
        splits=tuple(each for each in table.splits if each != axis),
    )
    # Group the rows as if the axis were repeated, so that groups match across its values. Then set the values apart.
    group_of = group_rows(run.rows.values(), replace(table, repeats=(*table.repeats, axis)))
    for row in run.rows.values():
        if axis in row.axes:
            shared = group_of[row.id]
            group_of[row.id] = RowGroup((*shared.axes, (axis, row.axes[axis])), shared.id_pattern)
    scores = scores_by_row(run, collected.results, samples=True)
    tables: dict[str, dict[Key, Cell]] = {value: {} for pair in pairs for value in pair}
    for key, cell in aggregate(collected, scores, table, group_of).items():
        others = dict(key.row_group.axes)
        if (value := others.pop(axis, None)) in tables:
            tables[value][Key(RowGroup(tuple(others.items()), key.row_group.id_pattern), key.task, key.metric)] = cell
    concurrent = run.plan.purpose != "latency"
    pairings = [Pairing(tables[old], tables[new], (old, new)) for old, new in pairs]
    found = changes(pairings, table, alpha, (concurrent, concurrent))
    status = [] if collected.collection.complete_baseline else [summary.baseline_status(collected.collection)]
    return Comparison(
        old=run.plan.run_id,
        new=run.plan.run_id,
        by=axis,
        alpha=alpha,
        tests=count_tests(found),
        repeats=table.repeats,
        scores=found,
        cautions=[*unmatched(table, scores.values()), *status, *summary.cautions(collected)],
    )


def _pairs(collected: Collected, axis: str, baseline: str | None) -> list[tuple[str, str]]:
    rows = collected.run.rows.values()
    values = list({row.axes[axis]: None for row in rows if axis in row.axes})
    if not values:
        raise UserError(f"--by {axis}: no row has this axis; {suggest(axis, axes_of(rows))}")
    if len(values) == 1:
        raise UserError(f"--by {axis}: every row has {axis}={values[0]}, so there is nothing to compare")
    if baseline is None:
        if len(values) > MAX_VALUES:
            raise UserError(f"--by {axis}: {len(values):,} values are too many to compare in pairs; add --baseline")
        return list(itertools.combinations(values, 2))
    if baseline not in values:
        raise UserError(f"--baseline {baseline}: no row has this {axis}; {suggest(baseline, values)}")
    return [(baseline, value) for value in values if value != baseline]
