"""Fingerprints of the files and folders that rows read, at a bounded cost. The driver uses the same code."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from . import evidence

SMALL_BYTES = 1 << 20
# For each path, the most bytes that are hashed and the most names that are looked at.
MOST_BYTES = 32 << 20
MOST_NAMES = 10_000
CACHES = ("__pycache__", ".git", ".snakemake", ".DS_Store")
# Looking at a large folder is slow, so looks are spaced out to take at most this share of the time.
SHARE_OF_TIME = 0.05
ALWAYS_BELOW_S = 0.002
# The journal's events: a path's files, and which of those lists a row saw.
LISTED, READ = "listed", "read"


def is_ignored(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches the path, its last parts, or a folder that it is in."""
    return any(fnmatchcase(f"/{path}/", f"*/{os.path.expanduser(os.path.normpath(each))}/*") for each in globs)


def _walk(path: str, ignore: Sequence[str]) -> Iterator[tuple[str, os.stat_result | None]]:
    """Each name under the path, shallow ones first, with its status if it is a file. Links are followed."""
    waiting, visited = deque([""]), set()
    while waiting:
        name = waiting.popleft()
        full, found = os.path.join(path, name) if name else path, None
        with contextlib.suppress(OSError):
            found = os.stat(full)
            if stat.S_ISDIR(found.st_mode) and (found.st_dev, found.st_ino) not in visited:
                visited.add((found.st_dev, found.st_ino))
                with os.scandir(full) as listing:
                    names = sorted(entry.name for entry in islice(listing, max(0, MOST_NAMES - len(waiting))))
                kept = (each for each in names if each not in CACHES and not is_ignored(f"{full}/{each}", ignore))
                waiting.extend(os.path.join(name, each) for each in kept)
        yield name, found if found and stat.S_ISREG(found.st_mode) else None


def look(path: str, ignore: Sequence[str], digests: dict[object, str]) -> dict[str, Any] | None:
    """The path's fingerprint, or None if it does not exist. `digests` keeps untouched files from being read again.

    `files` has each file's size, time and, if it is small, digest. A single file gets the name "".
    `partial` says that the folder has more names than were looked at.
    """
    if not os.path.exists(path):
        return None
    names = list(islice(_walk(path, ignore), MOST_NAMES))
    found, budget = {}, MOST_BYTES
    for name, status in names:
        if status is None:
            continue
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest = ""
        if status.st_size <= min(SMALL_BYTES, budget):
            budget -= status.st_size
            with contextlib.suppress(OSError):
                digest = digests.get(key) or evidence.file_sha256(os.path.join(path, name) if name else path)
            # A file system's clock ticks coarsely, so a file that was just written can change again under one time.
            if time.time() - status.st_ctime > 2:
                digests[key] = digest
        found[evidence.printable(name)] = (status.st_size, status.st_mtime_ns, digest)
    return {"files": found, "partial": len(names) >= MOST_NAMES}


def changed_files(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The files of `old` that differ in `new`, or are gone. Files that were added do not count."""

    def differs(was: Sequence[object], now: Sequence[object] | None) -> bool:
        if now is None:
            return not new["partial"]
        return was[2] != now[2] if was[2] and now[2] else tuple(was[:2]) != tuple(now[:2])

    return [name for name, was in old["files"].items() if differs(was, new["files"].get(name))]


class InputWatch:
    """Notes in the journal what each row's inputs were before and after it ran."""

    def __init__(self, spec: dict[str, Any], journal: int) -> None:
        self.spec, self.journal = spec, journal
        self._digests: dict[object, str] = {}
        # By path: the fingerprint that was last written to the journal, its key there, and when to look again.
        self._last: dict[str, tuple[dict[str, Any], str, float]] = {}
        # The services load their models once, before any row starts.
        self._at_start = self.keys(spec["service_paths"])

    def keys(self, paths: Iterable[str]) -> dict[str, str]:
        """For each path, the key of its fingerprint in the journal; empty if the path does not exist."""
        return {path: self._key(path) for path in paths}

    def fingerprints(self, paths: Iterable[str]) -> dict[str, Any]:
        """The fingerprint of each of these paths that exists, and of those that the services have read."""
        return {path: self._last[path][0] for path, key in {**self._at_start, **self.keys(paths)}.items() if key}

    def _key(self, path: str) -> str:
        began = time.monotonic()
        last, key, due = self._last.get(path, (None, "", 0.0))
        if began < due:
            return key
        # What is not on a volume belongs to the image, which has its own digest.
        if self.spec["only_volumes"] and os.path.exists(path) and os.stat(path).st_dev == os.stat("/").st_dev:
            return ""
        found = look(path, self.spec["ignored_inputs"].get(path, ()), self._digests)
        if found is None:
            return ""
        cost = time.monotonic() - began
        if last is None or changed_files(last, found):
            # Do not space out the next look by this one's cost, since hashing is paid only once.
            last, key, cost = found, evidence.sha256(evidence.line(found)), 0
            evidence.write_all(self.journal, evidence.line({"event": LISTED, "key": key, "fingerprint": found}))
        self._last[path] = (last, key, began + cost / SHARE_OF_TIME if cost > ALWAYS_BELOW_S else 0)
        return key

    def note(self, row_id: str, before: dict[str, str]) -> None:
        """Look again at the paths of a row that has ended, and write down all that it may have seen."""
        if not (before or self._at_start):
            return
        looks = (self._at_start, before, self.keys(before))
        seen = {path: [each[path] for each in looks if path in each] for path in {**self._at_start, **before}}
        evidence.write_all(self.journal, evidence.line({"event": READ, "row_id": row_id, "keys": seen}))
