"""Reads a worker's journal, also while it grows, for progress and times. evidence/verify.py verifies it."""

import contextlib
import threading
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from evalshard.worker import evidence


class _Entry(msgspec.Struct, gc=False):
    row_id: str = ""
    service: str = ""
    # A row's result is the only line without an event.
    event: str = "ended"
    at: str = ""
    outcome: str = ""
    started_at: str | None = None
    duration_s: float | None = None


_decode = msgspec.json.Decoder(_Entry).decode


@dataclass
class ServiceTimes:
    """When a job's copy of a service began and ended. An empty end is not known."""

    started_at: str
    ended_at: str = ""
    # The start and the end of each wait for it to become healthy.
    loads: list[tuple[str, str]] = field(default_factory=list)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / evidence.JOURNAL
        # By row ID, when each row that has no result yet was started.
        self.running: dict[str, str] = {}
        self.stalled: set[str] = set()
        self.outcomes: dict[str, str] = {}
        # By row ID, the start and the duration in seconds of each row that has a result.
        self.finished: dict[str, tuple[str, float]] = {}
        # The row, start and end of each try that the worker threw away.
        self.discarded: list[tuple[str, str, str]] = []
        # The running rows that have lost a service, and whose try the worker has not thrown away yet.
        self.spoiled: set[str] = set()
        self.services: dict[str, ServiceTimes] = {}
        self._offset = 0
        self._lock = threading.Lock()

    def refresh(self) -> "Journal":
        """Read the whole lines that were added since the last call, and skip any that cannot be decoded."""
        with self._lock, contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self._offset)
            self.take(file.read())
        return self

    def take(self, data: bytes) -> "Journal":
        """Go on with these bytes of the journal."""
        for line in data.split(b"\n")[:-1]:
            self._offset += len(line) + 1
            try:
                entry = _decode(line)
            except (msgspec.DecodeError, UnicodeError):
                continue
            self._apply(entry)
        return self

    def _apply(self, entry: _Entry) -> None:
        if entry.service:
            self._apply_to_service(entry)
        if not entry.row_id:
            return
        self.stalled.discard(entry.row_id)
        if entry.event == "started":
            self.running[entry.row_id] = entry.at
        elif entry.event == "stalled":
            self.stalled.add(entry.row_id)
        elif entry.event == evidence.DISCARDED:
            self.discarded.append((entry.row_id, self.running.pop(entry.row_id, entry.at), entry.at))
            self.spoiled.discard(entry.row_id)
        elif entry.event == "ended":
            self.spoiled.discard(entry.row_id)
            self.outcomes[entry.row_id] = entry.outcome
            self.finished[entry.row_id] = (entry.started_at or "", entry.duration_s or 0)
            self.running.pop(entry.row_id, None)

    def _apply_to_service(self, entry: _Entry) -> None:
        times = self.services.setdefault(entry.service, ServiceTimes(entry.at))
        if entry.event in (evidence.SERVICE_STARTED, evidence.SERVICE_LOST):
            times.loads.append((entry.at, ""))
        elif times.loads and not times.loads[-1][1]:
            times.loads[-1] = (times.loads[-1][0], entry.at)
        if entry.event == evidence.SERVICE_LOST:
            self.spoiled.update(self.running)
        elif entry.event == evidence.SERVICE_ENDED:
            times.ended_at = entry.at
