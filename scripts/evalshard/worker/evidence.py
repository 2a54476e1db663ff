"""The files of an attempt, and how they are written and digested. The driver verifies with the same code."""

from __future__ import annotations

import _thread
import contextlib
import functools
import hashlib
import json
import os
import re
import time
from typing import Any

MARKER_SCHEMA = "roboclaws_eval_harness_cloudml_terminal_v1"
MARKER = "marker.json"
JOURNAL = "journal.jsonl"
HEARTBEAT = "heartbeat"
RESULT = "row_result.json"
LOGS = ("stdout.log", "stderr.log")
SERVICE_LOGS = ("service-*.log", "sidecar-*.log")
LINK = "link:"
UNREADABLE = "unreadable"
# A heartbeat line in the job's log is ALIVE and the time, then STALLED and the ID of each row that has gone silent.
ALIVE = "evalshard: alive "
STALLED = ", stalled: "
# The journal's events: a service's copy begins, is healthy, is lost, and ends; and a row's try does not count.
SERVICE_STARTED, SERVICE_READY = "service_started", "service_ready"
SERVICE_LOST, SERVICE_ENDED = "service_lost", "service_ended"
DISCARDED = "discarded"

EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()
_CHUNK_BYTES = 1 << 16
_encode = json.JSONEncoder(separators=(",", ":")).encode


def line(value: object) -> bytes:
    return _encode(value).encode() + b"\n"


def now() -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{_whole_seconds(seconds)}.{nanoseconds // 1000:06d}Z"


@functools.lru_cache(maxsize=1)
def _whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: str | os.PathLike[str], expected: str = "") -> str:
    """A short read is taken as the file's end if the digest is then the `expected` one, which spares a call."""
    digest = hashlib.sha256()
    fd = os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(fd, _CHUNK_BYTES):
            digest.update(chunk)
            if expected and len(chunk) < _CHUNK_BYTES and digest.hexdigest() == expected:
                break
    finally:
        os.close(fd)
    return digest.hexdigest()


def open_file_sha256(fd: int, size: int) -> str:
    digest, offset = hashlib.sha256(), 0
    while offset < size and (chunk := os.pread(fd, min(size - offset, 1 << 20), offset)):
        digest.update(chunk)
        offset += len(chunk)
    return digest.hexdigest()


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def write_atomic(path: str | os.PathLike[str], data: bytes, *, durable: bool = False, mode: int = 0o666) -> None:
    """Write through a rename, so that a kill never leaves half a file. With `durable`, it also survives a power cut."""
    partial = f"{os.fspath(path)}.{_thread.get_native_id()}.partial"
    fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        write_all(fd, data)
        if durable:
            os.fsync(fd)
    except OSError:
        os.unlink(partial)
        raise
    finally:
        os.close(fd)
    os.replace(partial, path)


def last_beat(path: str | os.PathLike[str]) -> int | None:
    """Return a heartbeat file's modification time. It comes from another clock, so compare it only for change."""
    try:
        with open(path) as file:  # Opening the file makes NFS refresh its cached time.
            return os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None


def printable(name: str) -> str:
    """A file name that JSON can hold, whatever its bytes."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")


def entries(folder: str, prefix: str = "") -> dict[str, os.DirEntry[str]]:
    """The files and links under a folder, by relative name. Links are never followed."""
    found = {}
    with os.scandir(folder) as listing:
        for entry in listing:
            name = prefix + printable(entry.name)
            if entry.is_file(follow_symlinks=False) or entry.is_symlink():
                found[name] = entry
            elif entry.is_dir() and os.access(entry.path, os.R_OK | os.X_OK):
                found.update(entries(entry.path, name + "/"))
    return found


def entry_digest(entry: os.DirEntry[str], expected: str = "") -> str:
    if entry.is_symlink():
        return LINK + printable(os.readlink(entry.path))
    try:
        return file_sha256(entry.path, expected)
    except PermissionError:
        return UNREADABLE


def is_file_digest(digest: str) -> bool:
    """Whether a recorded file could be read and is no link."""
    return not digest.startswith((LINK, UNREADABLE))


def last_beat_line(log: str) -> str:
    """The last heartbeat in a job's log; empty if there is none."""
    return next((line for line in reversed(log.splitlines()) if ALIVE in line), "")


def stalled_rows(beat_line: str) -> list[str]:
    return beat_line.strip().split(STALLED)[1:]


def service_log(name: str, is_sidecar: bool) -> str:
    """The name of a service's log in the attempt's folder."""
    return "{}-{}.log".format("sidecar" if is_sidecar else "service", re.sub(r"[^\w.-]", "-", name))


def whole_lines(path: str, offset: int) -> bytes:
    """The complete lines of a growing file, from `offset` on."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        data = file.read()
        return data[: data.rfind(b"\n") + 1]
    return b""


class Stalls:
    """Follows a growing journal for the rows that have gone silent."""

    def __init__(self, journal_path: str) -> None:
        self._path, self._offset = journal_path, 0
        self._row_ids: set[str] = set()

    def note(self) -> str:
        """Return the heartbeat's suffix."""
        added = whole_lines(self._path, self._offset)
        self._offset += len(added)
        for raw in added.splitlines() if self._row_ids or b'{"event":"stalled"' in added else ():
            entry = json.loads(raw)
            if entry.get("event") == "stalled":
                self._row_ids.add(entry["row_id"])
            elif entry.get("event") in ("spoke", DISCARDED, None):
                self._row_ids.discard(entry["row_id"])
        return "".join(STALLED + row_id for row_id in sorted(self._row_ids))


def result_lines(journal: bytes) -> list[bytes]:
    """The journal's whole results. Each is, byte for byte, its row's row_result.json."""
    lines = journal.splitlines(keepends=True)
    return [raw for raw in lines if raw.startswith(b'{"row_id"') and raw.endswith(b"}}\n") and b"\0" not in raw]


def marker(spec_identity: dict[str, object], journal: bytes, written_by: str, ending: str) -> bytes:
    """Build the marker, the last file of an attempt.

    It lists the rows that have a result, with each result's digest.
    """
    results, passed = {}, 0
    for raw in result_lines(journal):
        with contextlib.suppress(ValueError):  # The driver reports an unreadable line when it verifies.
            result = json.loads(raw)
            results[result["row_id"]] = sha256(raw)
            passed += result["outcome"] == "passed"
    row_ids = spec_identity["row_ids"]
    assert isinstance(row_ids, (list, tuple))
    succeeded = passed == len(row_ids)
    return line(
        {
            "schema": MARKER_SCHEMA,
            **spec_identity,
            "status": "succeeded" if succeeded else "failed",
            "exit_code": 0 if succeeded else 1,
            "finished_at": now(),
            "written_by": written_by,
            "ending": ending,
            "results": results,
        }
    )


def attempt_of(spec: dict[str, Any], row: dict[str, Any]) -> int:
    """How many jobs the row has been in, this one included."""
    return int(row.get("attempt") or spec["identity"]["attempt"])
