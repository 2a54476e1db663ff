"""A glimpse is a small copy of how far a running job is, for a reader that cannot see the job's folder."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import sys
import zlib
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any

from . import evidence

# How much of the end of each log a glimpse holds.
LOG_BYTES = 1 << 18
_PROGRESS_KEYS = ("event", "row_id", "service", "at", "outcome", "started_at", "duration_s")


class Glimpses:
    """Takes glimpses of one attempt's folder. Each call reads only what the journal has gained."""

    def __init__(self, folder: str) -> None:
        self._folder, self._offset = folder, 0
        # By row ID, the journal's lines that still say something about the row.
        self._lines: dict[str, str] = {}
        self._running: dict[str, str] = {}
        self._service_lines: list[str] = []

    def take(self, *more_row_ids: str) -> dict[str, Any]:
        """Return a shortened journal, and the ends of the logs of services, running rows and `more_row_ids`."""
        gained = evidence.whole_lines(f"{self._folder}/{evidence.JOURNAL}", self._offset)
        self._offset += len(gained)
        for raw in gained.splitlines():
            with contextlib.suppress(ValueError, KeyError):
                self._note(json.loads(raw))
        row_ids = (*self._running, *more_row_ids)
        logs = {row_id: _log_ends(f"{self._folder}/rows/{row_id}", evidence.LOGS) for row_id in row_ids}
        services = _log_ends(self._folder, service_logs(self._folder))
        return {
            "journal": "".join((*self._service_lines, *self._lines.values())),
            "logs": logs,
            "service_logs": services,
        }

    def _note(self, entry: dict[str, Any]) -> None:
        line = evidence.line({key: entry[key] for key in _PROGRESS_KEYS if key in entry}).decode()
        if "service" in entry:
            self._service_lines.append(line)
            return
        row_id, event = entry["row_id"], entry.get("event")
        if event == "started":
            self._running[row_id] = self._lines[row_id] = line
        elif event in ("stalled", "spoke"):
            self._lines[row_id] = self._running[row_id] + line
        elif event in (None, evidence.DISCARDED):
            self._running.pop(row_id, None)
            self._lines[row_id] = line


def service_logs(folder: str) -> list[str]:
    """The names of the services' and sidecars' logs in an attempt's folder."""
    with contextlib.suppress(OSError):
        return sorted(name for name in os.listdir(folder) if any(fnmatch(name, each) for each in evidence.SERVICE_LOGS))
    return []


def _log_ends(folder: str, names: Iterable[str]) -> dict[str, Any]:
    ends = {}
    for name in names:
        with contextlib.suppress(OSError):
            start, data, written_at = read_log(f"{folder}/{name}", -LOG_BYTES)
            ends[name] = {"start": start, "data": base64.b64encode(data).decode(), "written_at": written_at}
    return ends


def read_log(path: str, start: int, most: int = -1) -> tuple[int, bytes, float]:
    """Return where reading began, the bytes, and the time of the last write. A negative `start` counts from the end.

    A row may put a link or a pipe in its log's place, and neither is read.
    """
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        start = file.seek(max(0, status.st_size + start) if start < 0 else start)
        return start, file.read(most), status.st_mtime


def encode(glimpse: dict[str, Any]) -> bytes:
    return zlib.compress(evidence.line(glimpse), 1)


def main(folder: str, *row_ids: str) -> None:
    """Print a glimpse as one line, for a reader that has entered the pod."""
    sys.stdout.buffer.write(evidence.line(Glimpses(folder).take(*row_ids)))
    sys.stdout.buffer.flush()
