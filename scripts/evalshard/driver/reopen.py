"""Decides which rows run again: on resume by itself, or because a person asks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set

from evalshard.evidence import changed_code
from evalshard.evidence.audit import Audit, audit
from evalshard.evidence.shard_results import publish_shard, withdraw
from evalshard.evidence.verify import restore_files
from evalshard.manifest.graph import matching, producers_first
from evalshard.model.collection import Problem
from evalshard.model.receipts import RowsBlocked, RowsReopened, RowsRetried
from evalshard.placement.planner import DEPENDENCY_BLOCKED
from evalshard.state.run import UNPLACED, Run
from evalshard.support.errors import UserError, abbreviate, say, suggest


def restore(run: Run, earlier: Audit | None = None) -> Audit:
    """Restore every lost file of which a copy survives, and audit the run."""
    found = audit(run, earlier)
    by_attempt = defaultdict(list)
    for problem in found.evidence:
        for attempt in set(map(run.history.accepted_attempt.get, problem.row_ids)):
            by_attempt[attempt].append(problem)
    if sum(restore_files(run, attempt, problems) for attempt, problems in by_attempt.items() if attempt):
        found = audit(run)
    if found.published:
        paths = [problem.path for problems in found.published.values() for problem in problems]
        say(f"restoring from the attempts: {abbreviate(paths)}")
        for shard_id in found.published:
            publish_shard(run, shard_id)
        found = audit(run)
    return found


def reconcile(run: Run, found: Audit) -> None:
    """Reopen rows whose evidence is gone and rows that were blocked, and withdraw the markers of open shards."""
    history = run.history
    gone = _gone(run, found)
    if lost := lost_rows(run, found):
        say(f"running again, because evidence is missing ({found.evidence[0].path}): {abbreviate(lost)}")
    _record(run, RowsReopened, _with_blocked(run, lost), gone, "its evidence is missing, or it was blocked")
    withdraw(run, [shard_id for shard_id in run.shards if shard_id not in history.published])


def _gone(run: Run, found: Audit) -> set[str]:
    changed = {row_id for problem in found.evidence if problem.kind != "missing" for row_id in problem.row_ids}
    return _named(run, found.evidence) - changed


def lost_rows(run: Run, found: Audit) -> list[str]:
    """The rows that must run again, because the evidence of their result is gone."""
    return sorted(
        each for each in _gone(run, found) if each in run.history.accepted_attempt and each not in found.results
    )


def _with_blocked(run: Run, lost: Collection[str]) -> set[str]:
    """The lost rows, and the blocked ones that may get further this time."""
    history, again, waiting = run.history, set(lost), set()
    unplaced = {row_id: override.detail for override in run.plan.blocked for row_id in override.row_ids}
    for row_id, override in history.overrides.items():
        if row_id in unplaced:
            if unplaced[row_id] != override.detail:
                again.add(row_id)
        elif override.blocker_category == DEPENDENCY_BLOCKED:
            waiting.add(row_id)
        elif override.outcome == "blocked":
            again.add(row_id)
    for row_id in filter(waiting.__contains__, producers_first(list(run.rows.values()))):
        if all(each in again or history.outcome(each) in (None, "passed") for each in run.rows[row_id].must_pass):
            again.add(row_id)
    # A row that is summing up others was sent without the blocked ones, so those wait for a later command.
    summing_up = (row for row in run.rows.values() if row.after and history.live_attempt_of(row.id))
    return again.difference(*(row.after for row in summing_up)).union(lost)


def retry(run: Run, patterns: Sequence[str], reason: str) -> list[str]:
    """Record a new attempt for the named rows, or for all that did not pass. Returns their IDs."""
    found, row_ids = restore(run), list(run.rows)
    damaged = _named(run, found.evidence)
    failed = {row_id for row_id in row_ids if run.history.outcome(row_id) in ("failed", "blocked")}
    eligible = failed | {row_id for row_id in damaged if row_id not in found.results}
    eligible |= changed_code.unverified_rows(run, found.results).keys()
    chosen = set() if patterns else eligible
    for pattern in patterns:
        named = matching(run.rows, pattern)
        if not named:
            raise UserError(f"{run.layout.root} has no row {pattern}; {suggest(pattern, run.rows)}")
        if not eligible.intersection(named):
            if run.history.outcome(named[0]) == "skipped":
                raise UserError(f"row {named[0]} was skipped; to run such rows, give snakemake run_skipped=true")
            state = "passed" if run.history.outcome(named[0]) else "has not finished"
            raise UserError(f"row {named[0]} {state}; only a row that ended without passing can be retried")
        chosen |= eligible.intersection(named)
    if not chosen:
        raise UserError(f"nothing to retry in {run.layout.root}: no row has failed or is blocked")
    require_no_summary_running(run, chosen)
    closed = {row_id for row_id in row_ids if run.history.outcome(row_id)}
    _record(run, RowsRetried, chosen, damaged & chosen, reason)
    reopened = [row_id for row_id in row_ids if row_id in closed and not run.history.outcome(row_id)]
    withdraw(run, run.by_shard(reopened))
    return reopened


def reopen_skipped(run: Run, row_ids: Collection[str], reason: str) -> None:
    """Reopen rows that `decide` has skipped, and the rows that sum them up."""
    again = _with_consumers(run, row_ids)
    _record(run, RowsReopened, again, (), reason)
    withdraw(run, run.by_shard(again))


def require_no_summary_running(run: Run, row_ids: Set[str]) -> None:
    """Refuse to reopen rows now, since a row that was sent to sum them up would miss their results."""
    for row in run.rows.values():
        if row.after and run.history.live_attempt_of(row.id) and not row_ids.isdisjoint(row.after):
            raise UserError(f"row {row.id} is summing up those rows now; let the run finish, and then retry")


def _with_consumers(run: Run, row_ids: Collection[str]) -> set[str]:
    """These rows and all that read their files or sum them up. Those run again too, since the files may differ."""
    again = set(row_ids)
    if not again or again.isdisjoint(run.consumers):
        return again
    for row_id in producers_first(list(run.rows.values())):
        if row_id not in run.history.accepted_attempt or not (row := run.rows[row_id]).depends_on:
            continue
        if not again.isdisjoint(row.summed_up) or any(producer in again for producer, _ in row.inputs):
            again.add(row_id)
    return again


def _named(run: Run, problems: Iterable[Problem]) -> set[str]:
    named = {row_id for problem in problems for row_id in problem.row_ids}
    return {row_id for row_id in named if row_id in run.rows or row_id in run.all_rows.former}


def _record(run: Run, kind: type[RowsReopened], row_ids: Collection[str], voided: Collection[str], reason: str) -> None:
    again, void = run.by_shard(sorted(_with_consumers(run, row_ids))), run.by_shard(sorted(voided))
    receipts = [
        kind(shard_id=each, row_ids=again.get(each, ()), voided=void.get(each, ()), reason=reason)
        for each in sorted({*again, *void})
    ]
    if receipts:
        run.ledger.append(*receipts, durable=True)


def publish_unplaced(run: Run) -> None:
    """Record and publish the outcome of rows that no pool can take, since no job will."""
    history = run.history
    earlier = history.published.get(UNPLACED)
    if run.open_rows(UNPLACED):
        row_ids = run.members(UNPLACED)
        run.ledger.append(RowsBlocked(shard_id=UNPLACED, row_ids=row_ids, overrides=run.plan.blocked))
    if (earlier.row_ids if earlier else ()) != run.members(UNPLACED):
        publish_shard(run, UNPLACED)
