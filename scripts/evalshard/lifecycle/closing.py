"""Closes an attempt: seals it, verifies it, and decides which of its rows are finished and which go again."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from evalshard.backends.base import Status
from evalshard.evidence import changed_code
from evalshard.evidence.verify import Findings, VerifiedResult, restore_files, verify_attempt
from evalshard.lifecycle import retries as retry_rules
from evalshard.lifecycle.classify import classify_result
from evalshard.model.collection import Problem
from evalshard.model.identity import EITHER
from evalshard.model.outcomes import FailureClass, OutcomeOverride, RowResult, failed
from evalshard.model.receipts import AttemptClosed
from evalshard.model.spec import Spec
from evalshard.scores import kept
from evalshard.scores.rows import RowFiles
from evalshard.state.history import Attempt
from evalshard.state.journal import Journal
from evalshard.state.run import Run
from evalshard.state.usage import last_alive_at
from evalshard.support import files
from evalshard.worker import evidence
from evalshard.worker.outcomes import CANCELLED

# Causes of a stop that no row is blamed for: a person asked, or the rows go to another job.
USER, MOVED = "user", "moved"
ENVIRONMENT_BLOCKED = "environment_blocked"
AUTOMATIC_RETRIES = 1


class Closing(NamedTuple):
    receipt: AttemptClosed
    results: dict[str, VerifiedResult]
    # Whether files that the worker recorded are missing. On a slow file system they may still appear.
    lacks_files: bool


def seal(run: Run, attempt: Attempt, reason: str) -> dict[str, str]:
    """Return the digests of the marker and the journal. If the worker left no marker, write one that says so."""
    layout, folder = run.layout, run.layout.attempt(*attempt.key)
    journal, marker = folder / evidence.JOURNAL, folder / evidence.MARKER
    if not files.read_if_there(marker):
        folder.mkdir(parents=True, exist_ok=True)
        # Create the journal. A worker starts only where there is none, so one that arrives late runs nothing.
        os.close(os.open(journal, os.O_CREAT, 0o666))
        marker, spec = layout.driver_marker(*attempt.key), layout.spec(*attempt.key)
        identity = msgspec.to_builtins(files.read(spec, Spec).identity) | {"spec_sha256": evidence.file_sha256(spec)}
        files.write(
            marker, evidence.marker(identity, journal.read_bytes(), "driver", f"no marker from the worker: {reason}")
        )
    return {
        layout.relative(path): evidence.file_sha256(path) if path.exists() else "absent" for path in (marker, journal)
    }


def close_attempt(
    run: Run,
    attempt: Attempt,
    status: Status,
    *,
    retries: int = AUTOMATIC_RETRIES,
    input_changes: Callable[[Sequence[RowResult]], dict[str, str]] | None = None,
    image_that_ran: str = "",
) -> Closing:
    cause, reason = (attempt.stop.cause, attempt.stop.reason) if attempt.stop else (status.cause, status.reason)
    sealed = seal(run, attempt, reason)
    found = verify_attempt(run, attempt, sealed)
    if restore_files(run, attempt, found.problems):
        found = verify_attempt(run, attempt, sealed)
    all_row_ids, own = attempt.row_ids, set(attempt.row_ids)
    problems = tuple(_rejections(found, all_row_ids))
    rejected = {row_id: problem for problem in problems for row_id in problem.row_ids if row_id in own}
    overrides = [
        failed(row_id, "harness", f"evidence rejected: {each.path} {each.detail}") for row_id, each in rejected.items()
    ]
    intact = {row_id: verified for row_id, verified in found.results.items() if row_id not in rejected}
    # A row that was cancelled has no result, unless it finished first. It gets its outcome from the history.
    cancelled = run.history.cancelled.intersection(own)
    intact = {
        row_id: each for row_id, each in intact.items() if row_id not in cancelled or each.result.detail != CANCELLED
    }
    folder = run.layout.attempt_rows(*attempt.key)
    row_files = {row_id: RowFiles(run, each.result, f"{folder}/{row_id}") for row_id, each in intact.items()}
    classified = {each.row_ids[0]: each for each in _classifications(row_files, input_changes)}
    # Set aside the results of rows that will run again. Such a result counts only once no retry is left.
    grounds, set_aside = {}, {}
    for row_id, override in classified.items():
        if intact[row_id].result.failure_class == "infrastructure" and cause in (USER, MOVED, "preemption"):
            set_aside[row_id] = override.detail  # The end of its job killed it.
        elif (
            override.outcome == "failed"
            and row_id not in cancelled
            and (why := retry_rules.grounds(run, row_id, override.failure_class, override.detail, retries))
        ):
            grounds[row_id], set_aside[row_id] = why, override.detail
        else:
            overrides.append(replace(override, detail=retry_rules.with_hint(override.failure_class, override.detail)))
    results = {row_id: verified for row_id, verified in intact.items() if row_id not in set_aside}
    unfinished = [row_id for row_id in all_row_ids if row_id not in results and row_id not in rejected]
    interrupted = [row_id for row_id in unfinished if row_id not in grounds and row_id not in cancelled]
    at_fault = _at_fault(run, attempt, interrupted, found, cause)
    missing = [problem for problem in found.problems if problem.kind == "missing"]
    if missing:
        reason = f"{missing[0].path} {missing[0].detail}"
    elif found.marker and found.marker.ending == "finished":
        reason = next(iter(set_aside.values()), "it left rows out, for lack of wall time or after repeated failures")
    if cause in ("", "infrastructure", "preemption", "timeout"):
        failure_class = cause or "infrastructure"
        may_spare = retries and len(at_fault) > 1 and not (found.results or _started(run, attempt, at_fault))
        for row_id in at_fault:
            if may_spare and retry_rules.is_spared(run, row_id, failure_class, reason):
                grounds[row_id] = retry_rules.UNSTARTED
            elif why := retry_rules.grounds(run, row_id, failure_class, reason, retries):
                grounds[row_id] = why
    overrides += _losses(sorted({*at_fault} - {*grounds}), cause, reason)
    state = "failed" if unfinished or overrides else "succeeded"
    if not all_row_ids:
        state = "stopped"
    elif not unfinished:
        cause, reason = "", ""
    elif cause in (USER, MOVED):
        state = "stopped"
    elif cancelled.issuperset(unfinished):
        state, cause, reason = "stopped", USER, f"a row of it was {CANCELLED}"
    elif at_fault:
        cause = cause or "infrastructure"
    elif grounds:
        cause = cause or classified[next(iter(grounds))].failure_class
    receipt = attempt.receipt(
        AttemptClosed,
        state=state,
        verdict="rejected" if problems else "accepted",
        cause=cause,
        reason=reason,
        exit_code=status.exit_code if status.exit_code is not None or not found.marker else found.marker.exit_code,
        last_alive_at=last_alive_at(run.layout.attempt(*attempt.key)) if unfinished else "",
        files=sealed,
        image_digest=EITHER.join(dict.fromkeys(filter(None, (attempt.opened.image_digest, image_that_ran)))),
        accepted=tuple(results),
        retrying=tuple(grounds),
        retry_grounds=grounds,
        voided=tuple({row_id: None for problem in missing for row_id in problem.row_ids}),
        unverified=changed_code.in_attempt(run, attempt, results, found.marker),
        overrides=merge(overrides),
        scores_sha256=kept.keep(run, attempt, {row_id: row_files[row_id] for row_id in results}, overrides),
        problems=problems,
    )
    return Closing(receipt, results, bool(missing))


def _rejections(found: Findings, all_row_ids: tuple[str, ...]) -> Iterator[Problem]:
    """The problems that reject rows. A result for a row that the attempt was not given rejects all of its rows.

    A missing file is not among them: it only leaves its row unfinished.
    """
    own = set(all_row_ids)
    for problem in found.problems:
        if problem.kind != "missing":
            foreign = own.isdisjoint(problem.row_ids)
            yield replace(problem, row_ids=problem.row_ids + all_row_ids) if foreign else problem


def _classifications(
    row_files: dict[str, RowFiles], input_changes: Callable[[Sequence[RowResult]], dict[str, str]] | None
) -> Iterator[OutcomeOverride]:
    changed = input_changes([row.result for row in row_files.values()]) if input_changes else {}
    for row_id, row in row_files.items():
        if why := changed.get(row_id):
            yield from _losses([row_id], "blocked", why)
        elif override := classify_result(row):
            yield override


def _at_fault(run: Run, attempt: Attempt, unfinished: list[str], found: Findings, cause: str) -> list[str]:
    """The unfinished rows that lose a retry or fail because of this ending. The others are simply sent again."""
    if cause in (USER, MOVED) or not unfinished:
        return []
    if cause in ("cancelled", "blocked"):
        return unfinished
    if cause == "timeout" and found.results:
        return []  # Earlier rows used the wall time up.
    started = _started(run, attempt, unfinished)
    if started or found.results:
        return started
    # No row got anywhere, so blame them all, or the job would be sent again for ever. But a row that has a folder and
    # never started was being moved when its driver died, unless the worker crashed while preparing it.
    if found.marker and found.marker.ending == "crashed":
        return unfinished
    folder = run.layout.attempt_rows(*attempt.key)
    return [row_id for row_id in unfinished if not (folder / row_id).exists()]


def _started(run: Run, attempt: Attempt, row_ids: list[str]) -> list[str]:
    journal = Journal(run.layout.attempt(*attempt.key)).refresh()
    return [row_id for row_id in row_ids if row_id in journal.running or row_id in journal.outcomes]


def _losses(row_ids: list[str], cause: str, reason: str) -> Iterator[OutcomeOverride]:
    classes: dict[str, FailureClass] = {"preemption": "preemption", "timeout": "timeout"}
    if row_ids and cause == "blocked":
        yield OutcomeOverride(
            row_ids=tuple(row_ids), outcome="blocked", blocker_category=ENVIRONMENT_BLOCKED, detail=reason
        )
    elif row_ids:
        failure_class = classes.get(cause, "infrastructure")
        detail = retry_rules.with_hint(failure_class, reason)
        yield OutcomeOverride(row_ids=tuple(row_ids), outcome="failed", failure_class=failure_class, detail=detail)


def merge(overrides: Iterable[OutcomeOverride]) -> tuple[OutcomeOverride, ...]:
    alike: dict[OutcomeOverride, list[str]] = defaultdict(list)
    for override in overrides:
        alike[replace(override, row_ids=())] += override.row_ids
    return tuple(replace(override, row_ids=tuple(row_ids)) for override, row_ids in alike.items())
