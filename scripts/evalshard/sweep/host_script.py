"""Runs on a cluster's host, and answers all of a sweep's questions about its files in one round trip.

It writes nothing. It is sent to login hosts as source, so it uses only Python 3.8's standard library.
"""

from __future__ import annotations

import base64
import fnmatch
import functools
import itertools
import json
import os
import re
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from evalshard.sweep.logtext import LogReader

T = TypeVar("T")
REPLY_MARKER = "\n@@evalshard-probe@@"
# Read TAIL_BYTES of a log's end. If they hold fewer than ENOUGH_POINTS logged steps, read FURTHER_BYTES.
TAIL_BYTES, FURTHER_BYTES, ENOUGH_POINTS = 32 << 10, 512 << 10, 10
MAX_READ_FURTHER = 100
MAX_RESULT_FILES, MAX_RESULT_BYTES = 500, 64 << 20
MAX_OUTPUT = 200_000
THREADS = 8


class HostReader:
    """Each public method answers one kind of question."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._readers = {name: LogReader(kind) for name, kind in request["types"].items()}
        self._deadline = time.monotonic() + request["timeout_s"]
        self._further = itertools.repeat(True, MAX_READ_FURTHER)

    def log(self, kind: str, places: list[list[str]], errors: str, failed: bool) -> dict[str, Any]:
        """Read a job's log, which is the first of `places` that has a file. A place is [path] or [folder, glob]."""
        found = next(filter(None, map(_locate, places)), None)
        if not found:
            return {}
        stem, suffix = os.path.splitext(found)
        if errors in ("", found):
            errors = f"{stem}.err" if suffix in (".out", ".log") else ""
        errors = _locate([errors])
        paths = [errors, found] if errors else [found]
        stats, reader = [os.stat(path) for path in paths], self._readers[kind]
        largest = max(each.st_size for each in stats)
        answer: dict[str, Any] = {}
        if reader.kind["signals"] or reader.kind["progress"] or reader.kind["exceptions"]:
            answer = reader.read([read_part(path, -TAIL_BYTES) for path in paths], largest <= TAIL_BYTES)
            if largest > TAIL_BYTES and answer["points"] < ENOUGH_POINTS and next(self._further, False):
                answer = reader.read([read_part(path, -FURTHER_BYTES) for path in paths], largest <= FURTHER_BYTES)
        if failed:
            # Read more of a failed job's log, because other ranks' tracebacks may follow the first one.
            texts = [read_part(path, -FURTHER_BYTES) for path in paths]
            texts += [read_part(path, TAIL_BYTES) for path in paths if os.path.getsize(path) > FURTHER_BYTES]
            answer.update(reader.cause("\n".join(texts)))
        silent_s = max(0, time.time() - max(each.st_mtime for each in stats))
        return dict(answer, path=found, errors=errors, silent_s=silent_s)

    def steps(self, steps: list[dict[str, Any]], cwd: str) -> dict[str, Any]:
        """The first step that is not done, and why."""
        for index, step in enumerate(steps):
            try:
                why = self._why_not_done(cwd=cwd, **step)
            except (OSError, subprocess.TimeoutExpired) as error:
                why = f"its check failed: {_explain(error)}"
            if why:
                return {"index": index, "why": why}
        return {}

    def disk(self, path: str) -> dict[str, Any]:
        found = os.statvfs(os.path.expanduser(path))
        # Count as df does: blocks reserved for root are neither used nor free.
        usable = found.f_blocks - found.f_bfree + found.f_bavail
        return {
            "free_bytes": found.f_bavail * found.f_frsize,
            "free_percent": round(100 * found.f_bavail / usable, 1) if usable else None,
            "free_inodes": found.f_favail if found.f_files else None,
            "free_inodes_percent": round(100 * found.f_favail / found.f_files, 1) if found.f_files else None,
        }

    def command(self, argv: list[str], cwd: str = "") -> dict[str, Any]:
        done = subprocess.run(
            [os.path.expanduser(word) if word.startswith("~/") else word for word in argv],
            cwd=os.path.expanduser(cwd) or None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=max(0.1, self._deadline - time.monotonic() - 0.2),
            check=False,
        )
        out, err = (data[:MAX_OUTPUT].decode(errors="replace") for data in (done.stdout, done.stderr))
        return {"code": done.returncode, "out": out, "err": err}

    def results(self, path: str) -> dict[str, Any]:
        """Return a result file, or the result files of a folder and its direct subfolders, where lm-eval puts them."""
        path = os.path.expanduser(path)
        found, base = [path], os.path.dirname(path)
        if stat.S_ISDIR(os.stat(path).st_mode):
            found, base = _children(path), path
            for folder in filter(os.path.isdir, found[:MAX_RESULT_FILES]):
                found += _children(folder) if len(found) <= MAX_RESULT_FILES else []
            if len(found) > MAX_RESULT_FILES:
                return {"error": f"{path} holds more than {MAX_RESULT_FILES} files; name the result file"}
            found = [each for each in found if each.endswith((".json", ".xml", ".eval"))]
        found = list(filter(os.path.isfile, found))
        if sum(map(os.path.getsize, found)) > MAX_RESULT_BYTES:
            return {"error": f"{path} is larger than {MAX_RESULT_BYTES >> 20} MiB"}
        contents = {}
        for each in found:
            with open(each, "rb") as file:
                contents[os.path.relpath(each, base)] = base64.b64encode(file.read(MAX_RESULT_BYTES)).decode()
        return {"files": contents}

    def _why_not_done(self, check: list[str], exists: str, folder: str, cwd: str) -> str:
        if folder and _exists(folder):
            return f"{folder} is still there"
        if exists and not _exists(exists):
            return f"{exists} does not exist yet"
        code = self.command(check, cwd if os.path.isdir(cwd) else "")["code"] if check else 0
        return f"its check exited {code}" if code else ""


def _exists(path: str) -> bool:
    """Whether the path exists. Unlike os.path.exists, this raises if permissions hide the answer."""
    try:
        os.lstat(os.path.expanduser(path))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _children(folder: str) -> list[str]:
    return sorted(os.path.join(folder, name) for name in os.listdir(folder))


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def _locate(place: list[str]) -> str:
    """The newest regular file at a place, or "".

    Pipes and devices are skipped, since reading one could block or consume another program's data.
    """
    path = os.path.expanduser(place[0])
    if len(place) == 1:
        return path if os.path.isfile(path) else ""
    # Filter by the glob's longest literal part first, which is far cheaper than compiling a glob for each job.
    longest = max(re.split(r"\[.*\]|[*?[]", place[1]), key=len)
    names = [name for name in _names(path) if longest in name and fnmatch.fnmatchcase(name, place[1])]
    paths = [os.path.join(path, name) for name in names]
    return max(filter(os.path.isfile, paths), key=os.path.getmtime, default="")


def read_part(path: str, size: int) -> str:
    """The first `size` bytes, or with a negative size the last."""
    with open(path, "rb", buffering=0) as file:
        start = max(0, os.fstat(file.fileno()).st_size + size) if size < 0 else 0
        return text_of(os.pread(file.fileno(), abs(size), start), start)


def text_of(data: bytes, start: int) -> str:
    """Decode a piece of a log. Its first word is dropped if it may be cut, which could turn `eval_loss` into `loss`."""
    return data[data.find(b" ") + 1 if start else 0 :].decode(errors="replace")


def _explain(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return "no answer in time" if isinstance(error, subprocess.TimeoutExpired) else str(error)


def run_with_deadline(limit_s: float, calls: Sequence[Callable[[], T]], at_once: int = THREADS) -> list[T | None]:
    """Run the calls in threads, and return each result, or None where time ran out.

    A call that hangs is abandoned, and the other threads go on.
    """
    deadline, pending = time.monotonic() + limit_s, iter(enumerate(calls))
    done: list[T | None] = [None] * len(calls)

    def work() -> None:
        for index, call in pending:
            if time.monotonic() < deadline:
                done[index] = call()

    threads = [threading.Thread(target=work, daemon=True) for _ in calls[:at_once]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(done)


def main(request: dict[str, Any]) -> None:
    """Print an answer for each question, or null."""
    reader = HostReader(request)

    def answer(name: str, arguments: dict[str, Any]) -> Any:
        try:
            return getattr(reader, name)(**arguments)
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            return {"error": _explain(error)}

    answers = run_with_deadline(
        request["timeout_s"], [functools.partial(answer, *each) for each in request["questions"]]
    )
    # Replace what cannot be encoded, since a file's name need not be UTF-8.
    sys.stdout.buffer.write(f"{REPLY_MARKER}{json.dumps(answers, ensure_ascii=False)}\n".encode(errors="replace"))
    sys.stdout.buffer.flush()
    os._exit(0)
