"""Groups the rows that did not pass by what went wrong, and finds the words of the error for each group."""

import re
from dataclasses import dataclass, field

from evalshard.evidence.collect import Collected
from evalshard.report import log_text, summary
from evalshard.state.run import Run
from evalshard.support.tracebacks import MOST_CHARACTERS, first_traceback_in, signature

# Logs are read for at most this many rows with the same class and detail.
MAX_READ = 1000
LOG_LINES = 15
PLAIN_WORDS = {
    "agent_behavior": "The thing under test failed",
    "harness": "The evaluation itself broke",
    "infrastructure": "The machine failed or ran out of memory",
    "preemption": "The scheduler took the machine back",
    "provider_outage": "The provider was unavailable",
    "quota_exhausted": "The provider's quota ran out",
    "timeout": "Time ran out",
    "environment_blocked": "Something that it needs is missing",
}
# Matches the name of a result file. It is ignored in grouping, because harnesses put a timestamp into it.
_FILE = re.compile(r"(?<=^scores: )\S+\.(json|eval|xml)\b")


@dataclass
class Cause:
    # Its place among the run's causes, in the order in which they were found.
    number: int
    outcome: str
    failure_class: str
    detail: str
    # The line that says what went wrong, with `…` where the rows' lines differ.
    error: str = ""
    # The traceback of the row `excerpt_of`, or without one the end of its log.
    excerpt: str = ""
    excerpt_of: str = ""
    # For each row, its own line.
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def row_ids(self) -> list[str]:
        return list(self.errors)

    @property
    def words(self) -> str:
        return PLAIN_WORDS.get(self.failure_class) or self.failure_class.replace("_", " ").capitalize()

    @property
    def title(self) -> str:
        return ": ".join(
            filter(None, [f"{self.words} ({self.outcome}, {self.failure_class})", self.detail, self.error])
        )


class Causes:
    """The causes of a run, to which rows are added as they fail."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.of_row: dict[str, Cause] = {}
        self._found: dict[tuple[str, ...], Cause] = {}
        self._read: dict[tuple[str, str], int] = {}

    def add(self, row_id: str, outcome: str, failure_class: str, detail: str) -> None:
        error = excerpt = ""
        if outcome == "failed":
            read = self._read[failure_class, detail] = self._read.get((failure_class, detail), 0) + 1
            if read <= MAX_READ and len(self._found) < MAX_READ:
                error, excerpt = _diagnose(self.run, row_id)
            else:
                detail += " (logs not read)"
        pattern = _pattern(error, row_id)
        key = (outcome, failure_class, _FILE.sub("", detail), pattern)
        if key not in self._found:
            self._found[key] = Cause(len(self._found), outcome, failure_class, detail)
        cause = self.of_row[row_id] = self._found[key]
        if not cause.errors:
            cause.error, cause.excerpt, cause.excerpt_of = error, excerpt, row_id
        elif error != cause.error:
            cause.error = _common(cause.error, error, pattern)
        cause.errors[row_id] = error

    def discard(self, row_id: str) -> None:
        if cause := self.of_row.pop(row_id, None):
            del cause.errors[row_id]

    def ranked(self) -> list[Cause]:
        found = (cause for cause in self._found.values() if cause.errors)
        return sorted(found, key=lambda cause: (cause.outcome != "failed", -len(cause.errors)))


def causes(collected: Collected) -> list[Cause]:
    found = Causes(collected.run)
    for group in summary.outcome_groups(collected):
        for row_id in group.row_ids:
            found.add(row_id, group.outcome, group.failure_class, group.detail)
    return found.ranked()


def _pattern(error: str, row_id: str) -> str:
    """The error without what differs between repeats of one failure."""
    if row_id in error:
        error = re.sub(rf"(?<!\w){re.escape(row_id)}(?!\w)", "…", error)
    return signature(error)


def _common(one: str, other: str, pattern: str) -> str:
    """The words that two errors of this pattern share, and the pattern's where they differ."""
    words = [text.split(" ") for text in (one, other, pattern)]
    if len({len(each) for each in words}) > 1:
        return pattern
    return " ".join(first if first == second else blank for first, second, blank in zip(*words, strict=True))


def _diagnose(run: Run, row_id: str) -> tuple[str, str]:
    for path in summary.logs(run, row_id):
        if (found := first_traceback_in(path)) and not log_text.is_private(run, path):
            return log_text.fit_to_show(run, found.exception), log_text.fit_to_show(run, found.text)
    logs = summary.last_lines(run, row_id, LOG_LINES)
    name, line = log_text.telling_line(logs)
    return line[:MOST_CHARACTERS], logs.get(name, "")
