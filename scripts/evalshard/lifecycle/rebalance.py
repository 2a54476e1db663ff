"""Moves unstarted rows between jobs: out of a long job into idle slots, and out of many queued jobs into a few."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evalshard.lifecycle.backlog import ROWS_PER_LANE_OF_A_COPY, Backlog
from evalshard.lifecycle.closing import MOVED
from evalshard.lifecycle.tracker import TrackedJob, Tracker
from evalshard.model.receipts import RowsMoved
from evalshard.placement.sizing import SHORT_ROW, WORTHWHILE_JOB

# A further copy of a service is started if the waiting rows would take this many times as long as loading it.
LOADS_TO_REPAY = 2


def keep_from_starting(folder: Path, row_id: str) -> bool:
    """Make the row's folder before its worker does. Returns False if the worker was first."""
    try:
        os.mkdir(f"{folder}/{row_id}")
    except FileExistsError:
        return False
    return True


def take_unstarted(tracker: Tracker, tracked: TrackedJob, row_ids: Sequence[str], reason: str) -> list[str]:
    """Take those of these rows out of a job that its worker has not started, in the way of `take_back`."""
    attempt, folder = tracked.attempt, tracker.run.layout.attempt_rows(*tracked.attempt.key)
    folder.mkdir(parents=True, exist_ok=True)
    # From the end, or the worker would skip ahead and start the later rows.
    taken = [each for each in reversed(row_ids) if keep_from_starting(folder, each)][::-1]
    if taken:
        tracker.run.ledger.append(attempt.receipt(RowsMoved, row_ids=tuple(taken), reason=reason), durable=True)
    return taken


def take_back(tracker: Tracker, wanted: Mapping[TrackedJob, int], reason: str) -> dict[TrackedJob, list[str]]:
    """Take up to that many rows from the end of each job, as far as its worker has not reached them.

    A worker starts a row by making its folder. Making that folder first therefore keeps the row from starting there,
    without a word to the worker. If the driver dies before the move is recorded, the row is left out and sent again.
    """
    taken: dict[TrackedJob, list[str]] = defaultdict(list)
    for tracked, most in wanted.items():
        if tracked.attempt.superseded:
            continue  # Some of its rows belong to other shards by now.
        folder = tracker.run.layout.attempt_rows(*tracked.attempt.key)
        folder.mkdir(parents=True, exist_ok=True)
        for row_id in reversed(tracked.attempt.row_ids[-most:]):
            if not keep_from_starting(folder, row_id):
                break
            taken[tracked].append(row_id)
    for row_ids in taken.values():
        row_ids.reverse()
    if taken:
        moves = (each.attempt.receipt(RowsMoved, row_ids=tuple(rows), reason=reason) for each, rows in taken.items())
        tracker.run.ledger.append(*moves, durable=True)
    return dict(taken)


@dataclass
class _JobTimes:
    """What has been seen of a running job, by the driver's clock."""

    # How long it waited in the queue, when it was first seen to run, and when its first row was.
    waited_s: float
    began_at: float
    first_row_at: float = 0
    finished: int = 0
    progress_at: float = 0


class Rebalancer:
    """Only its pool's thread calls this."""

    def __init__(self, tracker: Tracker, backlogs: Mapping[str, Backlog], room: Callable[[Backlog], int]) -> None:
        """`room` says how many further jobs of a backlog the limits would allow now."""
        self.tracker, self.backlogs, self.room = tracker, backlogs, room
        self._paces: dict[TrackedJob, _JobTimes] = {}
        # By the names of a job's services: how long they took to load, and how long one of their rows took.
        self._load_s: dict[tuple[str, ...], float] = {}
        self._row_s: dict[tuple[str, ...], float] = {}
        # Shards that have not been gathered yet: those of which a job has ended, and the most jobs seen to run at once.
        self._ended: set[str] = set()
        self._peaks: Counter[str] = Counter()
        self._gathered: set[str] = set()
        # The shards whose rows have just proved long, and all that ever have.
        self._proved_long: set[str] = set()
        self._known_long: set[str] = set()

    def note_closed(self, tracked: TrackedJob) -> None:
        self._paces.pop(tracked, None)
        shard_id = tracked.job.shard_id
        if shard_id not in self._gathered:
            self._ended.add(shard_id)
        backlog = self.backlogs[shard_id]
        if backlog and backlog.pool.is_local and backlog.has_unforeseen_long_rows and shard_id not in self._known_long:
            self._proved_long.add(shard_id)
            self._known_long.add(shard_id)

    def gather(self) -> dict[TrackedJob, list[str]]:
        """Once a shard's rows are measured to be short, take them out of queued jobs that are too small for them."""
        taken: dict[TrackedJob, list[str]] = {}
        live = (each for each in self.tracker.in_phase("queued", "running") if self._may_gather(each.job.shard_id))
        self._peaks |= Counter(each.job.shard_id for each in live if each.has_started)
        for shard_id in list(self._ended):
            backlog = self.backlogs[shard_id]
            if not self._may_gather(shard_id) or (backlog.row_s and self._gather(backlog, taken)):
                self._gathered.add(shard_id)
                self._ended.remove(shard_id)
        return taken

    def _may_gather(self, shard_id: str) -> bool:
        backlog = self.backlogs[shard_id]
        is_fixed = backlog.pool.is_local or backlog.has_services or len(backlog.shard.row_ids) == 1
        return not is_fixed and shard_id not in self._gathered

    def _gather(self, backlog: Backlog, taken: dict[TrackedJob, list[str]]) -> bool:
        """Returns False if it is too early to tell."""
        tracker, pool, shard_id = self.tracker, backlog.pool, backlog.shard.shard_id
        live = [each for each in tracker.jobs.values() if each.job.shard_id == shard_id]
        queued = [each for each in live if each.phase == "queued" and not each.attempt.stop and not each.has_started]
        if not queued:
            return not backlog
        # Without a shared disk, stopping a job may interrupt its first row. So spare jobs that are about to start.
        if not pool.SHARES_DISK and tracker.clock() - max(each.since for each in queued) < 2 * pool.JOB_COST_S:
            return False
        # The pool has shown how many jobs it runs at once. Keeping jobs brief lets it take more if it gets room.
        slots = min(backlog.sizing.slots, max(1, self._peaks[shard_id]))
        longest_s = min(backlog.sizing.longest_job_s, 2 * WORTHWHILE_JOB * pool.JOB_COST_S)
        before, backlog.sizing = backlog.sizing, replace(backlog.sizing, slots=slots, longest_job_s=longest_s)
        if 2 * len(backlog.divide([row_id for each in queued for row_id in each.attempt.row_ids])) > len(queued):
            backlog.sizing = before
            return True
        reason = "its rows are short, and are gathered into fewer jobs"
        if pool.SHARES_DISK:
            movable = {each: len(each.attempt.row_ids) for each in queued if each.job.spec.gives_up_rows}
            taken |= take_back(tracker, movable, reason)
            queued = [each for each in queued if not each.attempt.row_ids]
        tracker.stop(queued, MOVED, reason)
        backlog.undivide()
        return True

    def free_long_rows(self) -> dict[TrackedJob, list[str]]:
        """Once rows that share jobs on a guess are measured to be long, take back those that have not started.

        They would wait behind slow rows while later ones ran, and make a long tail. Only local jobs give them up, since
        another job on a cluster would have to queue.
        """
        due, self._proved_long = self._proved_long, set()
        jobs = (each for each in self.tracker.in_phase("queued", "running") if each.job.shard_id in due) if due else ()
        # Each keeps its first row, which it may be about to start.
        spare = {each: len(each.attempt.row_ids) - 1 for each in jobs if each.job.spec.gives_up_rows}
        wanted = {each: rows for each, rows in spare.items() if rows > 0 and not each.attempt.stop}
        return take_back(self.tracker, wanted, "its rows are long, and are divided again")

    def watch(self) -> None:
        """Note how the jobs with services are getting on. Their load times decide on later copies."""
        for tracked in self.tracker.in_phase("queued", "running"):
            if self.backlogs[tracked.job.shard_id].has_services and tracked.job.spec.gives_up_rows:
                self._pace(tracked)

    def spread(self) -> tuple[TrackedJob, list[str], int] | None:
        """With nothing else waiting, relieve the job that has most left. Returns it, the rows, and their new jobs."""
        live = self.tracker.in_phase("queued", "running")
        donors = [each for each in live if each.job.spec.gives_up_rows and len(each.attempt.row_ids) > 1]
        # While one of our jobs is queued, the pool has no idle slot.
        if not donors or not all(each.has_started for each in live):
            return None
        offers = []
        for tracked in donors:
            backlog = self.backlogs[tracked.job.shard_id]
            if not tracked.attempt.stop and (room := self.room(backlog)) and (pace := self._pace(tracked)):
                journal = tracked.journal
                unstarted = len(tracked.attempt.row_ids) - len(journal.outcomes) - len(journal.running)
                jobs = self._further_jobs(backlog, tracked, pace, unstarted, room if backlog.pool.is_local else 1)
                offers += [(unstarted, jobs, tracked)] if jobs else []
        if not offers:
            return None
        unstarted, jobs, tracked = max(offers, key=lambda offer: offer[0])
        # A job that is still loading has no row yet, so it keeps its full share.
        share = unstarted * jobs / (jobs + 1)
        most = math.ceil(share) if tracked.journal.running else math.floor(share)
        taken = take_back(self.tracker, {tracked: most}, "a slot was idle") if most else {}
        return (tracked, taken[tracked], jobs) if taken else None

    def _pace(self, tracked: TrackedJob) -> _JobTimes | None:
        if not tracked.has_started:
            return None
        now, journal = self.tracker.clock(), tracked.journal.refresh()
        pace = self._paces.setdefault(tracked, _JobTimes(now - tracked.followed_at, now))
        services = _service_names(tracked)
        if not pace.first_row_at and (journal.running or journal.outcomes):
            pace.first_row_at = pace.progress_at = now
            self._load_s[services] = max(self._load_s.get(services, 0), now - pace.began_at)
        if len(journal.outcomes) > pace.finished:
            pace.finished, pace.progress_at = len(journal.outcomes), now
            self._row_s[services] = (now - pace.first_row_at) * tracked.attempt.lanes / pace.finished
        return pace

    def _further_jobs(self, backlog: Backlog, tracked: TrackedJob, pace: _JobTimes, unstarted: int, room: int) -> int:
        """How many further jobs the unstarted rows would repay, up to `room`."""
        now, lanes, services = self.tracker.clock(), tracked.attempt.lanes, _service_names(tracked)
        # Another job would probably wait in the queue as long as this one did.
        start_s = max(backlog.pool.JOB_COST_S, 0 if backlog.pool.is_local else pace.waited_s)
        if not services:
            if not pace.first_row_at:
                return 0
            row_s = (now - pace.first_row_at) / (pace.finished + 1)
            left_s = unstarted * row_s + now - pace.progress_at
            return min(room, unstarted, int(left_s / (SHORT_ROW * start_s)))
        if services in self._row_s:
            left_s = unstarted * self._row_s[services] / lanes
            return min(room, unstarted // lanes, int(left_s / (LOADS_TO_REPAY * (self._load_s[services] + start_s))))
        # Nothing has been timed yet, so any rows that would wait for a lane are worth a copy.
        per_copy = lanes * (1 if backlog.pool.is_local else ROWS_PER_LANE_OF_A_COPY)
        return max(0, min(room, (unstarted + len(tracked.journal.running)) // per_copy - 1))


def _service_names(tracked: TrackedJob) -> tuple[str, ...]:
    return tuple(service.name for service in tracked.job.row.started_services)
