"""The released rows of one shard that wait for a job on one pool, and what the run has measured of them."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from evalshard.backends.pool import Pool
from evalshard.manifest.forms import Resources
from evalshard.model.plan import Shard
from evalshard.placement.claims import Claims, claims, jobs_at_once, most_lanes
from evalshard.placement.durations import SHORTEST_S
from evalshard.placement.sharding import sizing
from evalshard.placement.sizing import WORTHWHILE_JOB, deal
from evalshard.state.run import Run

# Where a job's start cannot be foreseen, a further copy of a service needs this many rows for each of its lanes.
ROWS_PER_LANE_OF_A_COPY = 4
# Of many rows of unknown duration, a cluster first gets this many jobs. The rest wait this long for a measurement.
FIRST_JOBS, FIRST_JOBS_S = 4, 3.0


class Backlog:
    def __init__(self, run: Run, shard: Shard, pool: Pool, rivals: int = 1) -> None:
        """`rivals` is the number of shards with services that share the pool."""
        self.run, self.shard, self.pool, self._rivals = run, shard, pool, rivals
        row = run.representative_row(shard)
        self.has_services = bool(row.started_services)
        self.lanes = min(len(shard.row_ids), most_lanes(row, shard.pool, pool, run.plan.purpose))
        # A consumer waits for its producer's whole job, so such jobs are kept brief.
        is_awaited = len(shard.row_ids) > 1 and len({run.consumers.get(each, ()) for each in shard.row_ids}) > 1
        # Another tool's harness may not expect a second copy beside it.
        if not run.plan.is_native or (is_awaited and not self.has_services and not row.size.gpus):
            self.lanes = 1
        slots = pool.slots(row.as_job(self.lanes))
        self.sizing = sizing(row, pool, min(slots, jobs_at_once(self.claims(self.lanes), slots)))
        if is_awaited:
            self.sizing = replace(self.sizing, only_short=True, longest_job_s=WORTHWHILE_JOB * pool.JOB_COST_S)
        # Whether the shard has asked admission for a ticket.
        self.is_queued = False
        # Since when it has had rows without a break, by the driver's clock.
        self.waiting_since = 0.0
        self._stated = {row_id: seconds for row_id, seconds in zip(shard.row_ids, shard.row_s, strict=False) if seconds}
        self._measured_s, self._measured_rows, self._longest_s = 0.0, 0, 0.0
        # The rows of the next jobs, the rows that are not in one yet, and the estimate by which the jobs were made.
        self._jobs: deque[list[str]] = deque()
        self._loose: list[str] = []
        self._divided_by_s = 0.0
        self._members: set[str] = set()
        self._jobs_taken = 0

    def __bool__(self) -> bool:
        return bool(self._members)

    @property
    def any_row(self) -> str:
        return self._jobs[0][0] if self._jobs else self._loose[0]

    def job_size(self, lanes: int = 0) -> Resources:
        """What a job with that many lanes asks for; by default, the largest job."""
        return self.run.representative_row(self.shard).job_size(lanes or self.lanes)

    def claims(self, lanes: int) -> Claims:
        run, shard = self.run, self.shard
        return claims(run.representative_row(shard), shard.pool, self.pool, run.plan.purpose, lanes)

    @property
    def row_s(self) -> float:
        """The mean duration of the rows that have run; 0 if none has."""
        return max(SHORTEST_S, self._measured_s / self._measured_rows) if self._measured_rows else 0

    def note_durations(self, durations: Sequence[float]) -> None:
        self._measured_s += sum(durations)
        self._measured_rows += len(durations)
        self._longest_s = max([self._longest_s, *durations])
        if not self.has_services and not self._divided_by_s / 2 <= self.row_s <= self._divided_by_s * 2:
            self.undivide()

    @property
    def has_unforeseen_long_rows(self) -> bool:
        """Whether its rows had no known duration, and have proved too long to gain much from sharing jobs."""
        return not (self._stated or self.has_services) and self.row_s >= self.sizing.short_s

    def add(self, row_ids: Iterable[str]) -> None:
        self._loose += self._enrol(row_ids)

    def put_back(self, row_ids: Iterable[str], jobs: int = 0) -> None:
        """Have these rows go first: in that many jobs, or else divided anew with the others."""
        if jobs:
            self._jobs.extendleft(deal(self._enrol(row_ids), jobs))
        else:
            self.undivide()
            self._loose[:0] = self._enrol(row_ids)

    def _enrol(self, row_ids: Iterable[str]) -> list[str]:
        """Count the rows as members, and return those that were not yet."""
        fresh = [each for each in row_ids if each not in self._members]
        self._members.update(fresh)
        return fresh

    def awaits_measurement(self, now: float) -> bool:
        """Whether to wait a moment for the first jobs. If their rows are short, the rest need far fewer jobs."""
        is_guessed = not (self.row_s or self._stated or self.has_services) and self._jobs_taken >= FIRST_JOBS
        is_crowd = bool(self._jobs) and len(self._jobs[0]) > self.lanes
        # Only on a shared disk do results come back within that time.
        is_cluster = self.pool.SHARES_DISK and not self.pool.is_local
        return is_guessed and is_crowd and is_cluster and now < self.waiting_since + FIRST_JOBS_S

    def take(self) -> list[str]:
        """Remove the rows of the next job."""
        if not self._jobs:
            self._jobs.extend(self.divide(self._loose))
            self._loose, self._divided_by_s = [], self.row_s
        row_ids = self._jobs.popleft() if self._jobs else []
        self._members.difference_update(row_ids)
        self._jobs_taken += 1
        return row_ids

    def take_all(self) -> list[str]:
        self.undivide()
        row_ids, self._loose = self._loose, []
        self._members.clear()
        return row_ids

    def undivide(self) -> None:
        """Forget how the rows were divided, so that the next job is sized by what is known by then."""
        self._loose[:0] = [row_id for job in self._jobs for row_id in job]
        self._jobs.clear()

    def divide(self, row_ids: Sequence[str]) -> list[list[str]]:
        if self.has_services:
            return deal(row_ids, self._first_copies(len(row_ids)))
        return self.sizing.split_for_lanes(row_ids, self._seconds(row_ids), self.lanes)

    def _seconds(self, row_ids: Sequence[str]) -> Mapping[str, float]:
        # One long row is enough to doubt that the others are short.
        is_doubtful = self.sizing.only_short and self._longest_s >= self.sizing.short_s
        if not self.row_s or is_doubtful:
            return self._stated
        row_s = self.row_s
        return {row_id: self._stated.get(row_id, row_s) for row_id in row_ids}

    def _first_copies(self, rows: int) -> int:
        """One job takes all rows if others can relieve it later. Elsewhere the copies must be chosen beforehand."""
        if self.pool.SHARES_DISK:
            return 1
        return max(1, min(self.sizing.slots // self._rivals, rows // (self.lanes * ROWS_PER_LANE_OF_A_COPY)))
