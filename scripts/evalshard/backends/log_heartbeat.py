"""Reads a worker's heartbeat from its pod's log, for backends whose driver cannot see the attempt's folder."""

import time
from collections.abc import Callable

from evalshard.backends.base import Job
from evalshard.worker import evidence

# Each read is a request to the cluster, so a log is read only this many times within a job's `stall_s`.
READS_PER_STALL = 6


class LogHeartbeat:
    def __init__(self, read_line: Callable[[Job], str | None]) -> None:
        """`read_line` returns the latest heartbeat line of a job's log, or None if the log cannot be read."""
        self._read_line = read_line
        # By job name: when the log was last read, and the heartbeat that it gave.
        self._latest: dict[str, tuple[float, object]] = {}

    def heartbeat(self, job: Job) -> object:
        read_at, beat = self._latest.setdefault(job.name, (time.monotonic(), None))
        if time.monotonic() - read_at >= job.spec.stall_s / READS_PER_STALL:
            line = self._read_line(job)
            # An unreadable log does not show that the worker is silent, so return a value that counts as a change.
            beat = object() if line is None else line
            self._latest[job.name] = (time.monotonic(), beat)
        return beat

    def stalled(self, job: Job) -> list[str]:
        """Return the rows that the last heartbeat line reported as stalled."""
        beat = self._latest.get(job.name, (0, None))[1]
        return evidence.stalled_rows(beat) if isinstance(beat, str) else []

    def forget(self, job: Job) -> None:
        self._latest.pop(job.name, None)
