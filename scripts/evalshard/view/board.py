"""What the live page shows of one run.

The page asks for all `data` once, and then for the `changes` since a place in the list of changed rows. Those bring the
rows' own scores, their cells, averages, marks and trends, and the rows and lines of a new checkpoint. A result costs
the same there in a run of any size.

If they say that the table is `behind`, the page asks for `table`, which brings the marks around a new best, the
decision, the run's digests and, where its layout has changed, the whole table. It asks less often if that takes long.
"""

import secrets
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from evalshard.decide.trial import trial_of
from evalshard.live.scores import LiveScores
from evalshard.manifest.rows import Row
from evalshard.model.layout import Layout
from evalshard.model.outcomes import RowResult
from evalshard.report import decision_notes, page_data, row_details, score_data, scored
from evalshard.report.causes import Causes
from evalshard.report.columns import coded
from evalshard.report.own_files import OwnFiles
from evalshard.scores.cells import table_of
from evalshard.scores.rows import overridden
from evalshard.scores.standing import check
from evalshard.scores.table import PENDING
from evalshard.state.progress import STATES, Pace
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.locks import Lease
from evalshard.view.jobs import Jobs
from evalshard.view.scoreboard import Scoreboard
from evalshard.worker.evidence import RESULT

LOG_BYTES, MOST_SAMPLES = 1 << 16, 1000
_UNDER_WAY = ("running", "queued")


class Board:
    def __init__(self, root: Path) -> None:
        self._plan_stamp = _stamp(root)
        self.run = Run.open(root)
        self._revisions_read = len(self.run.history.revisions)
        self._name = secrets.token_hex(8)
        self._lock, self._table_lock = threading.RLock(), threading.Lock()
        self._scores, self._jobs, self._causes = LiveScores(self.run), Jobs(self.run), Causes(self.run)
        self._pace = Pace(self.run)
        # In the order of the page's list of rows.
        self._rows: list[Row] = []
        self._row_place: dict[str, int] = {}
        self._states: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._work = 0.0
        # The ID of a row each time that it changes, and how many of these there were when a failure last did.
        self._changed: list[str] = []
        self._failures_at = self._scores_read = 0
        for row in self.run.all_rows.values():
            self._append(row)
        self._scoreboard: Scoreboard | None = None
        # The decision's data, after what it was computed from.
        self._decided: tuple[object, dict[str, Any] | None] = None, None
        self._final: tuple[str, dict[str, Any]] | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether the plan was written again or a revision changed earlier rows, so that all must be read afresh."""
        revisions = self.run.history.revisions[self._revisions_read :]
        return not all(map(self.run.only_appends, revisions)) or _stamp(self.run.layout.root) != self._plan_stamp

    @property
    def _is_finished(self) -> bool:
        return self.run.history.report_is_current

    @property
    def _epoch(self) -> str:
        """When this changes, the page asks for all data again."""
        return self.run.ledger.chain if self._is_finished else self._name

    def data(self) -> dict[str, Any]:
        with self._lock:
            self._refresh()
            epoch, is_finished = self._epoch, self._is_finished
        if is_finished:
            return self._verified_data(epoch)
        table = self.table()
        with self._lock:
            state, note, cause = zip(*map(self._row, self._row_place), strict=True)
            columns = {"state": coded(state), "note": coded(note), "cause": coded(cause)}
            whole = {"rows": page_data.named_rows(self._rows) | columns, "since": len(self._changed), "time": None}
            return table | whole | self._status() | {"failures": page_data.causes(self._causes.ranked())}

    def changes(self, epoch: str, since: int, rows: int, table: str, patched: int) -> dict[str, Any]:
        """`rows` is the number of rows that the page has."""
        with self._lock:
            self._refresh()
            if epoch != self._epoch or self._is_finished:
                return {"epoch": self._epoch}
            row_ids, place = dict.fromkeys(self._changed[since:]), self._row_place
            return {
                **self._status(),
                **self._patch(table, patched),
                "epoch": epoch,
                "since": len(self._changed),
                "appended": [(row.id, row.axes) for row in self._rows[rows:]],
                "rows": [(place[row_id], *self._row(row_id)) for row_id in row_ids],
                "results": [(place[row_id], self._scores_in_words(row_id)) for row_id in row_ids],
                "failures": page_data.causes(self._causes.ranked()) if self._failures_at > since else None,
            }

    def table(self, table: str = "", patched: int = 0) -> dict[str, Any]:
        with self._table_lock:
            with self._lock:
                if (board := self._scoreboard) and not self.is_outdated:
                    board.catch_up(self._scores)
                has_work = not board or board.may_be_outgrown or _decision_basis(self._scores) != self._decided[0]
                copy = self._scores.frozen() if has_work else None
            # What takes a look at all rows is done on a copy of the scores, so that `changes` need not wait for it.
            if copy and (not board or board.is_outgrown(copy)):
                board = Scoreboard(copy, self._row_place)
            if copy and (basis := _decision_basis(copy)) != self._decided[0]:
                self._decided = basis, _decision(copy)
            assert board
            with self._lock:
                self._scoreboard, is_new = board, board.name != table
                if not self.is_outdated:
                    board.update(self._scores)
                whole = {"epoch": self._name, "scores": board.first if is_new else None, "decision": self._decided[1]}
                return whole | {"identities": page_data.identities(self.run)} | board.patch(0 if is_new else patched)

    def row(self, row_id: str) -> dict[str, Any]:
        with self._lock:
            run, result = self.run, self._scores.open_result(row_id)
        found = row_details.details(run, row_id, result or _stored_result(run, row_id), LOG_BYTES, MOST_SAMPLES)
        return found | {"logs": self._jobs.remote_logs(row_id, LOG_BYTES) or found["logs"]}

    def _verified_data(self, epoch: str) -> dict[str, Any]:
        with self._table_lock:
            if not self._final or self._final[0] != epoch:
                collected = check(Run.open(self.run.layout.root))
                self._final = epoch, scored.page_of(collected) | {"epoch": epoch, "since": 0}
            return self._final[1]

    def _refresh(self) -> None:
        with self.run.ledger.lock:
            self.run.ledger.refresh()
        if self._is_finished or self.is_outdated:
            return
        # The journals come first, so that a row which has just ended is never taken for queued.
        moved = self._jobs.refresh()
        self._scores.refresh()
        if self.is_outdated:
            return
        for revision in self.run.revisions[self._revisions_read :]:
            self._revisions_read += 1
            for row in revision.rows:
                self._append(row)
        if self._scoreboard:
            self._scoreboard.update(self._scores)
        ended = dict.fromkeys(self._scores.changed[self._scores_read :])
        self._scores_read = len(self._scores.changed)
        for row_id in dict.fromkeys([*ended, *moved]):
            if row_id in self.run.rows:
                self._update(row_id, has_news=row_id in ended)

    def _append(self, row: Row) -> None:
        self._row_place[row.id] = len(self._rows)
        self._rows.append(row)
        self._changed.append(row.id)
        self._states[row.id] = row.selection
        if row.id in self.run.rows:
            self._states[row.id] = "queued"
            self._counts["queued"] += 1
            self._work += self._pace.weight(row.id)

    def _update(self, row_id: str, *, has_news: bool) -> None:
        was, state = self._states[row_id], self._scores.states[row_id]
        if state == PENDING:
            state = self._jobs.states.get(row_id, "queued")
        if state == was and (state in _UNDER_WAY or not has_news):
            return
        self._states[row_id] = state
        self._counts[was] -= 1
        self._counts[state] += 1
        self._work += self._pace.weight(row_id) * ((state in _UNDER_WAY) - (was in _UNDER_WAY))
        self._changed.append(row_id)
        if {was, state} & {"failed", "blocked"}:
            self._failures_at = len(self._changed)
            self._causes.discard(row_id)
            ending = self._scores.open_result(row_id) or self.run.history.overrides.get(row_id)
            if ending and state in ("failed", "blocked"):
                self._causes.add(row_id, state, ending.failure_class or ending.blocker_category, ending.detail)

    def _row(self, row_id: str) -> tuple[str, str, int | None]:
        cause = self._causes.of_row.get(row_id)
        note = self.run.masked(page_data.failure_note(cause, row_id)) if cause else ""
        return self._states[row_id], note, cause.number if cause else None

    def _scores_in_words(self, row_id: str) -> str:
        return score_data.of_row(self._scores.scores.get(row_id, ()), table_of(self.run.plan))

    def _patch(self, table: str, patched: int) -> dict[str, Any]:
        """What has changed in the table that the page has, and whether it should ask for more."""
        board = self._scoreboard
        if not board or board.name != table:
            return {"behind": True}
        return board.patch(patched) | {"behind": board.is_behind or bool(self.run.history.decisions.opened)}

    def _status(self) -> dict[str, Any]:
        run, counts = self.run, self._counts
        done = len(run.rows) - counts["running"] - counts["queued"]
        headline = f"{done:,} of {len(run.rows):,} rows done"
        status = "These results are provisional until the whole run has been verified."
        if has_driver := Lease(run.layout.lock).is_held():
            left_s = self._pace.left_s(self._work, counts["running"], time.monotonic()) if done < len(run.rows) else 0
            headline += f", about {files.duration(round(left_s) or 1)} left" if left_s else ""
        else:
            status = f"No driver is running; the same snakemake command carries on. {status}"
        notes = [f"The running jobs of {pool} cannot be read: {why}" for pool, why in self._jobs.troubles.items()]
        states = dict.fromkeys([*STATES[:-2], *sorted(counts.keys() - {*STATES}), *STATES[-2:]])
        return {
            "head": page_data.head(run, "running" if has_driver else "stopped", headline, status, notes),
            "progress": {"counts": [(state, counts[state]) for state in states]}
            | self._jobs.describe(counts["queued"]),
        }


def _decision_basis(scores: LiveScores) -> object:
    """Changes whenever the decision may have. None if there is no decision."""
    opened = scores.run.history.decisions.opened
    return opened and (len(scores.changed), opened)


def _decision(scores: LiveScores) -> dict[str, Any] | None:
    """Where a `decide` stands, by all rows that have ended."""
    if not (trial := trial_of(scores.run)):
        return None
    # Imported here, since they load numpy.
    from evalshard.report.decision_chart import chart
    from evalshard.scores.decision_evidence import assess

    ended = {row_id for row_id, state in scores.states.items() if state not in (PENDING, "skipped")}
    assessment = assess(scores.run, trial, scores.scores, ended)
    return {"sentences": list(decision_notes.in_words(scores.run, assessment.answer())), "chart": chart(assessment)}


def _stamp(root: Path) -> tuple[int, int] | None:
    plan = Layout(root).plan
    return (plan.stat().st_ino, plan.stat().st_mtime_ns) if plan.exists() else None


def _stored_result(run: Run, row_id: str) -> RowResult | None:
    folder = run.row_dir(row_id) if row_id in run.history.accepted_attempt else None
    if not folder or not OwnFiles(run).has_file(folder / RESULT):
        return None
    return overridden(files.read(folder / RESULT, RowResult), run.history.overrides.get(row_id))
