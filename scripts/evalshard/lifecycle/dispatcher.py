"""Takes one pool's rows from released to finished. Other threads touch only `inbox`, `wakeup` and `expect`."""

import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from evalshard.backends.base import Blocked
from evalshard.evidence.verify import VerifiedResult
from evalshard.lifecycle import cancelling, retries
from evalshard.lifecycle.admission import Admission, Ticket
from evalshard.lifecycle.backlog import Backlog
from evalshard.lifecycle.gpu_picker import GpuPicker
from evalshard.lifecycle.guests import Guests
from evalshard.lifecycle.holding import Holding
from evalshard.lifecycle.inputs import InputGuard
from evalshard.lifecycle.overflow import Intake, Overflow, Whereabouts
from evalshard.lifecycle.readiness import Readiness, blocked, record_unsent
from evalshard.lifecycle.rebalance import Rebalancer, take_unstarted
from evalshard.lifecycle.release import Releaser
from evalshard.lifecycle.routes import Routes
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.lifecycle.submitter import Prepared, Submitter
from evalshard.lifecycle.tracker import TrackedJob
from evalshard.model.plan import Shard
from evalshard.placement.claims import Claims
from evalshard.state.history import Attempt
from evalshard.state.run import Run

if TYPE_CHECKING:
    from evalshard.lifecycle.streams import Streams

# The pause between steps grows with the live jobs, since looking for each one's marker costs a file lookup.
LOOK_S, LOOK_PER_JOB_S = 0.1, 0.002


@dataclass(frozen=True)
class Shared:
    """What the dispatchers of all pools have in common."""

    run: Run
    settings: LifecycleSettings
    inputs: InputGuard
    readiness: Readiness
    admission: Admission
    releaser: Releaser
    # Set once no further job may be submitted.
    halting: threading.Event
    holding: Holding
    whereabouts: Whereabouts
    # Set if a `decide` keeps its services loaded.
    streams: "Streams | None"
    # By shard, the pool that is making jobs of it. Only one may at a time, since a shard numbers its attempts.
    preparing: dict[str, str] = field(default_factory=dict)


class Dispatcher:
    def __init__(self, shared: Shared, name: str, shards: Sequence[Shard]) -> None:
        """`shards` are those that the plan places on this pool, and those that may overflow to it."""
        self.shared, self.run, self.name = shared, shared.run, name
        self.wakeup = threading.Event()
        # Released rows that have not been looked at yet, each list with its shard.
        self.inbox: deque[tuple[Shard, Sequence[str]]] = deque()
        self.submitter = Submitter(
            self.run,
            name,
            shared.settings,
            wake=self.wakeup.set,
            on_close=self._on_close,
            input_changes=shared.inputs.input_changes,
        )
        self.pool, self.backend, self.tracker = self.submitter.pool, self.submitter.backend, self.submitter.tracker
        self.tracker.reason_to_withdraw = lambda rows: (
            shared.holding.reason_to_withdraw(rows) or shared.inputs.reason_to_withdraw(rows)
        )
        self.routes = Routes(self.run, name, shared.settings, shared.admission, self.wakeup.set)
        self._backlogs: dict[str, Backlog] = {}
        self._rebalancer = Rebalancer(self.tracker, self._backlogs, self._room)
        self._tickets: dict[Attempt, Ticket] = {}
        # A heap of the rows that pause before a retry, each with the time at which it may go.
        self._paused: list[tuple[float, str]] = []
        # Backlogs that were admitted, but must wait for the run's allowance or for another run's GPUs.
        self._parked: list[Backlog] = []
        # Work on closed jobs that waits until the next ones have been sent.
        self._after_launch: deque[Callable[[], None]] = deque()
        self._gpus = GpuPicker(name, self.submitter, shared.admission, shared.settings.tell)
        # How many of the history's cancellations have been dealt with.
        self._cancellations = 0
        self._shards: list[Shard] = []
        self._service_shards = 0
        self._guests = Guests(
            pool_name=name,
            run=self.run,
            whereabouts=shared.whereabouts,
            readiness=shared.readiness,
            obstacle=self._obstacle,
            tell=shared.settings.tell,
        )
        self._note_shards(shards)
        self._exchanges_rows = any(pool.overflow for pool in shared.settings.site.pools.values())
        self._overflow = Overflow(
            name=name,
            run=self.run,
            settings=shared.settings,
            admission=shared.admission,
            whereabouts=shared.whereabouts,
            tracker=self.tracker,
            backlogs=self._backlogs,
            intake=Intake(self._guests.accepts),
            is_wanted=shared.releaser.is_wanted,
            on_taken_back=self._note_taken_back,
        )

    def adopt(self, attempt: Attempt) -> None:
        if attempt.shard_id in self._guests.shard_ids:
            self.shared.whereabouts.assign(attempt.current_row_ids, self.name)
        backlog = self._backlog(self.run.shards[attempt.shard_id])
        claims, size = self._claims(backlog, attempt.lanes), backlog.job_size(attempt.lanes)
        share = Fraction(1, size.rows_per_gpu)
        self._note_ticket(self.shared.admission.hold(attempt.shard_id, claims, attempt.opened.devices, share), attempt)
        self.submitter.adopt(attempt)

    def expect(self, shards: Sequence[Shard]) -> None:
        """Take note of shards that a revision has added. Safe to call from any thread."""
        self._note_shards(shards)
        self.submitter.expect([self.run.representative_row(shard).as_job(1) for shard in shards])
        self.wakeup.set()

    def _note_shards(self, shards: Sequence[Shard]) -> None:
        run = self.run
        # A new list, since the pool's thread may be going through the old one.
        self._shards = [*self._shards, *shards]
        self._service_shards += sum(bool(run.representative_row(each).started_services) for each in shards)
        self._guests.expect(shards)

    def step(self) -> float:
        """Do the work that is due, and return how many seconds to wait before the next step."""
        self._cancel()
        self._give_back_surplus()
        self.tracker.step()
        if not self.shared.halting.is_set():
            self._resume_waiting()
            for tracked, row_ids in (self._rebalancer.gather() | self._rebalancer.free_long_rows()).items():
                self._take_moved(tracked, row_ids)
            arrived: list[str] = []
            while self.inbox:
                shard, released = self.inbox.popleft()
                self._accept(shard, released)
                arrived += released
            self._launch()
            self._spread()
            self._exchange_rows(arrived)
        while self._after_launch:
            self._after_launch.popleft()()
        if self.inbox and not self.shared.halting.is_set():
            return 0
        is_waiting = self._paused or self._parked or self.routes.busy or self.shared.admission.is_waiting(self.name)
        may_open = self._guests.shard_ids and not self._overflow.intake.is_open
        return (
            LOOK_S + LOOK_PER_JOB_S * len(self.tracker.jobs)
            if self.tracker.jobs or is_waiting or may_open
            else math.inf
        )

    def _cancel(self) -> None:
        history = self.run.history
        if not (named := history.cancellations[self._cancellations :]):
            return
        self._cancellations += len(named)
        row_ids = [each for each in named if each in history.cancelled]
        cancelling.cancel(self.tracker, row_ids)
        for tracked in self.tracker.jobs.values():
            self.shared.admission.note_attempt(self._tickets[tracked.attempt], tracked.attempt)
        for shard_id, members in self.run.by_shard(row_ids).items():
            if shard := self.run.shards.get(shard_id):
                # Only a row's own pool knows that it is not putting the row into a job at this moment.
                own = self.shared.whereabouts.by_pool(shard, members).get(self.name, ())
                self.shared.releaser.finish(shard, own, {})

    def _give_back_surplus(self) -> None:
        """Take the rows out of their jobs that a `decide` does not want run for now."""
        if not (streams := self.shared.streams):
            return
        for tracked in self.tracker.in_phase("queued", "running"):
            attempt, row_ids = tracked.attempt, streams.surplus.pop(tracked.attempt, None)
            if row_ids and tracked.job.spec.gives_up_rows and not (attempt.stop or attempt.superseded):
                taken = take_unstarted(self.tracker, tracked, row_ids, "the decision may not need them")
                self._note_taken_back(tracked)
                self.shared.releaser.release_again(taken)
                # Any that were skipped or cancelled meanwhile have their outcome now.
                self.shared.releaser.finish(self.run.shards[attempt.shard_id], taken, {})

    def _exchange_rows(self, arrived: Sequence[str]) -> None:
        """Hand waiting rows to other pools, and tell those whether this one would take theirs."""
        if self._guests.shard_ids and not self.submitter.is_ready:
            self.submitter.can_submit(self._shards)
        can_submit = self.submitter.is_ready and not self.routes.busy
        self._overflow.step(is_held_up=not can_submit)
        if self._exchanges_rows:
            if not self.tracker.jobs and self.submitter.is_ready:
                # With no job to ask about, an earlier outage would never be seen to end.
                self.tracker.trouble = ""
            self._overflow.announce(arrived, can_submit=can_submit)

    def _obstacle(self, shard: Shard) -> Blocked | None:
        row = self.run.representative_row(shard)
        return self.submitter.obstacle(row) or self.routes.obstacle(row)

    def _backlog(self, shard: Shard) -> Backlog:
        if shard.shard_id not in self._backlogs:
            here = replace(shard, pool=self.name)
            self._backlogs[shard.shard_id] = Backlog(self.run, here, self.pool, max(1, self._service_shards))
        return self._backlogs[shard.shard_id]

    def _claims(self, backlog: Backlog, lanes: int) -> Claims:
        return self.shared.settings.with_run_claims(self.name, backlog.claims(lanes))

    def _room(self, backlog: Backlog) -> int:
        # A further job would get the last rows in a decision's order, which are the least likely to be needed.
        if self.shared.streams and backlog.shard.shard_id in self.shared.streams.shard_ids:
            return 0
        return self.shared.admission.room(self._claims(backlog, backlog.lanes), backlog.sizing.slots)

    def _note_ticket(self, ticket: Ticket, attempt: Attempt) -> None:
        self._tickets[attempt] = ticket
        self.shared.admission.note_attempt(ticket, attempt)

    def _on_close(self, tracked: TrackedJob, results: dict[str, VerifiedResult]) -> None:
        run, shared, attempt = self.run, self.shared, tracked.attempt
        shard, now = run.shards[attempt.shard_id], shared.settings.clock()
        measured = [each.result.duration_s for row_id, each in results.items() if run.history.has_measured(row_id)]
        self._backlog(shard).note_durations(measured)
        self._rebalancer.note_closed(tracked)
        if self._exchanges_rows:
            self._overflow.note_closed(tracked)
        if tracked.turned_away:
            self._guests.send_home(shard, attempt.current_row_ids, tracked.turned_away)
        shared.holding.note(results)
        shared.admission.release(self._tickets.pop(attempt))
        pauses = retries.pauses_s(run, attempt)
        for row_id, pause_s in pauses.items():
            heapq.heappush(self._paused, (now + pause_s, row_id))
        shared.releaser.release_again([each for each in attempt.row_ids if each not in pauses])
        finish = partial(shared.releaser.finish, shard, attempt.row_ids, results)
        # Linking many rows takes a while, so the next job goes first, unless a consumer should get its place.
        if run.consumers.keys().isdisjoint(attempt.row_ids):
            self._after_launch.append(finish)
        else:
            finish()

    def _resume_waiting(self) -> None:
        """Take up what has waited for a route probe, for a retry's pause, or for something to be freed."""
        for shard in self.routes.step():
            self._parked.append(self._backlog(shard))
        while self._paused and self._paused[0][0] <= self.shared.settings.clock():
            row_id = heapq.heappop(self._paused)[1]
            self.shared.releaser.release_again([row_id])
        parked, self._parked = self._parked, []
        for backlog in parked:
            backlog.is_queued = False
            self._queue(backlog)

    def _accept(self, shard: Shard, row_ids: Sequence[str]) -> None:
        """Block the rows that cannot be sent, and let the others wait for a job."""
        backlog = self._backlog(shard)
        if not backlog:
            backlog.waiting_since = self.shared.settings.clock()
        backlog.add(self._without_unready(backlog.shard, row_ids))
        self._queue(backlog)

    def _without_unready(self, shard: Shard, row_ids: Sequence[str]) -> list[str]:
        history = self.run.history
        # A row may have been skipped or cancelled on its way here, after this pool had dealt with its own such rows.
        own = self._guests.keep(shard, [each for each in row_ids if history.is_unsent(each) or history.outcome(each)])
        unsent = list(filter(history.is_unsent, own))
        if self.shared.readiness.block_unready(shard, unsent) or len(unsent) < len(own):
            self.shared.releaser.finish(shard, own, {})
            return list(filter(history.is_unsent, unsent))
        return unsent

    def _queue(self, backlog: Backlog) -> None:
        if backlog and not backlog.is_queued:
            shard, backlog.is_queued = backlog.shard, True
            if not self.routes.holds(shard):
                self.shared.admission.queue(
                    self.name, shard.shard_id, shard.priority, self._claims(backlog, backlog.lanes)
                )

    def _launch(self) -> None:
        admission, prepared = self.shared.admission, list[tuple[Ticket, Prepared]]()
        # Empty the inbox first: a row that another thread has just added may be more urgent than the waiting ones.
        if self.inbox or not admission.is_waiting(self.name) or not self.submitter.can_submit(self._shards):
            return
        while len(prepared) < self.backend.batch and (ticket := admission.admit(self.name)):
            if not self.routes.starts(ticket) and (job := self._prepare(ticket)):
                prepared.append((ticket, job))
        attempts = self.submitter.record([job for _, job in prepared]) if prepared else []
        for shard_id, name in list(self.shared.preparing.items()):
            if name == self.name:
                del self.shared.preparing[shard_id]
        for (ticket, _), attempt in zip(prepared, attempts, strict=True):
            self._note_ticket(ticket, attempt)
        if prepared:
            self.submitter.send()

    def _prepare(self, ticket: Ticket) -> Prepared | None:
        """Build the next job of the ticket's shard. Returns None, and frees the ticket, if there is none to send."""
        admission, backlog = self.shared.admission, self._backlogs[ticket.owner]
        now = self.shared.settings.clock()
        must_wait = backlog and (backlog.awaits_measurement(now) or self._overflow.yields(ticket.owner, ticket.claims))
        if must_wait or self.shared.preparing.setdefault(ticket.owner, self.name) != self.name:
            self._parked.append(backlog)
            admission.release(ticket, wake=False)
            return None
        taken = self._take_rows(backlog)
        covered = admission.reserve(ticket, taken)
        # The allowance may just have found that it will never cover these rows, so check them only now.
        row_ids = self._without_unready(backlog.shard, covered)
        lanes = min(backlog.lanes, len(row_ids))
        if 0 < lanes < backlog.lanes:
            admission.shrink(ticket, self._claims(backlog, lanes))
        if (taken and not covered) or (row_ids and not self._gpus.assign(ticket, backlog.job_size(lanes))):
            backlog.put_back(filter(self.run.history.is_unsent, taken), jobs=1)
            self._parked.append(backlog)
            admission.release(ticket, wake=False)
            return None
        if len(covered) < len(taken):
            backlog.put_back(itertools.filterfalse(set(covered).__contains__, taken), jobs=1)
        backlog.is_queued = False
        self._queue(backlog)
        if not row_ids:
            admission.release(ticket)
            return None
        shard = backlog.shard
        number = self.submitter.next_number(shard)
        inputs = self.shared.readiness.inputs(row_ids, f"{shard.shard_id}.{number}")
        repeat_limit = self.shared.holding.lane_limit(shard, row_ids, self.pool) if len(row_ids) > 1 else 0
        return self.submitter.prepare(shard, row_ids, inputs, ticket.devices, repeat_limit, lanes)

    def _take_rows(self, backlog: Backlog) -> list[str]:
        """The rows of the shard's next job. If the pool has turned such rows away, all are blocked instead."""
        run, shard = self.run, backlog.shard
        if obstacle := self._obstacle(shard):
            if row_ids := self._guests.keep(shard, list(filter(run.history.is_unsent, backlog.take_all()))):
                record_unsent(run, shard.shard_id, [blocked(run, row_ids, obstacle)])
                self.shared.releaser.finish(shard, row_ids, {})
            return []
        return backlog.take()

    def _spread(self) -> None:
        """Give idle slots the unstarted rows of a long job."""
        self._rebalancer.watch()
        if self.inbox or self._parked or self.shared.admission.is_waiting(self.name):
            return
        if relief := self._rebalancer.spread():
            self._take_moved(*relief)
            self.wakeup.set()

    def _note_taken_back(self, tracked: TrackedJob) -> None:
        self.shared.admission.note_attempt(self._tickets[tracked.attempt], tracked.attempt)

    def _take_moved(self, tracked: TrackedJob, row_ids: Sequence[str], jobs: int = 0) -> None:
        self._note_taken_back(tracked)
        backlog = self._backlogs[tracked.job.shard_id]
        if not backlog:
            backlog.waiting_since = self.shared.settings.clock()
        backlog.put_back(row_ids, jobs)
        self._queue(backlog)
