"""Follows the scores of a run that is going, stopped or finished. A row counts as soon as its journal has it."""

import copy
from collections.abc import Iterable, Iterator, Mapping

from evalshard.lifecycle.open_attempt import OpenAttempt
from evalshard.model import receipts
from evalshard.model.outcomes import RowResult
from evalshard.scores import kept
from evalshard.scores.grid import Grid
from evalshard.scores.model import Score
from evalshard.scores.rows import Measured
from evalshard.scores.table import PENDING, score_table
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support.errors import abbreviate


class LiveScores:
    """The state and the scores of each row. `refresh` looks only at the rows that have changed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # For each selected row: passed, failed, blocked, skipped, rejected or pending.
        self.states: dict[str, str] = {}
        self.scores: dict[str, list[Score]] = {}
        # The keys and files of each row that gave no score.
        self.left_out: dict[str, list[str]] = {}
        self._closed: dict[Attempt, tuple[Measured, set[str]]] = {}
        self._open: dict[Attempt, OpenAttempt] = {}
        # The ID of a row each time that its state or its scores may have changed.
        self.changed: list[str] = []
        self._rejected: set[str] = set()
        self._receipts_read = 0

    def refresh(self) -> bool:
        """Read what the ledger and the journals have gained. Returns whether they had gained anything."""
        with self.run.ledger.lock:
            self.run.ledger.refresh()
            changed = len(self.run.history.receipts) > self._receipts_read
            if changed:
                self._follow_ledger()
        for attempt in self._open.values():
            ended = attempt.refresh()
            changed |= bool(ended)
            self._read_again(ended)
        return changed

    def table(self) -> Grid:
        history = self.run.history
        grid = score_table(self, self.scores, self.left_out.values())
        if rejected := [row_id for row_id, state in self.states.items() if state == "rejected"]:
            grid.cautions.append(f"Evidence was rejected, so the table leaves out {abbreviate(rejected)}.")
        elif history.reported and history.report_is_current and history.reported.verdict == "rejected":
            grid.cautions.append("Evidence was rejected; `evalshard check` lists every problem.")
        if self.run.plan.is_engineering_check:
            grid.cautions.append(f"A {self.run.plan.stage} is an engineering check, and its scores are not results.")
        return grid

    def open_result(self, row_id: str) -> RowResult | None:
        """The row's result, if it has ended in a job that has not."""
        attempt = self._open_attempt(row_id)
        return attempt.results.get(row_id) if attempt else None

    def frozen(self) -> "LiveScores":
        """A copy whose `table` another thread may make while this one goes on refreshing."""
        frozen, run, history = copy.copy(self), copy.copy(self.run), copy.copy(self.run.history)
        vars(history).update({name: copy.copy(value) for name, value in vars(history).items()})
        run.history, history.current = history, copy.deepcopy(history.current)
        frozen.run, frozen.states, frozen.scores = run, self.states.copy(), self.scores.copy()
        frozen.left_out, frozen.changed = self.left_out.copy(), self.changed.copy()
        return frozen

    def _open_attempt(self, row_id: str) -> OpenAttempt | None:
        attempt = self.run.history.live_attempt_of(row_id)
        return self._open.get(attempt) if attempt else None

    def _follow_ledger(self) -> None:
        run, history = self.run, self.run.history
        added = history.receipts[self._receipts_read :]
        revised = [each for each in added if isinstance(each, receipts.Revised)]
        is_all_new = not self._receipts_read or not all(map(run.only_appends, revised))
        self._receipts_read += len(added)
        problems = history.reported.problems if history.reported and history.report_is_current else ()
        was_rejected, self._rejected = self._rejected, {row_id for problem in problems for row_id in problem.row_ids}
        self._open = {each: self._open.get(each) or OpenAttempt(run, each) for each in history.live_attempts()}
        if is_all_new:
            # A revision may have removed rows.
            self.states, self.scores, self.left_out = {}, {}, {}
            self._read_rows(run.rows)
        else:
            appended = (row.id for each in revised for row in run.revisions[each.number - 1].rows)
            self._read_again(dict.fromkeys([*appended, *_rows_in(added), *was_rejected ^ self._rejected]))

    def _read_again(self, row_ids: Iterable[str]) -> None:
        selected = [row_id for row_id in row_ids if row_id in self.run.rows]
        before = {row_id: (self.states.get(row_id), self.scores.pop(row_id, None)) for row_id in selected}
        for row_id in selected:
            self.left_out.pop(row_id, None)
        self._read_rows(before, before)

    def _read_rows(self, row_ids: Iterable[str], before: Mapping[str, object] = {}) -> None:
        """Add rows that have no entry in `scores` and `left_out`. `before` has their former state and scores."""
        history, states, scores, rejected = self.run.history, self.states, self.scores, self._rejected
        for row_id in row_ids:
            attempt, measured, state = history.accepted_attempt.get(row_id), None, "passed"
            if not attempt or row_id in history.overrides:
                state = history.outcome(row_id) or PENDING
            if attempt:
                if attempt not in self._closed:
                    self._closed[attempt] = kept.scores_of_attempt(self.run, attempt)
                measured, damaged = self._closed[attempt]
                state = "rejected" if row_id in damaged else state
            elif (going := self._open_attempt(row_id)) and row_id in going.results:
                state, measured = going.results[row_id].outcome, going.measured
            states[row_id] = state = "rejected" if row_id in rejected else state
            if measured is not None and state != "rejected":
                if own := measured.scores.get(row_id):
                    scores[row_id] = own
                if row_id in measured.left_out:
                    self.left_out[row_id] = measured.left_out[row_id]
            # Closing a job usually only confirms its passed rows.
            if not before or state != "passed" or before[row_id] != (state, scores.get(row_id)):
                self.changed.append(row_id)


_DECIDING = (
    receipts.AttemptClosed,
    receipts.RowsBlocked,
    receipts.RowsReopened,
    receipts.RowsCancelled,
    receipts.RowsMoved,
)


def _rows_in(added: Iterable[receipts.Receipt]) -> Iterator[str]:
    """The rows whose outcome these receipts may have changed."""
    for receipt in added:
        if isinstance(receipt, receipts.AttemptClosed | receipts.RowsBlocked):
            yield from (row_id for override in receipt.overrides for row_id in override.row_ids)
        if isinstance(receipt, receipts.AttemptClosed):
            yield from receipt.accepted
        if isinstance(receipt, _DECIDING):
            yield from receipt.row_ids
