"""Runs a dispatcher for each pool, and stops them.

Each pool has a thread of its own, so that a cluster that does not answer holds up no other.
"""

import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from evalshard.decide.trial import trial_of
from evalshard.lifecycle.admission import Admission
from evalshard.lifecycle.dispatcher import Dispatcher, Shared
from evalshard.lifecycle.holding import Holding
from evalshard.lifecycle.inputs import InputGuard
from evalshard.lifecycle.overflow import Whereabouts
from evalshard.lifecycle.readiness import Readiness
from evalshard.lifecycle.release import Releaser
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.model.plan import Shard
from evalshard.placement.planner import overflow_pools
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support.errors import abbreviate, count

STOP_WAIT_S = 15.0
# How often the ledger is read for a request from `evalshard stop`.
STOP_CHECK_S = 0.25


class Lifecycle:
    def __init__(
        self, run: Run, settings: LifecycleSettings, shards: Sequence[Shard] | None = None, more: Sequence[Attempt] = ()
    ) -> None:
        """Adopt the live jobs of `shards`, or of all shards if none are given, and `more` jobs."""
        self.run, self.site = run, settings.site
        shards = run.plan.shards if shards is None else shards
        inputs, holding = InputGuard(run), Holding(run)
        self._readiness = Readiness(
            run, settings.config, settings.site, [holding.obstacle, inputs.obstacle, *settings.obstacles]
        )
        self._decider = None
        if trial := trial_of(run):
            from evalshard.lifecycle.deciding import Decider

            self._decider = Decider(run, trial, self.site, self._deliver, self._wake_all)
        self.releaser = Releaser(run, self._readiness, self._decider.deliver if self._decider else self._deliver)
        self._halting = threading.Event()
        # Set by `halt`: each thread ends once it has no job left to stop.
        self._winding_down = False
        self._threads: dict[str, threading.Thread] = {}
        self._poolless: deque[tuple[Shard, Sequence[str]]] = deque()
        self._poolless_lock = threading.RLock()
        admission = Admission(self._wake_all, settings.allowance)
        self._whereabouts = Whereabouts(self._deliver)
        streams = self._decider.streams if self._decider else None
        self._shared = shared = Shared(
            run,
            settings,
            inputs,
            self._readiness,
            admission,
            self.releaser,
            self._halting,
            holding,
            self._whereabouts,
            streams,
        )
        placed = self._by_possible_pool(shards)
        # A job is followed on the pool that it was sent to, wherever the plan now places its shard.
        live = [attempt for shard in shards for attempt in run.history.live_attempts(shard.shard_id)]
        live += more
        used = {*placed, *(attempt.opened.pool for attempt in live)}
        self.dispatchers = {name: Dispatcher(shared, name, placed[name]) for name in self.site.pools if name in used}
        for attempt in live:
            self.dispatchers[attempt.opened.pool].adopt(attempt)

    def _by_possible_pool(self, shards: Sequence[Shard]) -> defaultdict[str, list[Shard]]:
        """Each shard under its own pool, and under those to which it may overflow."""
        placed = defaultdict(list)
        for shard in shards:
            row = self.run.representative_row(shard)
            for name in (shard.pool, *overflow_pools(row, shard.pool, self.site.pools)):
                placed[name].append(shard)
        return placed

    def want(self, shard_ids: Iterable[str]) -> None:
        """Run these shards, each as soon as its producers have finished."""
        with self._decider.lock if self._decider else contextlib.nullcontext():
            self.releaser.want(shard_ids)

    def offer(self, callbacks: Mapping[str, Callable[[], None]]) -> None:
        """Run these shards unless they have begun. Call each one's callback once it is published."""
        self.releaser.offer(callbacks)

    def add(self, shards: Sequence[Shard], on_published: Callable[[str], None]) -> None:
        """Run the shards of a revision that was made after `serve`."""
        for name, own in self._by_possible_pool(shards).items():
            if name not in self.dispatchers:
                # A new dictionary, since other threads may be going through the old one.
                self.dispatchers = self.dispatchers | {name: Dispatcher(self._shared, name, [])}
                self._start_pool(name)
            self.dispatchers[name].expect(own)
        self.releaser.add({shard.shard_id: partial(on_published, shard.shard_id) for shard in shards})

    def _deliver(self, shard: Shard, row_ids: Sequence[str]) -> None:
        for name, own in self._whereabouts.by_pool(shard, row_ids).items():
            if dispatcher := self.dispatchers.get(name):
                dispatcher.inbox.append((shard, own))
                dispatcher.wakeup.set()
            else:
                self._block_poolless(shard, own)

    def _block_poolless(self, shard: Shard, row_ids: Sequence[str]) -> None:
        """Block rows whose pool has left the site."""
        with self._poolless_lock:
            # Finishing rows delivers their consumers. The outermost call takes them, so a long chain does not recurse.
            is_outermost = not self._poolless
            self._poolless.append((shard, row_ids))
            while is_outermost and self._poolless:
                shard, row_ids = self._poolless[0]
                self._readiness.block_unready(shard, list(filter(self.run.history.is_unsent, row_ids)))
                self.releaser.finish(shard, row_ids, {})
                self._poolless.popleft()

    def _wake_all(self) -> None:
        for dispatcher in self.dispatchers.values():
            dispatcher.wakeup.set()

    def serve(self, on_error: Callable[[Exception], None], on_stop: Callable[[], None] | None = None) -> None:
        """Start the threads. Once `evalshard stop` asks, no further job is submitted and `on_stop` is called."""
        self._on_error = on_error
        if on_stop:
            # Check before any job is submitted, since the stop may have been asked for while we started up.
            self._notice_stop()
        for name in self.dispatchers:
            self._start_pool(name)
        if self._decider:
            self.start_thread("decide", partial(self._decider.serve, self._halting))
        if on_stop:
            self.start_thread("stop requests", partial(self._await_stop, on_stop))

    def start_thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Do `work` beside the pools. An error goes to the handler that `serve` was given."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._on_error(error)

        thread = threading.Thread(target=guarded, daemon=True, name=name)
        thread.start()
        return thread

    def _start_pool(self, name: str) -> None:
        self._threads[name] = self.start_thread(f"pool {name}", partial(self._dispatch, self.dispatchers[name]))

    def _dispatch(self, dispatcher: Dispatcher) -> None:
        tracker = dispatcher.tracker
        while True:
            dispatcher.wakeup.clear()
            if self._winding_down and not (tracker.stopping and tracker.jobs):
                return
            pause = dispatcher.step()
            if self._winding_down:
                pause = min(pause, 0.1)
            dispatcher.wakeup.wait(None if pause == math.inf else pause)

    def _notice_stop(self) -> bool:
        self.run.ledger.refresh()
        if self.run.is_asked_to_stop:
            self._halting.set()
        return self.run.is_asked_to_stop

    def _await_stop(self, on_stop: Callable[[], None]) -> None:
        cancellations = 0
        while not self._notice_stop():
            if cancellations != (cancellations := len(self.run.history.cancellations)):
                self._wake_all()
            time.sleep(STOP_CHECK_S)
        on_stop()

    def halt(
        self, *, remote_too: bool, wait_s: float = STOP_WAIT_S, on_error: Callable[[Exception], None] | None = None
    ) -> str:
        """Submit nothing more, and stop the jobs on this machine or everywhere. Returns what became of the jobs.

        Give `on_error` if `serve` has not been called, to have the threads started that do the stopping.
        """
        pools = self.site.pools
        chosen = {name: each.tracker for name, each in self.dispatchers.items() if remote_too or pools[name].is_local}
        before = sum(len(tracker.jobs) for tracker in chosen.values())
        self._halting.set()
        for tracker in chosen.values():
            tracker.stopping, tracker.polls.due, tracker.sends.due = True, 0, 0
        self._winding_down = True
        self._wake_all()
        if on_error:
            self.serve(on_error)
        deadline = time.monotonic() + wait_s
        for name in chosen.keys() & self._threads.keys():
            self._threads[name].join(max(0, deadline - time.monotonic()))
        stuck = [name for tracker in chosen.values() for name in list(tracker.jobs)]
        left = sum(len(each.tracker.jobs) for name, each in self.dispatchers.items() if name not in chosen)
        outcome = f"stopped {count(max(0, before - len(stuck)), 'job')}"
        if stuck:
            outcome += f"; not yet known to have ended: {abbreviate(stuck)}"
        if left:
            outcome += f"; left {count(left, 'remote job')} running"
        return outcome

    def carry_out_cancellations(self, is_done: Callable[[], bool]) -> None:
        """In place of a driver, follow only the jobs that have cancelled rows, and submit nothing."""
        self._halting.set()
        for tracker in (each.tracker for each in self.dispatchers.values()):
            tracker.may_submit = False
            for name, tracked in list(tracker.jobs.items()):
                if self.run.history.cancelled.isdisjoint(tracked.attempt.row_ids):
                    del tracker.jobs[name]
        while True:
            for dispatcher in self.dispatchers.values():
                dispatcher.step()
            if is_done():
                return
            time.sleep(STOP_CHECK_S)

    @property
    def is_idle(self) -> bool:
        return not any(each.tracker.jobs for each in self.dispatchers.values())
