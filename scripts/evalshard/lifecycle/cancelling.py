"""Takes the rows that `evalshard stop RUN ROW...` has cancelled, or `decide` has skipped, out of their jobs.

The history gives their outcome.
"""

from collections import defaultdict
from collections.abc import Iterable

from evalshard.lifecycle.closing import USER
from evalshard.lifecycle.rebalance import take_unstarted
from evalshard.lifecycle.tracker import TrackedJob, Tracker
from evalshard.state.decisions import SKIPPED
from evalshard.support import files
from evalshard.worker.outcomes import CANCELLED, CANCELS


def cancel(tracker: Tracker, row_ids: Iterable[str]) -> None:
    """End those of the rows that are in this pool's jobs. May be repeated."""
    history, jobs = tracker.run.history, {each.attempt: each for each in tracker.jobs.values()}
    by_job = defaultdict(list)
    for row_id in row_ids:
        if (attempts := history.attempts_of.get(row_id)) and attempts[-1] in jobs:
            by_job[jobs[attempts[-1]]].append(row_id)
    for tracked, own in by_job.items():
        outcomes = tracked.journal.refresh().outcomes
        unfinished = [each for each in own if each not in outcomes]
        if not unfinished or tracked.attempt.stop or tracked.phase == "ended":
            continue
        is_skip = history.decisions.skipping.issuperset(unfinished)
        if history.cancelled.issuperset(tracked.attempt.row_ids):
            tracker.record_stop(tracked, USER, SKIPPED if is_skip else f"its rows were {CANCELLED}")
        elif tracked.job.spec.gives_up_rows:
            _take_out(tracker, tracked, unfinished, SKIPPED if is_skip else CANCELLED)
        elif not is_skip:
            # Its worker cannot be told. Its other unfinished rows go again, without using a retry.
            tracker.record_stop(tracked, USER, f"a row of it was {CANCELLED}")


def _take_out(tracker: Tracker, tracked: TrackedJob, row_ids: list[str], reason: str) -> None:
    """Leave the job's other rows undisturbed."""
    for row_id in set(row_ids).difference(take_unstarted(tracker, tracked, row_ids, reason)):
        files.write(tracked.job.folder / CANCELS / row_id, b"")
