"""Lets a lane leave out the rows that would repeat a failure, since short rows fail faster than the driver can look.

The lane cannot read scores, so it decides nothing: the driver either holds such a row back or sends it again.
"""

from __future__ import annotations

from typing import Any

from . import evidence
from .score_files import score_glob

_SCORE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".eval", ".xml", ".yaml", ".yml", ".csv", ".tsv")


class Brake:
    def __init__(self, limit: int) -> None:
        """With a `limit` of 0, no row is left out. With 1, all are if the first one fails."""
        self._limit = limit
        self._repeats: Any = None
        self._has_given_up = False
        # Passed rows are looked at only after a failure, so that a run without any pays nothing.
        self._passed: list[dict[str, Any]] = []

    def note(self, row: dict[str, Any], ending: dict[str, Any], folder: str, artifacts: dict[str, str]) -> None:
        if not self._limit or ending["outcome"] == "blocked":
            return
        if ending["outcome"] == "passed" or _may_have_measured(row, ending, folder, artifacts):
            self._passed.append(row)
            return
        from .repeats import Repeats

        self._has_given_up = self._limit == 1 and not (self._passed or self._repeats)
        # It takes two failures to see what they share.
        self._repeats = self._repeats or Repeats(max(2, self._limit))
        self._repeats.note_failure(_traits(row), ending["detail"])

    def leaves_out(self, row: dict[str, Any]) -> bool:
        if not (self._repeats and self._repeats.has_suspects):
            return self._has_given_up
        while self._passed:
            self._repeats.note_measured(_traits(self._passed.pop()))
        return bool(self._repeats.suspect(_traits(row)))


def _traits(row: dict[str, Any]) -> Any:
    from .repeats import traits

    return traits(row["id"], row["argv"], row.get("axes", {}))


def _may_have_measured(row: dict[str, Any], ending: dict[str, Any], folder: str, artifacts: dict[str, str]) -> bool:
    if ending["failure_class"] != "agent_behavior":
        return False
    scores = row.get("scores", "")
    if scores == "exit_code":
        from . import last_error

        return not last_error.recognise(last_error.read(folder))
    names = [name for name in artifacts if name not in evidence.LOGS]
    return any(score_glob(scores).search(name) if scores else name.endswith(_SCORE_SUFFIXES) for name in names)
