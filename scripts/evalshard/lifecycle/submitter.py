"""Builds the jobs for one pool, records each in the ledger, and hands them to the tracker."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from evalshard.backends.base import Blocked, Job, Unreachable
from evalshard.lifecycle import conditions, jobs, state_dirs
from evalshard.lifecycle.seen_inputs import with_paths
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.lifecycle.tracker import LOST, UNSENT, Backoff, OnClose, Tracker
from evalshard.manifest.rows import Row
from evalshard.model.outcomes import RowResult
from evalshard.model.plan import Shard
from evalshard.model.receipts import AttemptOpened
from evalshard.model.snapshot import Linker
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support.errors import UserError
from evalshard.support.locks import Lease

Prepared = tuple[Job, AttemptOpened]


class Submitter:
    def __init__(
        self,
        run: Run,
        pool_name: str,
        settings: LifecycleSettings,
        *,
        wake: Callable[[], None],
        on_close: OnClose,
        input_changes: Callable[[Sequence[RowResult]], dict[str, str]] = lambda _: {},
    ) -> None:
        """`wake` is called, from any thread, when the backend has news and the tracker should take a step."""
        self.run, self.pool_name, self.settings, self._wake = run, pool_name, settings, wake
        self.pool = settings.site.pools[pool_name]
        self.backend = jobs.connect(run, pool_name, self.pool, self._poll_now)
        self.tracker = Tracker(
            run=run,
            backend=self.backend,
            stall=settings.config.stall,
            retries=settings.retries,
            clock=settings.clock,
            tell=settings.tell,
            on_close=on_close,
            input_changes=input_changes,
        )
        # The rows that preflight blocked, by ID; None until the pool has answered.
        self._blocked: dict[str, Blocked] | None = None
        self._unrecorded: Counter[str] = Counter()
        self._expected: set[Hashable] = set()
        self._is_preflight_stale = False
        self._preflights = Backoff(self.backend.poll_s)
        self._linkers = [Linker(view.layout, view.plan.code) for view in run.by_code().values()]

    def _poll_now(self) -> None:
        self.tracker.polls.due = 0
        self._wake()

    def adopt(self, attempt: Attempt) -> None:
        """Follow a job that an earlier driver recorded."""
        job = jobs.recorded_job(self.run, attempt, self.backend.suffix)
        self.tracker.follow(job, attempt, "unknown" if attempt.job_id else LOST)

    def can_submit(self, shards: Sequence[Shard]) -> bool:
        """Whether the pool takes jobs now. The first call runs preflight for those of `shards` that are open."""
        # Wait while earlier jobs are still unsent. Further ones would take up limits without running.
        if self.tracker.in_phase(UNSENT, LOST):
            return False
        if self._is_preflight_stale:
            self._is_preflight_stale, self._blocked = False, None
        if self._blocked is None and self.settings.clock() >= self._preflights.due:
            self._preflight(
                [self.run.representative_row(each).as_job(1) for each in shards if self.run.open_rows(each.shard_id)]
            )
        return self._blocked is not None

    @property
    def is_ready(self) -> bool:
        """Whether the pool has passed preflight, and has accepted every job so far."""
        return self._blocked is not None and not self.tracker.in_phase(UNSENT, LOST)

    def expect(self, rows: Sequence[Row]) -> None:
        """Have preflight run again, unless it has passed rows like these."""
        kinds = {
            (row.needs, row.resources, row.provider, row.env_names, row.states_cpus, row.timeout_s) for row in rows
        }
        if self._blocked or not kinds <= self._expected:
            self._is_preflight_stale = True
        self._expected |= kinds

    def obstacle(self, row: Row) -> Blocked | None:
        """Why this row cannot run here, if preflight or a refused submission has shown that."""
        return self.tracker.pool_obstacle or (self._blocked or {}).get(row.id)

    def next_number(self, shard: Shard) -> int:
        """The number of the attempt that `prepare` makes next for the shard."""
        return len(self.run.history.attempts.get(shard.shard_id, ())) + self._unrecorded[shard.shard_id] + 1

    def prepare(
        self,
        shard: Shard,
        row_ids: Sequence[str],
        inputs: Mapping[str, str] = {},
        devices: tuple[str, ...] = (),
        repeat_limit: int = 0,
        lanes: int = 1,
    ) -> Prepared:
        """Write the files of a job for these rows of the shard."""
        run, environ = self.run.with_code_of(shard.shard_id), dict(self.settings.environ)
        if devices:
            environ |= self.pool.gpu_variables(devices)
        state_dirs.empty_outdated(run, row_ids, self.pool)
        spec = jobs.make_spec(
            run,
            self.settings.config,
            shard,
            row_ids,
            self.pool,
            inputs,
            environ,
            repeat_limit,
            lanes=lanes,
            number=self.next_number(shard),
        )
        self._unrecorded[shard.shard_id] += 1
        job = jobs.adapted_job(run, self.backend, spec)
        job.spec, job.devices = with_paths(run, job.spec, self.pool), devices
        Lease.require_still_ours(run.layout.ops)  # Or we might overwrite the files of the new driver's job.
        opened = jobs.save(run, job, self.backend.render(job), self.backend.labels())
        given = conditions.today(job.row, run.plan, self.pool)
        return job, replace(
            opened, conditions=replace(given, code=run.plan.code.snapshot_sha256) if shard.code else given
        )

    def record(self, prepared: Sequence[Prepared]) -> list[Attempt]:
        """Put the jobs in the ledger, which must come before `send`."""
        for linker in self._linkers:
            linker.refresh()
        receipts = [receipt for _, receipt in prepared]
        self.run.ledger.append(*receipts, durable=True, check=lambda: self._require_unsent(receipts))
        self._unrecorded.clear()
        attempts = [self.run.history.attempts[job.shard_id][job.attempt - 1] for job, _ in prepared]
        for (job, _), attempt in zip(prepared, attempts, strict=True):
            self.tracker.follow(job, attempt, UNSENT)
        return attempts

    def send(self) -> None:
        self.tracker.send()
        self._wake()

    def _require_unsent(self, receipts: Sequence[AttemptOpened]) -> None:
        """Even if two drivers do run, only the first to record an attempt may submit it."""
        history = self.run.history
        for each in receipts:
            is_taken = len(history.attempts.get(each.shard_id, ())) >= each.attempt
            # A row may have been cancelled or skipped while its job was prepared. It is taken out again afterwards.
            wanted = (row_id for row_id in each.row_ids if row_id not in history.cancelled)
            if is_taken or not all(map(history.is_unsent, wanted)):
                raise UserError(f"another driver has submitted shard {each.shard_id}, so this one ends")

    def _preflight(self, rows: Sequence[Row]) -> None:
        now = self.settings.clock()
        try:
            answer = self.backend.preflight(rows)
        except Unreachable as error:
            self.tracker.report_trouble(f"no answer to preflight ({error})")
            self._preflights.back_off(now)
            return
        moved = self._record_preflight(answer.evidence)
        self._blocked = {row.id: moved for row in rows} if moved else answer.refused

    def _record_preflight(self, found: dict[str, Any]) -> Blocked | None:
        """Save preflight's evidence in the plan. If the image is not the frozen one, return an obstacle instead."""
        with self.run.ledger.lock:
            plan = self.run.plan
            earlier = plan.preflight.get(self.pool_name, {})
            frozen, image = earlier.get("image_digest"), found.get("image_digest")
            if frozen and image and frozen != image:
                return Blocked(f"the image has moved from {frozen} to {image}; start a new run with reuse=")
            if earlier != earlier | found:
                self.run.save(replace(plan, preflight=plan.preflight | {self.pool_name: earlier | found}))
        return None
