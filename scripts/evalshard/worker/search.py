"""Searches a job's files for the credentials that its rows could read, and notes the findings in the journal.

Only the worker is sure to know their values: a later driver may lack them, and a cluster's own secrets never reach one.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from . import evidence
from .credentials import fingerprint, of_job, searchable

# The journal's events: which credentials there are; what some files hold; and that the job's last search is complete.
CREDENTIALS, FOUND, SEARCHED = "credentials", "leaks", "searched"


class Search:
    """Does nothing if no credential is within reach."""

    def __init__(self, spec: dict[str, Any], journal: int) -> None:
        self.spec, self.journal, self.began_ns = spec, journal, 0
        self.within_reach = of_job(spec)
        self.secrets = searchable(self.within_reach, spec["secrets"])
        if self.secrets:
            from .scanner import Scanner  # Imported here, so that other jobs start faster.

            self.scanner = Scanner(self.secrets)

    def begin(self) -> None:
        if self.secrets or self.spec["secrets"]:
            salt = self.spec["identity"]["run_uid"]
            self._note(CREDENTIALS, {name: fingerprint(value, salt) for name, value in self.secrets.items()})
            # The file system's clock, which may differ from this node's.
            self.began_ns = os.fstat(self.journal).st_ctime_ns

    def in_row(self, folder: str, artifacts: dict[str, str]) -> None:
        """Search a row's files, unless their digests in `artifacts` show that all are empty."""
        if self.secrets and any(digest != evidence.EMPTY_SHA256 for digest in artifacts.values()):
            self._search(folder, set())

    def in_the_rest(self) -> None:
        """Search what unfinished rows and sidecars have left, and what the job wrote elsewhere in the run folder."""
        if not self.secrets:
            return
        out = self.spec["out"]
        finished = {f"{out}/rows/{row['id']}" for row in self.spec["rows"]}
        self._search(out, {folder for folder in finished if os.path.exists(f"{folder}/{evidence.RESULT}")})
        ops = os.path.dirname(os.path.dirname(out))
        snapshot = self.spec.get("code", {}).get("frozen") or self.spec["cwd"]
        for folder in (snapshot, *self.spec["state_dirs"].values()):
            if folder.startswith((f"{ops}/source/", f"{ops}/state/")):
                # Allow for a file system that keeps times in whole seconds.
                self._search(folder, set(), self.began_ns - 2 * 10**9)
        self._note(SEARCHED, {})

    def _search(self, folder: str, skip: set[str], since_ns: int = 0) -> None:
        from .scanner import Unsearchable, walk

        found: dict[str, list[str] | None] = {}
        for entry in walk(folder, skip):
            names: list[str] | None = None
            with contextlib.suppress(Unsearchable, OSError):
                try:
                    is_old = since_ns and entry.stat().st_ctime_ns < since_ns
                    names = [] if is_old else sorted(self.scanner.in_file(entry.path))
                except FileNotFoundError:
                    names = []
            if names != []:
                found[evidence.printable(os.path.relpath(entry.path, self.spec["out"]))] = names
        if found:
            self._note(FOUND, found)

    def _note(self, event: str, values: dict[str, Any]) -> None:
        evidence.write_all(self.journal, evidence.line({"event": event, "values": values}))
