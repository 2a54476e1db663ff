"""The state of a run, as it follows from the ledger alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from evalshard.model import receipts
from evalshard.model.identity import Conditions
from evalshard.model.outcomes import Outcome, OutcomeOverride
from evalshard.model.versions import Version
from evalshard.state.decisions import SKIPPED, Decisions
from evalshard.worker.outcomes import CANCELLED

# The grounds of a retry that gets the next value of the row's `mem_mb`.
MORE_MEMORY = "more_memory"
R = TypeVar("R", bound=receipts.AttemptReceipt)


@dataclass(eq=False)
class Attempt:
    """Our record of one job: some of a shard's rows, sent to a pool once."""

    opened: receipts.AttemptOpened
    job_id: str = ""
    started_at: str = ""
    finished_at: str = ""
    stop: receipts.StopRequested | None = None
    flag: str = ""
    closed: receipts.AttemptClosed | None = None
    # Rows for which this attempt's evidence no longer counts.
    voided: set[str] = field(default_factory=set)
    # By row ID, where they differ from `opened.conditions`.
    conditions: dict[str, Conditions] = field(default_factory=dict)
    # Rows that were asked to run again after this attempt.
    reopened: set[str] = field(default_factory=set)
    # Whether a report was written after it was closed.
    is_reported: bool = False
    # The run's revision when it was opened.
    revision: int = 0
    # Rows that were changed, redone or removed while it was live. What it does with them gives them no outcome.
    superseded: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # The rows that it was given, less those that have moved to other jobs.
        self.row_ids = self.opened.row_ids
        self.lanes = max(1, self.opened.lanes)

    @property
    def current_row_ids(self) -> list[str]:
        return [row_id for row_id in self.row_ids if row_id not in self.superseded]

    @property
    def shard_id(self) -> str:
        return self.opened.shard_id

    @property
    def number(self) -> int:
        return self.opened.attempt

    @property
    def key(self) -> tuple[str, int]:
        return self.opened.shard_id, self.opened.attempt

    def receipt(self, kind: type[R], **values: Any) -> R:
        """A later receipt of this attempt, which repeats what its first one says about it."""
        repeated = {name: getattr(self.opened, name) for name in receipts.AttemptReceipt.__struct_fields__}
        repeated.update(row_ids=self.row_ids, job_id=self.job_id, state=kind.__struct_config__.tag)
        repeated.update(started_at=self.started_at, finished_at=self.finished_at)
        return kind(**repeated | values)


@dataclass
class Current:
    """The variables, services and inputs as they were last seen. The fields are those of `Looked`."""

    variables: dict[str, str] = field(default_factory=dict)
    services: dict[str, dict[str, str]] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    added: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By path, in the order in which they were first seen.
    versions: dict[str, list[Version]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    # How often a variable, a service or an input has been seen with another value than before.
    changes: int = 0

    def update(self, looked: receipts.Looked) -> None:
        services = ((self.services.get(pool, {}), seen) for pool, seen in looked.services.items())
        for before, seen in ((self.variables, looked.variables), (self.inputs, looked.inputs), *services):
            self.changes += sum(before.get(name, value) != value for name, value in seen.items())
        for version in looked.versions:
            self.versions.setdefault(version.path, []).append(version)
        for pool, seen in looked.services.items():
            self.services.setdefault(pool, {}).update(seen)
        self.variables |= looked.variables
        self.inputs |= looked.inputs
        self.added |= looked.added
        self.files |= looked.files


class RemovedRow(NamedTuple):
    """What a row had when it left the manifest. It gets that back if it returns."""

    shard_id: str
    attempt: Attempt | None
    override: OutcomeOverride | None


class History:
    def __init__(self) -> None:
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        # By row ID, the attempts that it was in and did not move out of.
        self.attempts_of: dict[str, list[Attempt]] = {}
        # By shard and number, the attempts whose jobs may still be queued or running.
        self._live: dict[str, dict[int, Attempt]] = defaultdict(dict)
        # By row ID. A row that has neither an accepted attempt nor an override is open: it still has to run.
        self.accepted_attempt: dict[str, Attempt] = {}
        self.overrides: dict[str, OutcomeOverride] = {}
        # The number of the attempt in which a row got its override; 0 if it was never sent.
        self.overridden_in: dict[str, int] = {}
        # The grounds of each automatic retry that a row has had since it was last reopened.
        self.retries_used: dict[str, list[str]] = {}
        # How often a row has moved on to its next `mem_mb`.
        self.memory_steps: Counter[str] = Counter()
        # How often a row went again after a failure that measured nothing, by itself or because a person asked.
        self.unmeasured_retries: Counter[str] = Counter()
        # The last `evalshard retry` of each row.
        self.retries: dict[str, receipts.RowsRetried] = {}
        # Rows that were run again after an agent_behavior failure.
        self.retried_after_failure: set[str] = set()
        self.published: dict[str, receipts.ShardPublished] = {}
        self.current = Current()
        # Every receipt so far, for those who follow a run.
        self.receipts: list[receipts.Receipt] = []
        self.revisions: list[receipts.Revised] = []
        self.removed: dict[str, RemovedRow] = {}
        # How each passed row differs from the one that the manifest now has under its ID.
        self.edited: dict[str, str] = {}
        # The last revision in which other `scores` changed each row's outcome.
        self.rescored_in: dict[str, int] = {}
        # The last revision that had a row start afresh, and the last that did so for a `redo`.
        self.restarted_in: dict[str, int] = {}
        self.redone_in: dict[str, int] = {}
        self.planned: list[receipts.PlanSaved] = []
        self.changes: list[receipts.ChangeNoticed] = []
        self.policy_records: list[receipts.PolicyRecorded] = []
        self.reported: receipts.Reported | None = None
        # Whether the report was written after the last event that could change it.
        self.report_is_current = False
        # The chain digest of the last receipt that says something about rows.
        self.last_evidence = ""
        # Every request to a driver to end.
        self.halts: list[receipts.HaltRequested] = []
        # The rows that `evalshard stop` has cancelled, until they are reopened, and all that it ever named, in order.
        self.cancelled: set[str] = set()
        self.cancellations: list[str] = []
        self.decisions = Decisions()

    @property
    def has_skipped_rows(self) -> bool:
        return any(self.outcome(row_id) == "skipped" for row_id in self.decisions.skipping.copy())

    def outcome(self, row_id: str) -> Outcome | None:
        if override := self.overrides.get(row_id):
            return override.outcome
        return "passed" if row_id in self.accepted_attempt else None

    def has_measured(self, row_id: str) -> bool:
        """Whether the row passed, or failed in a way that is a result."""
        override = self.overrides.get(row_id)
        return override.failure_class == "agent_behavior" if override else row_id in self.accepted_attempt

    def is_unsent(self, row_id: str) -> bool:
        """Whether the row is open and in no live job."""
        if row_id in self.accepted_attempt or row_id in self.overrides or row_id in self.removed:
            return False
        attempts = self.attempts_of.get(row_id)
        return not attempts or attempts[-1].closed is not None

    def live_attempt_of(self, row_id: str) -> Attempt | None:
        """The attempt that may still give the row its outcome."""
        attempts = self.attempts_of.get(row_id)
        is_live = attempts and attempts[-1].closed is None and row_id not in attempts[-1].superseded
        return attempts[-1] if attempts and is_live else None

    def all_attempts(self) -> list[Attempt]:
        return [attempt for attempts in list(self.attempts.values()) for attempt in attempts]

    def live_attempts(self, shard_id: str = "") -> list[Attempt]:
        """The attempts whose jobs may still be queued or running: of one shard, or of all."""
        by_shard = [self._live.get(shard_id, {})] if shard_id else list(self._live.values())
        return [attempt for live in by_shard for attempt in list(live.values())]

    def apply(self, receipt: receipts.Receipt, chain: str) -> None:
        self.receipts.append(receipt)
        if isinstance(receipt, receipts.HaltRequested):
            self.halts.append(receipt)
            return
        self.report_is_current = isinstance(receipt, receipts.Reported)
        if not isinstance(receipt, receipts.PlanSaved):
            self.last_evidence = chain
        match receipt:
            case receipts.AttemptOpened():
                self._open(Attempt(receipt, revision=len(self.revisions)))
                self.published.pop(receipt.shard_id, None)
                if (given := receipt.conditions) and (given.variables or given.services):
                    self.current.update(
                        receipts.Looked(variables=given.variables, services={receipt.pool: given.services})
                    )
            case receipts.Looked():
                self.current.update(receipt)
                self.decisions.is_current = False
            case receipts.DecisionOpened():
                self.decisions.open(receipt)
            case receipts.Answered():
                self.decisions.answer, self.decisions.is_current = receipt.answer, True
            case receipts.Revised():
                self._revise(receipt)
            case receipts.JobSubmitted():
                self._attempt(receipt).job_id = receipt.job_id
            case receipts.JobRunning() | receipts.JobEnded():
                attempt = self._attempt(receipt)
                attempt.started_at, attempt.finished_at = receipt.started_at, receipt.finished_at
            case receipts.RowsCancelled():
                open_rows = [row_id for row_id in receipt.row_ids if not self.outcome(row_id)]
                if isinstance(receipt, receipts.RowsSkipped):
                    self.decisions.skipping.update(open_rows)
                self.cancelled.update(open_rows)
                self._fail_cancelled(filter(self.is_unsent, open_rows), 0)
                self.cancellations += open_rows
            case receipts.JobWidened():
                self._attempt(receipt).lanes = receipt.lanes
            case receipts.RowsMoved():
                self._move(receipt)
            case receipts.JobFlagged():
                self._attempt(receipt).flag = receipt.reason
            case receipts.StopRequested():
                self._attempt(receipt).stop = receipt
            case receipts.AttemptClosed():
                self._close(receipt)
            case receipts.RowsBlocked():
                self._override(receipt)
            case receipts.ShardPublished():
                self.published[receipt.shard_id] = receipt
            case receipts.RowsReopened():
                self._reopen(receipt)
            case receipts.Reported():
                self.reported = receipt
                for attempt in self.all_attempts():
                    attempt.is_reported = attempt.closed is not None
                self.planned.append(receipt)
            case receipts.PlanSaved():
                self.planned.append(receipt)
            case receipts.ChangeNoticed():
                self.changes.append(receipt)
            case receipts.PolicyRecorded():
                self.policy_records.append(receipt)

    def _attempt(self, receipt: receipts.AttemptReceipt) -> Attempt:
        return self.attempts[receipt.shard_id][receipt.attempt - 1]

    def _open(self, attempt: Attempt) -> None:
        self.attempts[attempt.shard_id].append(attempt)
        self._live[attempt.shard_id][attempt.number] = attempt
        for row_id in attempt.row_ids:
            self.attempts_of.setdefault(row_id, []).append(attempt)
        # A row that was cancelled while its job was being prepared is dealt with as any other in a live job.
        for row_id in self.cancelled.intersection(attempt.row_ids) if self.cancelled else ():
            self.overrides.pop(row_id, None)
            self.cancellations.append(row_id)

    def _fail_cancelled(self, row_ids: Iterable[str], number: int) -> None:
        """Fail or skip the cancelled ones among these rows, which are in no job after the attempt of this number."""
        for row_id in self.cancelled.intersection(row_ids) if self.cancelled else ():
            if self.outcome(row_id) not in (None, "blocked", "skipped"):
                self.decisions.skipping.discard(row_id)
            elif row_id in self.decisions.skipping:
                self.overridden_in[row_id] = number
                self.overrides[row_id] = OutcomeOverride(row_ids=(row_id,), outcome="skipped", detail=SKIPPED)
            else:
                self.overridden_in[row_id] = number
                self.overrides[row_id] = OutcomeOverride(
                    row_ids=(row_id,), outcome="failed", failure_class="infrastructure", detail=CANCELLED
                )

    def _move(self, receipt: receipts.RowsMoved) -> None:
        attempt, moved = self._attempt(receipt), set(receipt.row_ids)
        attempt.row_ids = tuple(row_id for row_id in attempt.row_ids if row_id not in moved)
        for row_id in moved:
            self.attempts_of[row_id].remove(attempt)
        self._fail_cancelled(moved, 0)

    def _close(self, receipt: receipts.AttemptClosed) -> None:
        # Apply the overrides first. Another thread would take an accepted row without its override for passed.
        self._override(receipt)
        attempt = self._attempt(receipt)
        for group in receipt.conditions:
            attempt.conditions.update(dict.fromkeys(group.row_ids, group.conditions))
        self.accepted_attempt.update(dict.fromkeys(_counting(receipt.accepted, attempt), attempt))
        for row_id in _counting(receipt.retrying, attempt):
            grounds = receipt.retry_grounds.get(row_id, "infrastructure")
            self.retries_used.setdefault(row_id, []).append(grounds)
            self.memory_steps[row_id] += grounds == MORE_MEMORY
        self.unmeasured_retries.update(_counting(receipt.retrying, attempt))
        attempt.voided.update(receipt.voided)
        self._fail_cancelled(attempt.row_ids, attempt.number)
        attempt.closed = receipt
        live = self._live[attempt.shard_id]
        live.pop(attempt.number, None)
        if not live:
            # So that listing the live attempts takes no longer as more shards finish.
            del self._live[attempt.shard_id]

    def _override(self, receipt: receipts.AttemptClosed | receipts.RowsBlocked) -> None:
        for override in receipt.overrides:
            row_ids = _counting(override.row_ids, self._attempt(receipt)) if receipt.attempt else override.row_ids
            self.overridden_in.update(dict.fromkeys(row_ids, receipt.attempt))
            self.overrides.update(dict.fromkeys(row_ids, override))
            if isinstance(receipt, receipts.RowsBlocked):
                self._fail_cancelled(override.row_ids, receipt.attempt)

    def _reopen(self, receipt: receipts.RowsReopened) -> None:
        self.published.pop(receipt.shard_id, None)
        reopened = set(receipt.row_ids)
        for row_id in receipt.voided:
            # A row that does not run again has lost only the evidence of an earlier attempt, as before a redo.
            intact = () if row_id in reopened else (self.accepted_attempt.get(row_id), self.live_attempt_of(row_id))
            for attempt in self.attempts_of.get(row_id, ()):
                if attempt not in intact:
                    attempt.voided.add(row_id)
            if row_id in self.removed:
                self.removed[row_id] = RemovedRow(self.removed[row_id].shard_id, None, None)
        for row_id in receipt.row_ids:
            self._take_outcome(row_id, is_retry=True)
            if isinstance(receipt, receipts.RowsRetried):
                self.retries[row_id] = receipt

    def _take_outcome(self, row_id: str, *, is_retry: bool) -> None:
        outcome = self.outcome(row_id)
        # Every resume reopens blocked rows. That matters only if an answer may have counted them.
        had_result = outcome in ("passed", "failed") or (outcome == "blocked" and self.decisions.answer is not None)
        self.decisions.note_reopened(row_id, had_result=had_result)
        for attempt in self.attempts_of.get(row_id, ()):
            attempt.reopened.add(row_id)
        self.accepted_attempt.pop(row_id, None)
        override = self.overrides.pop(row_id, None)
        self.retries_used.pop(row_id, None)
        self.edited.pop(row_id, None)
        self.cancelled.discard(row_id)
        if is_retry and override and override.outcome == "failed":
            if override.failure_class == "agent_behavior":
                self.retried_after_failure.add(row_id)
            else:
                self.unmeasured_retries[row_id] += 1

    def _revise(self, receipt: receipts.Revised) -> None:
        self.revisions.append(receipt)
        self.decisions.is_current = False
        self.decisions.disturbed.update(receipt.rescored)
        for shard_id in receipt.shard_ids:
            self.published.pop(shard_id, None)
        for row_id in (*receipt.removed, *receipt.restarted):
            if attempt := self.live_attempt_of(row_id):
                attempt.superseded.add(row_id)
                attempt.reopened.add(row_id)
        for row_id, shard_id in receipt.removed.items():
            had = RemovedRow(shard_id, self.accepted_attempt.pop(row_id, None), self.overrides.pop(row_id, None))
            self.edited.pop(row_id, None)
            self.cancelled.discard(row_id)
            if shard_id:
                self.removed[row_id] = had
        for row_id in receipt.returned:
            had = self.removed.pop(row_id)
            self.accepted_attempt.update({row_id: had.attempt} if had.attempt else {})
            self.overrides.update({row_id: had.override} if had.override else {})
        retried = set(receipt.retried)
        for row_id in receipt.restarted:
            self._take_outcome(row_id, is_retry=row_id in retried)
            self.memory_steps.pop(row_id, None)
            self.restarted_in[row_id] = receipt.number
        self.redone_in.update(dict.fromkeys(receipt.redo.row_ids if receipt.redo else (), receipt.number))
        for row_id in receipt.rescored:
            self.overrides.pop(row_id, None)
            self.rescored_in[row_id] = receipt.number
        for override in receipt.overrides:
            self.overrides.update(dict.fromkeys(override.row_ids, override))
        if receipt.edited:
            self.edited = {row_id: why for row_id, why in (self.edited | receipt.edited).items() if why}


def _counting(row_ids: tuple[str, ...], attempt: Attempt) -> tuple[str, ...]:
    """Those of the rows whose outcome the attempt still decides."""
    return tuple(each for each in row_ids if each not in attempt.superseded) if attempt.superseded else row_ids
