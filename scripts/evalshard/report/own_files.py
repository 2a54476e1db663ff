"""Finds the plain files of a run folder that are reached through no link. A row can leave links to anywhere."""

import os
import stat
from pathlib import Path
from typing import Literal

from evalshard.model.outcomes import RowResult
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.worker import evidence

_Kind = Literal["folder", "file", "empty file", "other"]


class OwnFiles:
    """Looks at each path once, because a shared disk charges for every look. Make a new one to see changes."""

    def __init__(self, run: Run) -> None:
        self._run, self._layout = run, run.layout
        self._seen: dict[str, _Kind] = {}
        self._attempts: dict[Attempt, tuple[str, list[str]]] = {}
        self._row_dirs: dict[str, Path | None] = {}

    def note_audited(self, result: RowResult) -> None:
        """Take a row's folder and logs to be as its result says, since an audit has just compared them."""
        if attempt := self._run.history.accepted_attempt.get(result.row_id):
            self._row_dirs[result.row_id] = folder = self._layout.attempt_rows(*attempt.key) / result.row_id
            relative = self._layout.relative(folder)
            self._seen[relative] = "folder"
            for name in result.artifacts.keys() & evidence.LOGS:
                if evidence.is_file_digest(digest := result.artifacts[name]):
                    self._seen[f"{relative}/{name}"] = "empty file" if digest == evidence.EMPTY_SHA256 else "file"

    def row_dir(self, row_id: str) -> Path | None:
        if row_id not in self._row_dirs:
            self._row_dirs[row_id] = self._run.row_dir(row_id)
        return self._row_dirs[row_id]

    def has_folder(self, path: Path) -> bool:
        return self._kind(self._layout.relative(path)) == "folder"

    def has_file(self, path: Path) -> bool:
        return self._kind(self._layout.relative(path)) in ("file", "empty file")

    def has_content(self, path: Path) -> bool:
        """Whether it is such a file, and not empty."""
        return self._kind(self._layout.relative(path)) == "file"

    def logs_of_row(self, folder: str) -> dict[str, bool]:
        """The logs in a row's folder, each with whether it has content. These paths are relative to the run folder."""
        kinds = {path: self._kind(path) for path in (f"{folder}/{name}" for name in evidence.LOGS)}
        return {path: kind == "file" for path, kind in kinds.items() if kind in ("file", "empty file")}

    def logs_of_attempt(self, attempt: Attempt, row_id: str) -> list[str]:
        """The relative paths of the logs with content that the row has in this attempt, and then of its job's."""
        if attempt not in self._attempts:
            layout = self._layout
            logs = sorted(filter(self.has_content, layout.attempt(*attempt.key).glob("*.log")))
            self._attempts[attempt] = layout.relative(layout.attempt_rows(*attempt.key)), [*map(layout.relative, logs)]
        rows, of_job = self._attempts[attempt]
        return [path for path, has_content in self.logs_of_row(f"{rows}/{row_id}").items() if has_content] + of_job

    def _kind(self, relative: str) -> _Kind:
        if relative not in self._seen:
            parent, _, name = relative.rpartition("/")
            is_inside = name != ".." and (not parent or self._kind(parent) == "folder")
            self._seen[relative] = _kind_on_disk(f"{self._layout.root}/{relative}") if is_inside else "other"
        return self._seen[relative]


def _kind_on_disk(path: str) -> _Kind:
    try:
        found = os.lstat(path)
    except OSError:
        return "other"
    if stat.S_ISREG(found.st_mode):
        return "file" if found.st_size else "empty file"
    return "folder" if stat.S_ISDIR(found.st_mode) else "other"
