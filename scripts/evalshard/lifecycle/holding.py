"""Holds back the unstarted rows that share the axis values of a failure which keeps repeating.

Only failures since the driver started count, so a resume tries the held rows.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from evalshard.backends.base import Blocked
from evalshard.backends.pool import Pool
from evalshard.evidence.verify import VerifiedResult
from evalshard.manifest.rows import Row
from evalshard.manifest_kinds import kind_named
from evalshard.model.plan import Shard
from evalshard.state.history import Attempt
from evalshard.state.journal import Journal
from evalshard.state.run import Run
from evalshard.support.errors import count
from evalshard.worker import last_error
from evalshard.worker.repeats import Repeats, Traits, shape, traits

REPEATS = 5
# How much more patient a lane is each time that the rows which it left out are sent again.
PATIENCE = 4


class Holding:
    """One instance serves all pools, and is safe to call from any thread."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._is_on = run.plan.failures_need_evidence and not kind_named(run.plan.manifest_kind).judges_failures
        self._lock = threading.Lock()
        self._repeats = Repeats(REPEATS)
        self._measured: set[str] = set()
        # The rows with a result that have not been looked at yet, and the journals of the live jobs.
        self._unread = list(run.history.accepted_attempt)
        self._journals: dict[Attempt, Journal] = {}
        # Whether rows may have measured something since `_measured` was brought up to date.
        self._is_stale = True
        # How often each row has been sent since there were enough failures to judge.
        self._sent: Counter[str] = Counter()
        self._failures = 0

    def note(self, results: Mapping[str, VerifiedResult]) -> None:
        """Count the failures among the results of an attempt that has just closed."""
        run = self.run
        with self._lock:
            self._is_stale = True
            self._unread += results
            for row_id in results if self._is_on else ():
                override, row = run.history.overrides.get(row_id), run.rows[row_id]
                self._failures += override is not None
                if override and override.outcome == "failed" and override.failure_class != "agent_behavior":
                    error = last_error.read(str(run.row_dir(row_id)))
                    failure = shape(f"{override.failure_class} {override.detail} {error}", row_id, row.axes)
                    self._repeats.note_failure(_traits(row), failure)

    def obstacle(self, row: Row, _pool: str = "") -> Blocked | None:
        if not self._repeats.has_suspects or row.id in self.run.history.retries_used:
            return None
        with self._lock:
            if self._is_stale:
                self._note_measured()
            found = self._repeats.suspect(_traits(row))
        if not found:
            return None
        alike = ", ".join(f"{axis}={value}" for axis, value in sorted(found[0]) if axis) or "this command"
        return Blocked(
            f"held back: {count(found[1], 'row')} with {alike} failed in the same way and measured nothing, and none "
            "passed; a resume tries the held rows"
        )

    def reason_to_withdraw(self, row_ids: Iterable[str]) -> str:
        """Why a job that is still queued should not start. Empty unless all of its rows are held back."""
        reason = ""
        for row_id in row_ids:
            if not (obstacle := self.obstacle(self.run.rows[row_id])):
                return ""
            reason = obstacle.reason
        return reason

    def lane_limit(self, shard: Shard, row_ids: Sequence[str], pool: Pool) -> int:
        """After how many equal failures a lane of these rows' job leaves similar rows out; 0 is never."""
        if not self._is_on:
            return 0
        # Local jobs all start at once and are cheap to send again, so they share the failures that it takes.
        row = self.run.representative_row(shard)
        slots = pool.slots(row) if pool.is_local else 1
        # A single failure must not end a job that has loaded a model.
        least = 2 if row.started_services or not pool.sidecars.keys().isdisjoint(row.needs) else 1
        with self._lock:
            # Patience grows only once the driver has seen enough failures to judge, and still sends the rows.
            times = 0
            if self._failures >= REPEATS:
                times = min(self._sent[row_id] for row_id in row_ids)
                self._sent.update(row_ids)
            return int(max(least, math.ceil(REPEATS / slots)) * PATIENCE**times)

    def _note_measured(self) -> None:
        run, history = self.run, self.run.history
        found, self._unread = set(filter(history.has_measured, self._unread)), []
        live = history.live_attempts()
        self._journals = {each: self._journals.get(each) or Journal(run.layout.attempt(*each.key)) for each in live}
        for journal in self._journals.values():
            found.update(row_id for row_id, outcome in journal.refresh().outcomes.items() if outcome == "passed")
        for row_id in filter(run.rows.__contains__, found - self._measured):
            self._repeats.note_measured(_traits(run.rows[row_id]))
        self._measured |= found
        self._is_stale = False


def _traits(row: Row) -> Traits:
    return traits(row.id, row.argv, row.axes)
