"""Gives a row its own view of a producer's folder: links to the recorded files, and none that others added."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Mapping

from . import evidence


class Views:
    """The views of one lane. One that a row has left as it was goes to the next row, since linking takes a while."""

    def __init__(self, rank: int | None) -> None:
        """`rank` is given if the row spans nodes. Its ranks share one view, so that they can pass each other files."""
        self._rank = rank
        # By a producer's folder: the inode of each path in its view, and where that view waits while no row has it.
        self._contents: dict[str, dict[str, int]] = {}
        self._spare: dict[str, str] = {}

    def make(self, views: Mapping[str, str], values: dict[str, str]) -> str:
        """Make the view of each folder, and lead the `values` of the row's placeholders there.

        Returns why the row must not run, or nothing if it may.
        """
        by_producer = {}
        for folder, view in views.items():
            try:
                self._make(folder, view)
                by_producer[os.path.basename(view)] = folder, view
            except OSError as error:
                # No row can add a file to a read-only folder, so it is safe to read without a view.
                if os.access(folder, os.W_OK):
                    return f"cannot make its own view of {folder}: {error.strerror}"
        for name, path in values.items():
            if name.startswith("${") and (made := by_producer.get(name[2:].partition(":")[0])):
                values[name] = made[1] + path[len(made[0]) :]
        return ""

    def _make(self, folder: str, view: str) -> None:
        own = view if self._rank is None else f"{view} rank {self._rank}"
        _clear(own)
        os.makedirs(os.path.dirname(view), exist_ok=True)
        try:
            if folder in self._spare:
                os.rename(self._spare.pop(folder), own)
            elif _fill(folder, own):
                # A view with copies is never passed on, since the row may have changed them.
                self._contents[folder] = _contents(own)
            if own != view:
                os.rename(own, view)
        except OSError as error:
            _clear(own)
            # These two mean that another rank has made the view first.
            if own == view or error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise

    def remove(self, views: Mapping[str, str]) -> None:
        """Take the views away, with what the row added. A link stays, since its output may name the paths it read."""
        for folder, view in views.items():
            if os.path.isdir(view):
                with contextlib.suppress(OSError):
                    if _contents(view) == self._contents.get(folder):
                        # The name has a space, so it cannot be another producer's.
                        os.rename(view, f"{view} spare")
                        self._spare[folder] = f"{view} spare"
                _clear(view)
                with contextlib.suppress(OSError):
                    os.symlink(os.path.relpath(folder, os.path.dirname(view)), view)

    def finish(self) -> None:
        while self._spare:
            _clear(self._spare.popitem()[1])


def _fill(folder: str, view: str) -> bool:
    """Put the producer's recorded files in a new view. Returns whether they are all links."""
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
    all_linked = True
    for source, target in targets.items():
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:
            if not os.access(folder, os.W_OK):
                raise
            try:
                os.symlink(os.path.relpath(source, os.path.dirname(target)), target)
            except OSError:
                import shutil  # Imported here, so that other jobs start faster.

                shutil.copy(source, target)
                all_linked = False
    return all_linked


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
