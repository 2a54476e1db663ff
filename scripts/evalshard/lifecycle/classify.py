"""Gives a verified result its failure class, from the manifest's kind, the error that ended it and its scores."""

import math

from evalshard.manifest_kinds import kind_named
from evalshard.model.outcomes import OutcomeOverride, failed
from evalshard.scores.model import Unfinished, Unreadable
from evalshard.scores.rows import RowFiles, scores_count
from evalshard.support.errors import abbreviate
from evalshard.worker import last_error
from evalshard.worker.outcomes import signal_name


def classify_result(row: RowFiles) -> OutcomeOverride | None:
    """The row's override, or None if it passed."""
    # The first classifier that returns an override decides.
    for classify in (_by_kind, _by_last_error, _by_score_files, _by_lack_of_evidence, _timed_out):
        if override := classify(row):
            return override
    result = row.result
    if result.outcome == "passed":
        return None
    return OutcomeOverride(
        row_ids=(result.row_id,),
        outcome=result.outcome,
        failure_class=result.failure_class,
        blocker_category="environment_blocked" if result.outcome == "blocked" else "",
        detail=result.detail,
    )


def _by_kind(row: RowFiles) -> OutcomeOverride | None:
    return kind_named(row.run.plan.manifest_kind).classify(row.run, row.result, row.folder)


def _by_last_error(row: RowFiles) -> OutcomeOverride | None:
    run, result = row.run, row.result
    # The worker sees only the exit code, so it gives this class to any command that failed by itself.
    if result.failure_class != "agent_behavior":
        return None
    cause = last_error.recognise(last_error.read(row.folder), calls_provider=bool(run.rows[result.row_id].provider))
    return failed(result.row_id, cause.failure_class, f"{result.detail}: {cause.detail}") if cause else None


def _by_score_files(row: RowFiles) -> OutcomeOverride | None:
    """Fail a row that exited 0 if its scores are unreadable.

    A row that already failed keeps its cause, unless its harness reports that it never finished.
    """
    error = row.read() if scores_count(row.result) else None
    if isinstance(error, Unreadable if row.result.outcome == "passed" else Unfinished):
        return failed(row.result.row_id, "harness", row.run.masked(f"scores: {error}"))
    return None


def _by_lack_of_evidence(row: RowFiles) -> OutcomeOverride | None:
    """A failure is a result only if the row shows that it measured something."""
    run, result = row.run, row.result
    if result.failure_class != "agent_behavior" or not run.plan.failures_need_evidence:
        return None
    if kind_named(run.plan.manifest_kind).judges_failures:
        return None
    # A command that a signal ended never finished, so any scores that it left may be partial.
    if result.exit_code is None or signal_name(result.exit_code):
        return failed(result.row_id, "harness", result.detail)
    if any(not math.isnan(each.value) for each in row.measured().scores):
        return None
    return failed(result.row_id, "harness", f"{result.detail}, and it left no scores")


def _timed_out(row: RowFiles) -> OutcomeOverride | None:
    """Name the score files of a row that timed out, since it may have hung after its work was done."""
    run, result = row.run, row.result
    if result.failure_class != "timeout" or not (names := row.names_with_scores()):
        return None
    detail = f"{result.detail}; it had written {abbreviate(names)}, whose scores do not count"
    return failed(result.row_id, "timeout", run.masked(detail))
