"""Finds the rows that have passed inside jobs which are still going, so that `reuse` need not wait for those."""

from msgspec.structs import replace

from evalshard.evidence import changed_code
from evalshard.evidence.verify import VerifiedResult, compare_folder, expected_files, readable_results
from evalshard.lifecycle.classify import classify_result
from evalshard.lifecycle.inputs import InputGuard
from evalshard.lifecycle.seen_inputs import known_inputs
from evalshard.model.identity import Conditions
from evalshard.scores.rows import RowFiles
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.worker import evidence


def accept_passed_rows(run: Run) -> dict[str, VerifiedResult]:
    """Verify them and count them as accepted, in memory only. The run's own driver still closes its attempts."""
    found = {}
    for attempt in run.history.live_attempts():
        passed = _passed(run, attempt)
        unverified = changed_code.in_attempt(run, attempt, passed, None)
        inputs = known_inputs(run, attempt)
        for row_id in passed.keys() - unverified.keys():
            if (seen := inputs.get(row_id, {})) is not None:
                found[row_id] = passed[row_id]
                run.history.accepted_attempt[row_id] = attempt
                attempt.conditions[row_id] = replace(attempt.opened.conditions or Conditions(), inputs=seen)
    return found


def _passed(run: Run, attempt: Attempt) -> dict[str, VerifiedResult]:
    layout, found, own, inputs = run.layout, {}, set(attempt.current_row_ids), InputGuard(run)
    journal = files.read_if_there(layout.attempt(*attempt.key) / evidence.JOURNAL) or b""
    for result, raw in readable_results(journal) if attempt.opened.conditions else ():
        if result.row_id not in own or files.digest(result.command) != attempt.opened.command_sha256[result.row_id]:
            continue
        folder = layout.attempt_rows(*attempt.key) / result.row_id
        expected = expected_files(result, raw)
        inodes, problems = compare_folder(str(layout.root), layout.relative(folder), result.row_id, expected)
        row_files = RowFiles(run, result, str(folder), samples=False)
        if not (problems or classify_result(row_files) or inputs.input_change_reason(result)):
            found[result.row_id] = VerifiedResult(result, raw, inodes)
    return found
