"""Compares two runs, after verifying both."""

from collections.abc import Iterator
from pathlib import Path

from evalshard.compare.changes import Pairing, changes, count_tests
from evalshard.compare.records import Comparison
from evalshard.evidence.collect import Collected
from evalshard.evidence.identities import changed_rows
from evalshard.gates import catalog
from evalshard.manifest.table import Table
from evalshard.model import snapshot
from evalshard.report import summary
from evalshard.scores.aggregate import aggregate
from evalshard.scores.cells import table_of
from evalshard.scores.metrics import unmatched
from evalshard.scores.row_groups import group_rows
from evalshard.scores.rows import scores_by_row
from evalshard.scores.standing import check
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.errors import UserError


def verified(name: str) -> Collected:
    """Open and verify a run, given its folder or its published name."""
    path = Path(name).expanduser()
    collected = check(Run.open(path if path.is_dir() or "/" in name else catalog.resolve(name)))
    if problems := collected.collection.problems:
        raise UserError(
            f"the evidence of {name} was rejected ({summary.describe(problems[0])}), so its scores cannot be trusted; "
            f"`evalshard check` lists every problem"
        )
    return collected


def shared_table(old: Collected, new: Collected) -> Table:
    """The table that sums up both runs: the new one's, or the old one's if the new one has none."""
    return table_of(old.run.plan if table_of(new.run.plan) == Table() else new.run.plan)


def compare(old: Collected, new: Collected, table: Table, alpha: float) -> Comparison:
    before, after = old.run, new.run
    # Group both runs' rows together, so that a row belongs to the same cell in both.
    group_of = group_rows((before.rows | after.rows).values(), table)
    read = [scores_by_row(each.run, each.results, samples=True) for each in (old, new)]
    unmatched_globs = list(unmatched(table, [*read[0].values(), *read[1].values()]))
    cells = aggregate(old, read[0], table, group_of), aggregate(new, read[1], table, group_of)
    if unmatched_globs and table.metrics and not any(key.metric for each in cells for key in each):
        raise UserError(unmatched_globs[0])
    concurrent = (before.plan.purpose != "latency", after.plan.purpose != "latency")
    scores = changes([Pairing(*cells)], table, alpha, concurrent)
    shared = [row_id for row_id in after.rows if row_id in before.rows]
    was, now = summary.identities(before), summary.identities(after)
    listings = [files.read(run.layout.code_listing, snapshot.Listing) for run in (before, after)]
    return Comparison(
        old=before.plan.run_id,
        new=after.plan.run_id,
        alpha=alpha,
        tests=count_tests(scores),
        repeats=table.repeats,
        scores=scores,
        outcomes={
            each: (old.states[each], new.states[each]) for each in shared if old.states[each] != new.states[each]
        },
        identities={
            name: (was.get(name, ""), now.get(name, "")) for name in was | now if was.get(name) != now.get(name)
        },
        only_old=[row_id for row_id in before.rows if row_id not in after.rows],
        only_new=[row_id for row_id in after.rows if row_id not in before.rows],
        changed_commands=[each for each in shared if before.rows[each].argv != after.rows[each].argv],
        changed_rows=changed_rows(before, after),
        changed_files=list(snapshot.differences(*listings)),
        cautions=[*unmatched_globs, *_cautions(old, new)],
    )


def _cautions(old: Collected, new: Collected) -> Iterator[str]:
    if old.run.plan.run_uid == new.run.plan.run_uid:
        yield "OLD and NEW are the same run."
    for name, each in (("OLD", old), ("NEW", new)):
        if not each.collection.complete_baseline:
            yield f"{name}: {summary.baseline_status(each.collection)}"
        yield from (f"{name}: {caution}" for caution in summary.cautions(each))
