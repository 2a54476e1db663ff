"""Reads the signals of evalshard's own jobs from their runs' ledgers and rows, instead of the jobs' logs."""

import glob
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from evalshard.lifecycle.jobs import HEARTBEAT_S
from evalshard.live.rows import LiveRows
from evalshard.model.layout import Layout
from evalshard.model.outcomes import Verdict
from evalshard.model.plan import PoolRecord
from evalshard.state.history import Attempt
from evalshard.state.progress import Progress
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.errors import UserError, abbreviate, count, explain
from evalshard.support.tracebacks import Traceback, first_traceback_in
from evalshard.sweep.host_script import text_of
from evalshard.sweep.model import Job, Signals
from evalshard.sweep.settings import EVAL, OTHER, JobType, Settings
from evalshard.worker.evidence import LOGS, RESULT, last_beat_line, stalled_rows

# Matches the name of an evalshard job, and captures the start of its run's random ID.
NAME = re.compile(r"es-(?:[a-z0-9-]+-)?([0-9a-f]{10})(?:-|$)")
MAX_LOGS_READ, LOG_BYTES = 200, 1 << 15
MISSED_BEATS = 3
_FINAL = get_args(Verdict)


class RowsSummary(NamedTuple):
    """The signals, flags and tracebacks of some rows of a run."""

    signals: Signals
    details: dict[str, str]
    silent_s: float | None
    # By row ID, for the failed rows whose logs were read.
    tracebacks: dict[str, Traceback]


def summarise_rows(live: LiveRows, progress: Progress, states: Mapping[str, str], kind: JobType) -> RowsSummary:
    """Summarise the rows in `states`, which maps each row's ID to its state."""
    run, by_state = live.run, defaultdict(list)
    for row_id, state in states.items():
        by_state[state].append(row_id)
    passed, failed = len(by_state["passed"]), by_state["failed"]
    signals: Signals = {"done": passed + len(failed), "total": len(states)}
    if passed or failed:
        signals["rows_passed"] = passed
    tracebacks, quick = {}, []
    for row_id in failed[:MAX_LOGS_READ]:
        folder = run.row_dir(row_id)
        if folder and (found := first_traceback_in(folder / "stderr.log", LOG_BYTES)):
            tracebacks[row_id] = found
        if folder and _duration_s(folder) < kind.quick_failure_s:
            quick.append(row_id)
    names = Counter(found.name for found in tracebacks.values() if found.name not in kind.expected_exceptions)
    if names:
        signals["commonest_exception"] = names.most_common(1)[0][0]
    overrides = run.history.overrides
    unscored = [each for each in failed if each in overrides and overrides[each].detail.startswith("scores:")]
    silences = {each: live.silence_s(each) for each in by_state["running"]}
    too_quiet = {each for each, silent_s in silences.items() if 0 < kind.silence_s < (silent_s or 0)}
    problems = {
        "stalled": ([each for each in silences if each in progress.stalled or each in too_quiet], "stalled"),
        "rows_failed": ([each for each in failed if not run.rows[each].optional], "failed"),
        "failed_at_once": ([] if passed else sorted(set(quick) - set(unscored)), "failed at once, and none passed"),
        "no_score": (unscored, "ended with no numeric score"),
    }
    details = {
        flag: f"{count(len(ids), 'row')} {what}: {abbreviate(ids)}" for flag, (ids, what) in problems.items() if ids
    }
    silent_s = min((each for each in silences.values() if each is not None), default=None)
    return RowsSummary(signals, details, silent_s, tracebacks)


def heartbeat_flags(job: Job, log: str, last_unix: float | None, limit_s: float) -> dict[str, str]:
    """Flag one of our pods as stalled if its last heartbeat names stalled rows, or is too old."""
    if job.state != "running" or not (beat := last_beat_line(log)):
        return {}
    if row_ids := stalled_rows(beat):
        return {"stalled": f"{count(len(row_ids), 'row')} stalled: {abbreviate(row_ids)}"}
    silent_s = time.time() - last_unix if last_unix else 0
    is_dead = limit_s and silent_s > max(limit_s, MISSED_BEATS * HEARTBEAT_S)
    return {"stalled": f"no heartbeat for {files.duration(silent_s)}"} if is_dead else {}


class RowLogReader:
    """Reads signals from the logs of running rows. A row has the job type that its ID matches, or else `eval`."""

    def __init__(self, live: LiveRows, settings: Settings) -> None:
        self._live, self._settings, self._left = live, settings, MAX_LOGS_READ
        self._readers = settings.readers()

    def read(self, row_id: str) -> dict[str, Any]:
        self._left -= 1
        if self._left < 0:
            return {}
        name = self._settings.type_of(row_id)
        name = EVAL if name == OTHER else name
        pieces = (self._live.log(row_id, log, -LOG_BYTES) for log in reversed(LOGS))
        texts = [text_of(each.data, each.start) for each in pieces]
        found = self._readers[name].read(texts, whole=False)
        counts = self._settings.types[name].counts
        return {"counts": counts, "signals": found["signals"], "flags": list(found["flags"]), "details": found["flags"]}


class _Duration(msgspec.Struct):
    duration_s: float


def _duration_s(folder: Path) -> float:
    try:
        return files.read(folder / RESULT, _Duration).duration_s
    except (UserError, OSError):
        return float("inf")


class _PlanHeader(msgspec.Struct):
    run_uid: str
    state: str
    pools: dict[str, PoolRecord]


class RunFolders:
    """The run folders that this machine can read. Each is opened only when it is needed."""

    def __init__(self, base: Path, patterns: Iterable[str]) -> None:
        self.problems: list[str] = []
        self._base, self._patterns = base, patterns
        self._headers: dict[Path, _PlanHeader | None] = {}
        self._open: dict[Path, Run | None] = {}

    @property
    def found(self) -> bool:
        return bool(self._headers)

    def using(self, backend: str, since_unix: float) -> list[Run]:
        """The runs that have a pool of this backend, and are unfinished or were active after `since_unix`."""
        self._discover(())
        roots = [
            root
            for root, head in self._headers.items()
            if head
            and any(pool.backend == backend for pool in head.pools.values())
            and (head.state not in _FINAL or Layout(root).ledger.stat().st_mtime >= since_unix)
        ]
        return [run for root in roots if (run := self._run(root))]

    def add_signals(self, jobs: Iterable[Job], kind: JobType) -> None:
        """Give each of evalshard's own jobs the signals of its rows."""
        by_uid = defaultdict(list)
        for job in jobs:
            if match := NAME.match(job.name):
                by_uid[match[1]].append(job)
        if by_uid:
            paths = (path for each in by_uid.values() for job in each for path in (job.log, job.workdir))
            self._discover({path.rpartition("/ops/")[0] for path in paths if "/ops/" in path})
        roots = {head.run_uid[:10]: root for root, head in self._headers.items() if head}
        for uid, run_jobs in by_uid.items():
            if uid in roots and (run := self._run(roots[uid])):
                live = LiveRows(run)
                progress = live.progress()
                attempts = run.history.all_attempts()
                known = {key: each for each in attempts for key in _names(each)}
                for job in run_jobs:
                    job.run_root = str(roots[uid])
                    # Match an array element by ID only, because all elements have the first one's name.
                    if attempt := known.get(job.job_id) or known.get("" if "_" in job.job_id else job.name):
                        _add_row_signals(job, live, progress, attempt, kind)

    def _discover(self, more: Collection[str]) -> None:
        folders = [each for pattern in self._patterns for each in _matches(self._base, pattern)]
        for root in map(Path, [*folders, *more]):
            if root not in self._headers and os.path.isfile(Layout(root).plan):
                try:
                    self._headers[root] = files.read(Layout(root).plan, _PlanHeader)
                except (UserError, OSError) as error:
                    self._headers[root] = None
                    self.problems.append(explain(error))

    def _run(self, root: Path) -> Run | None:
        if root not in self._open:
            try:
                self._open[root] = Run.open(root)
            except (UserError, OSError) as error:
                self._open[root] = None
                self.problems.append(explain(error))
        return self._open[root]


def _matches(base: Path, pattern: str) -> list[str]:
    return sorted(os.path.join(base, each) for each in glob.glob(os.path.expanduser(pattern), root_dir=base))


def _add_row_signals(job: Job, live: LiveRows, progress: Progress, attempt: Attempt, kind: JobType) -> None:
    """Report the rows that are still this job's. Others have gone on to a later job, or left the manifest."""
    attempts_of = live.run.history.attempts_of
    latest = {each: attempts_of[each][-1] for each in attempt.row_ids if each in progress.states}
    if job.ended and (later := next((each for each in latest.values() if each is not attempt), None)):
        job.successor = later.job_id or later.opened.job_name
    states = {row_id: progress.states[row_id] for row_id, each in latest.items() if each is attempt}
    if not states:
        return
    if not attempt.closed and set(states.values()) <= {"queued"}:
        job.signals = {"total": len(states)}
        return
    found = summarise_rows(live, progress, states, kind)
    job.signals = found.signals
    job.silent_s = job.silent_s if found.silent_s is None else found.silent_s
    for flag, detail in found.details.items():
        job.flag(flag, detail)
    if first := next(iter(found.tracebacks.values()), None):
        job.traceback, job.exception = first


def _names(attempt: Attempt) -> list[str]:
    """The name and, once it has one, the ID of the attempt's job. SLURM's ID may end in `;CLUSTER`."""
    return list(filter(None, [attempt.opened.job_name, attempt.job_id.partition(";")[0]]))
