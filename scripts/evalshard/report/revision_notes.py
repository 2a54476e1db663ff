"""What the terminal and the reports say of a run's revisions, and of which rows ran which code."""

from collections.abc import Iterator

from evalshard.model.plan import Code
from evalshard.state.run import Run
from evalshard.support.errors import abbreviate, count

MOST_REVISIONS = 20


def cautions(run: Run) -> Iterator[str]:
    by_code = run.rows_by_code() if run.plan.later_code else {}
    for number, row_ids in by_code.items():
        code = run.plan.later_code.get(number, run.plan.code)
        yield f"{abbreviate(row_ids)} ran the code of revision {number} ({_name(code)})."
    for receipt in run.history.revisions:
        if redo := receipt.redo:
            across = f" across a code change ({abbreviate(redo.code_changes)})" if redo.code_changes else ""
            yield f"Revision {receipt.number} redid {abbreviate(redo.row_ids)}{across}. Reason: {redo.reason}"


def mixed_code(run: Run) -> str:
    """One sentence if the run's rows did not all run the same code; otherwise empty."""
    codes = [run.plan.later_code.get(number, run.plan.code) for number in {each.code for each in run.plan.shards}]
    reuse = run.plan.reuse
    is_mixed = len({code.snapshot_sha256 or code.listing_sha256 for code in codes}) > 1
    if is_mixed or (reuse and reuse.row_ids and reuse.code_changes):
        return f"These rows did not all run the same code. {run.layout.html} says which ran which."
    return ""


def _name(code: Code) -> str:
    commit = f"commit {code.commit[:12]}{' with uncommitted changes' * code.dirty}" if code.commit else ""
    return ", ".join(
        filter(None, [commit, f"snapshot {code.snapshot_sha256[:12]}" if code.snapshot_sha256 else "in place"])
    )


def notes(run: Run) -> Iterator[str]:
    revisions = run.history.revisions
    if len(revisions) > MOST_REVISIONS:
        yield f"The run has {len(revisions):,} revisions. ops/revisions/ has them all; these are the last."
    for each in revisions[-MOST_REVISIONS:]:
        parts = [f"added {count(each.added, 'row')}"] if each.added else []
        listed = {"brought back": each.returned, "removed": each.removed, "ran again": each.restarted}
        parts += (f"{words} {abbreviate(row_ids)}" for words, row_ids in listed.items() if row_ids)
        yield f"Revision {each.number}, at {each.at}: {'; '.join(parts) or 'the manifest was edited'}."


def identities(run: Run) -> dict[str, str]:
    found = {"Revision": str(run.plan.revision)} if run.plan.revision else {}
    return found | {f"Snapshot of revision {n}": code.snapshot_sha256 for n, code in run.plan.later_code.items()}
