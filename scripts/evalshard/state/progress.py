"""Where each row of a run stands, live or finished."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from evalshard.state.history import Attempt
from evalshard.state.journal import Journal
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.errors import count

STATES = ("passed", "failed", "blocked", "running", "queued")


@dataclass(frozen=True)
class Progress:
    states: dict[str, str]
    counts: Counter[str]
    # For each running row, when it started.
    started: dict[str, str]
    stalled: set[str]
    left_s: float | None
    # How many copies of services have been started and are not healthy yet. Their rows are still queued.
    loading: int

    @property
    def done(self) -> int:
        return len(self.states) - self.counts["running"] - self.counts["queued"]

    def __str__(self) -> str:
        parts = [f"{self.done:,}/{len(self.states):,} done"]
        parts += [f"{self.counts[state]:,} {state}" for state in ("running", "queued", "failed")]
        rare = {"blocked": self.counts["blocked"], "skipped": self.counts["skipped"], "stalled": len(self.stalled)}
        parts += [f"{number:,} {state}" for state, number in rare.items() if number]
        if self.loading:
            parts.append(f"{count(self.loading, 'service')} loading")
        if self.left_s:
            parts.append(f"about {files.duration(round(self.left_s) or 1)} left")
        return ", ".join(parts)


class Pace:
    """Estimates the seconds left from the pace since it was first asked, or from `expected_s` until a row has ended."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._first: tuple[float, float] | None = None
        guesses = [row.expected_s for row in run.rows.values() if row.expected_s]
        self._typical = sum(guesses) / len(guesses) if guesses else 1.0
        self._guessed = len(guesses) == len(run.rows)
        self._revisions_read = len(run.revisions)

    def weight(self, row_id: str) -> float:
        return self.run.rows[row_id].expected_s or self._typical

    def left_s(self, work: float, running: int, now: float) -> float | None:
        """`work` is the summed weight of the rows that have not ended."""
        # Work that a revision has added counts as if it had been there from the start.
        revisions, self._revisions_read = self.run.revisions[self._revisions_read :], len(self.run.revisions)
        added = sum(self.weight(row_id) for each in revisions for shard in each.shards for row_id in shard.row_ids)
        began, then = self._first = (self._first[0], self._first[1] + added) if self._first else (now, work)
        if work < then:
            return work * (now - began) / (then - work)
        return work / running if self._guessed and running else None


class ProgressReader:
    """Computes a run's progress. Each call reads only what the ledger and the live journals have gained."""

    def __init__(self, run: Run, remote: Callable[[list[Attempt]], dict[Attempt, Journal]] = lambda _: {}) -> None:
        """Given the live attempts, `remote` returns those journals that are not in the run folder."""
        self.run, self._remote = run, remote
        self._journals: dict[Attempt, Journal] = {}
        self._pace = Pace(run)

    def read(self, now: float) -> Progress:
        run, history = self.run, self.run.history
        with run.ledger.lock:
            run.ledger.refresh()
            states: dict[str, str] = dict.fromkeys(run.rows, "queued") | dict.fromkeys(
                history.accepted_attempt, "passed"
            )
            states.update((row_id, override.outcome) for row_id, override in history.overrides.items())
            live = history.live_attempts()
        self._journals = {each: self._journals.get(each) or Journal(run.layout.attempt(*each.key)) for each in live}
        started, stalled, loading = {}, set[str](), 0
        remote = self._remote(live)
        for attempt, local in self._journals.items():
            journal = remote.get(attempt) or local.refresh()
            is_running = attempt.started_at and not attempt.finished_at
            if (
                is_running
                and attempt not in remote
                and not (journal.running or journal.outcomes or journal.path.exists())
            ):
                # Its files are out of sight, but a running job begins with its first rows.
                started.update(dict.fromkeys(attempt.row_ids[: attempt.lanes], attempt.started_at))
            states.update(journal.outcomes)
            started.update(journal.running)
            stalled |= journal.stalled
            loading += sum(bool(each.loads) and not each.loads[-1][1] for each in journal.services.values())
        states.update(dict.fromkeys(started, "running"))
        if history.removed:
            states = {row_id: state for row_id, state in states.items() if row_id in run.rows}
        work = sum(self._pace.weight(each) for each, state in states.items() if state in ("running", "queued"))
        left_s = self._pace.left_s(work, len(started), now)
        return Progress(states, Counter(states.values()), started, stalled, left_s, loading)
