"""Moves rows that have waited too long on one pool to another that is starting jobs.

A scheduler accepts far more jobs than it starts, so only a start shows that a pool has room. A pool that has started
none lately gets the rows of one job as a trial.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evalshard.backends.pool import Claim
from evalshard.lifecycle.admission import Admission
from evalshard.lifecycle.backlog import Backlog
from evalshard.lifecycle.closing import MOVED
from evalshard.lifecycle.rebalance import take_back
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.lifecycle.tracker import UNSENT, TrackedJob, Tracker
from evalshard.model.plan import Shard
from evalshard.placement.claims import claims
from evalshard.placement.planner import objection, overflow_pools
from evalshard.placement.sizing import WORTHWHILE_JOB
from evalshard.state.run import Run
from evalshard.support import files

LOOK_S = 0.25
# Each job that a pool has started in the last RECENT_S seconds earns it this many more.
JOBS_PER_START, RECENT_S = 8, 60
# In units of what starting a job costs: rows that have moved wait at least this long before they move again.
SETTLING = 12


@dataclass
class Intake:
    """What other pools' threads need to know before they hand rows to a pool."""

    # Whether the pool would send the shard's rows. Safe to call from any thread.
    accepts: Callable[[Shard], bool]
    # Whether it answers, and none of our jobs waits there.
    is_open: bool = False
    started_at: tuple[float, ...] = ()
    # By shard, the mean duration of its rows there.
    row_s: dict[str, float] = field(default_factory=dict)
    # Rows that were handed to it, and that `is_open` does not reflect yet.
    arriving: set[str] = field(default_factory=set)


class Whereabouts:
    """Which pool sends each row's next job. One instance serves all pools, and only a row's own pool reassigns it."""

    def __init__(self, deliver: Callable[[Shard, Sequence[str]], None]) -> None:
        """`deliver` takes unsent rows to their pools."""
        self.deliver = deliver
        self.intakes: dict[str, Intake] = {}
        self.moves: Counter[str] = Counter()
        self.has_hinted = False
        self._pools: dict[str, str] = {}

    def assign(self, row_ids: Sequence[str], pool: str) -> None:
        self._pools.update(dict.fromkeys(row_ids, pool))
        self.moves.update(row_ids)

    def by_pool(self, shard: Shard, row_ids: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """`shard` is as the plan has it."""
        if not self._pools:
            return {shard.pool: row_ids}
        grouped = defaultdict(list)
        for row_id in row_ids:
            grouped[self._pools.get(row_id, shard.pool)].append(row_id)
        return grouped


class _Waiter(NamedTuple):
    """A job that has not started, or else a backlog."""

    backlog: Backlog
    job: TrackedJob | None
    waited_s: float


@dataclass(kw_only=True)
class Overflow:
    """One pool's part in moves. Only that pool's thread calls this."""

    name: str
    run: Run
    settings: LifecycleSettings
    admission: Admission
    whereabouts: Whereabouts
    tracker: Tracker
    backlogs: Mapping[str, Backlog]
    intake: Intake
    is_wanted: Callable[[str], bool]
    # Called for a job that has given up rows.
    on_taken_back: Callable[[TrackedJob], None]

    def __post_init__(self) -> None:
        self.whereabouts.intakes[self.name] = self.intake
        self._pools, self._due = self.settings.site.pools, 0.0
        self._seen_to_start: set[TrackedJob] = set()
        # Set when a job has waited too long here, until the next one starts.
        self._is_stuck = False
        self._destinations: dict[str, list[str]] = {}
        self._told: set[str] = set()
        # Rows that were handed over and may not have a job yet, by the key of each limit that both pools count against.
        self._handed: dict[str, list[str]] = defaultdict(list)

    def note_closed(self, tracked: TrackedJob) -> None:
        self._has_started(tracked)
        self._seen_to_start.discard(tracked)
        self.intake.row_s[tracked.job.shard_id] = self.backlogs[tracked.job.shard_id].row_s

    def _has_started(self, tracked: TrackedJob) -> bool:
        if tracked not in self._seen_to_start and tracked.has_started:
            self._seen_to_start.add(tracked)
            now, self._is_stuck = self.tracker.clock(), False
            self.intake.started_at = (*self.intake.started_at[-63:], now)
        return tracked in self._seen_to_start

    def _unstarted(self) -> list[TrackedJob]:
        return [each for each in self.tracker.jobs.values() if not each.attempt.stop and not self._has_started(each)]

    def announce(self, arrived: Sequence[str], *, can_submit: bool) -> None:
        """Tell the other pools whether this one is open, now that it has dealt with the rows that `arrived`."""
        self.intake.is_open = can_submit and not self.tracker.trouble and not self._unstarted()
        self.intake.arriving.difference_update(arrived)

    def yields(self, shard_id: str, held: Sequence[Claim]) -> bool:
        """Whether a job with these claims must wait, since it would take a limit from rows that have overflowed.

        Those rows never yield themselves, so two pools cannot wait for each other.
        """
        if self.run.shards[shard_id].pool != self.name:
            return False
        for key in self._handed.keys() & {claim.key for claim in held}:
            if rows := list(filter(self._awaits_job_elsewhere, self._handed.pop(key))):
                self._handed[key] = rows
                return True
        return False

    def _awaits_job_elsewhere(self, row_id: str) -> bool:
        run = self.run
        shard = self._planned(row_id)
        (pool,) = self.whereabouts.by_pool(shard, [row_id])
        if run.history.outcome(row_id) or pool in (self.name, shard.pool):
            return False
        return run.history.is_unsent(row_id) or any(
            each.opened.pool == self.name for each in run.history.attempts_of[row_id][-1:]
        )

    def _planned(self, row_id: str) -> Shard:
        return self.run.shards[self.run.shard_of[row_id]]

    def step(self, *, is_held_up: bool) -> None:
        """Hand over the rows that have waited. `is_held_up` means that this pool cannot submit jobs now."""
        now = self.tracker.clock()
        if len(self._pools) == 1 or now < self._due:
            return
        self._due = now + LOOK_S
        waiters = list(self._waiters(now, is_held_up))
        self._hint(waiters)
        for target in dict.fromkeys(name for each in waiters for name in self._destinations_of(each.backlog)):
            if jobs := self._jobs_welcome(target, now):
                self._hand_over(
                    [each for each in waiters if target in self._destinations_of(each.backlog)], target, jobs
                )

    def _waiters(self, now: float, is_held_up: bool) -> Iterator[_Waiter]:
        """What has waited too long. The newest jobs come first, as they have the least to lose by leaving the queue."""
        for tracked in reversed(self._unstarted()):
            if tracked.attempt.superseded:
                continue  # A revision has taken some of its rows out of its shard.
            waited_s, row_ids = now - tracked.followed_at, tracked.attempt.row_ids
            if tracked.phase not in ("running", "ended") and row_ids and waited_s >= self._patience_s(row_ids[0]):
                self._is_stuck = True
                if self._can_leave(tracked):
                    yield _Waiter(self.backlogs[tracked.job.shard_id], tracked, waited_s)
        for backlog in filter(None, self.backlogs.values()):
            waited_s = now - backlog.waiting_since
            # Rows that wait only for a provider or for the run's own limits would wait on any pool.
            if waited_s >= self._patience_s(backlog.any_row) and (
                self._is_stuck or is_held_up or not self._room(backlog, self.name, own_limits_only=True)
            ):
                yield _Waiter(backlog, None, waited_s)

    def _can_leave(self, tracked: TrackedJob) -> bool:
        # Without a shared disk, a job must be stopped before its rows can leave, so its scheduler must answer.
        can_stop = tracked.phase == UNSENT or (tracked.phase == "queued" and not self.tracker.trouble)
        return (can_stop or tracked.job.spec.gives_up_rows) and self.is_wanted(tracked.job.shard_id)

    def _patience_s(self, row_id: str) -> float:
        """How long a row waits here. That doubles with each move, so that it stays in some queue long enough to run."""
        after_s = self._pools.get(self._planned(row_id).pool, self._pools[self.name]).overflow_after_s
        if moves := self.whereabouts.moves[row_id]:
            return float(max(after_s, SETTLING * self._pools[self.name].JOB_COST_S) * 2 ** (moves - 1))
        return after_s

    def _destinations_of(self, backlog: Backlog) -> list[str]:
        shard = self.run.shards[backlog.shard.shard_id]
        if shard.shard_id not in self._destinations:
            allowed = [shard.pool, *overflow_pools(self.run.representative_row(shard), shard.pool, self._pools)]
            known = self.whereabouts.intakes
            self._destinations[shard.shard_id] = [name for name in allowed if name != self.name and name in known]
        return self._destinations[shard.shard_id]

    def _jobs_welcome(self, target: str, now: float) -> int:
        intake = self.whereabouts.intakes[target]
        # A row that ran before its job could be stopped never arrives.
        intake.arriving.difference_update([each for each in list(intake.arriving) if self.run.history.outcome(each)])
        if intake.arriving or not intake.is_open:
            return 0
        return max(1, JOBS_PER_START * sum(now - each <= RECENT_S for each in intake.started_at))

    def _claims(self, backlog: Backlog, pool: str) -> tuple[Claim, ...]:
        row = self.run.representative_row(backlog.shard)
        return self.settings.with_run_claims(pool, claims(row, pool, self._pools[pool], self.run.plan.purpose))

    def _room(self, backlog: Backlog, pool: str, *, own_limits_only: bool) -> int:
        """How many further jobs of the backlog the pool's own limits allow, or all limits."""
        row, settings = self.run.representative_row(backlog.shard).as_job(1), self._pools[pool]
        own = self.settings.allowance.with_claims(pool, tuple(settings.claims(pool, row)))
        return self.admission.room(own if own_limits_only else self._claims(backlog, pool), settings.slots(row))

    def _hand_over(self, waiters: Sequence[_Waiter], target: str, most_jobs: int) -> None:
        intake, jobs = self.whereabouts.intakes[target], 0
        is_waiting, leaving = self.admission.is_waiting(target), list[TrackedJob]()

        def order(waiter: _Waiter) -> int:
            """Rows without a job lose no place in a queue. But they may need a limit that a queued job holds."""
            return 1 if waiter.job else 0 if self._room(waiter.backlog, target, own_limits_only=False) else 2

        for waiter in sorted(waiters, key=order):
            backlog, tracked, _ = waiter
            if jobs >= most_jobs:
                break
            room = min(most_jobs, self._room(backlog, target, own_limits_only=True)) - jobs
            is_gone = tracked.attempt.stop if tracked else is_waiting or not backlog
            if room <= 0 or is_gone or not intake.accepts(backlog.shard):
                continue
            if tracked:
                leaving.append(tracked)
                jobs += 1
            else:
                # Short rows share jobs there, so a job stands for as many of them as make it worth its start.
                row_s = intake.row_s.get(backlog.shard.shard_id) or math.inf
                per_job, row_ids = WORTHWHILE_JOB * self._pools[target].JOB_COST_S / row_s, list[str]()
                for _ in range(room):
                    enough = len(row_ids) + max(1, per_job)
                    jobs += bool(backlog)
                    while backlog and len(row_ids) < enough:
                        row_ids += backlog.take()
                self._assign(backlog, row_ids, target)
                self.whereabouts.deliver(self.run.shards[backlog.shard.shard_id], row_ids)
            if target not in self._told:
                self._told.add(target)
                waited = files.duration(waiter.waited_s)
                self.settings.tell(f"pool {self.name}: rows have waited for {waited}, so some go to pool {target}")
        self._withdraw(leaving, target)

    def _withdraw(self, jobs: Sequence[TrackedJob], target: str) -> None:
        """On a shared disk the rows leave at once. Elsewhere they are released again when their job has ended."""
        reason = f"its rows waited, and go to pool {target}"
        movable = {each: len(each.attempt.row_ids) for each in jobs if each.job.spec.gives_up_rows}
        taken = take_back(self.tracker, movable, reason)
        # A job that started just now keeps the rows that it has reached.
        stopped = [
            each
            for each in jobs
            if not each.attempt.row_ids or (each.phase in ("queued", UNSENT) and not each.has_started)
        ]
        self.tracker.stop(stopped, MOVED, reason)
        for tracked in jobs:
            row_ids = [*taken.get(tracked, ()), *(tracked.attempt.row_ids if tracked.attempt.stop else ())]
            self._assign(self.backlogs[tracked.job.shard_id], row_ids, target)
        for tracked, row_ids in taken.items():
            self.on_taken_back(tracked)
            self.whereabouts.deliver(self.run.shards[tracked.job.shard_id], row_ids)

    def _assign(self, backlog: Backlog, row_ids: Sequence[str], target: str) -> None:
        self.whereabouts.intakes[target].arriving.update(row_ids)
        self.whereabouts.assign(row_ids, target)
        if target == self.run.shards[backlog.shard.shard_id].pool:
            return
        here, there = ({claim.key for claim in self._claims(backlog, pool)} for pool in (self.name, target))
        for key in here & there:
            self._handed[key] += row_ids

    def _hint(self, waiters: Sequence[_Waiter]) -> None:
        if self.whereabouts.has_hinted or self._pools[self.name].overflow:
            return
        for backlog, _, waited_s in waiters:
            if self.run.shards[backlog.shard.shard_id].pool != self.name:
                continue
            row = self.run.representative_row(backlog.shard)
            for name, pool in self._pools.items():
                if name != self.name and name not in self.settings.site.unset and not objection(pool, row):
                    self.whereabouts.has_hinted = True
                    self.settings.tell(
                        f"pool {self.name}: rows have waited for {files.duration(waited_s)}, and pool {name} could "
                        f"take them; if its results are as good, give pool {self.name} `overflow: [{name}]`"
                    )
                    return
