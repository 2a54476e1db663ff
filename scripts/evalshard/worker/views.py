"""Gives a row its own view of a producer's folder: hard links to the recorded files, and none that others added."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping

from . import evidence


class Views:
    """The views of one lane. One that a row has left as it was goes to the next row, since linking takes a while."""

    def __init__(self) -> None:
        # By a producer's folder: the inode of each path in its view, and where that view waits while no row has it.
        self._contents: dict[str, dict[str, int]] = {}
        self._spare: dict[str, str] = {}

    def make(self, views: Mapping[str, str], values: dict[str, str]) -> None:
        """Make the view of each folder, and lead the `values` of the row's placeholders there."""
        for folder, view in views.items():
            _clear(view)
            try:
                os.makedirs(os.path.dirname(view), exist_ok=True)
                if folder in self._spare:
                    os.rename(self._spare.pop(folder), view)
                else:
                    _link(folder, view)
                    self._contents[folder] = _contents(view)
            except OSError:
                _clear(view)  # The folder is read-only or has no hard links, so the row reads the folder itself.
                continue
            inside = {name: path for name, path in values.items() if f"{path}/".startswith(f"{folder}/")}
            values.update({name: view + path[len(folder) :] for name, path in inside.items()})

    def remove(self, views: Mapping[str, str]) -> None:
        """Take the views away, with what the row added. A link stays, since its output may name the paths it read."""
        for folder, view in views.items():
            if os.path.isdir(view):
                with contextlib.suppress(OSError):
                    if _contents(view) == self._contents[folder]:
                        # The name has a space, so it cannot be another producer's.
                        os.rename(view, f"{view} spare")
                        self._spare[folder] = f"{view} spare"
                _clear(view)
                with contextlib.suppress(OSError):
                    os.symlink(os.path.relpath(folder, os.path.dirname(view)), view)

    def finish(self) -> None:
        while self._spare:
            _clear(self._spare.popitem()[1])


def _link(folder: str, view: str) -> None:
    os.mkdir(view, 0o700)
    found = evidence.entries(folder)
    recorded = set(found)
    # A copy that was staged for a pod has no result, and only recorded files.
    if evidence.RESULT in found:
        with open(found[evidence.RESULT], "rb") as result:
            recorded &= {*json.load(result)["artifacts"], evidence.RESULT}
    targets = {found[name].path: view + found[name].path[len(folder) :] for name in recorded}
    for parent in set(map(os.path.dirname, targets.values())) - {view}:
        os.makedirs(parent, exist_ok=True)
    for source, target in targets.items():
        os.link(source, target, follow_symlinks=False)


def _contents(folder: str, prefix: str = "") -> dict[str, int]:
    found = {}
    with os.scandir(folder) as listing:
        for entry in listing:
            found[prefix + entry.name] = entry.inode()
            if entry.is_dir(follow_symlinks=False):
                found.update(_contents(entry.path, f"{prefix}{entry.name}/"))
    return found


def _clear(view: str) -> None:
    if os.path.islink(view):
        os.unlink(view)
    elif os.path.exists(view):
        import shutil  # Imported here, so that other jobs start faster.

        shutil.rmtree(view, ignore_errors=True)
