"""The snapshot's links to what is not frozen: ignored paths, key files and large files."""

import contextlib
import os
import stat
import time
from pathlib import Path

from evalshard.model.layout import Layout
from evalshard.model.plan import Code
from evalshard.model.snapshot import names
from evalshard.model.snapshot.listing import Listing
from evalshard.support import files, git
from evalshard.support.errors import UserError
from evalshard.worker import evidence

LEAST_PAUSE_S = 0.5
# Looking at a large project is slow, so looks are spaced out to take at most this share of the time.
SHARE_OF_TIME = 0.02


def mode_like(source: os.stat_result, copy: os.stat_result) -> int:
    """The source's mode. Members of another group than the source's get only what everyone had."""
    mode = stat.S_IMODE(source.st_mode) & 0o777
    if source.st_gid != copy.st_gid:
        common = (mode >> 3) & mode & 0o7
        return mode & 0o700 | common << 3 | common
    return mode


def make_folder(top: Path, snapshot: Path, place: str) -> None:
    """Make a folder of the snapshot and those above it, each with the mode of the live one."""
    folder = snapshot / place
    if os.path.lexists(folder):
        return
    make_folder(top, snapshot, os.path.dirname(place))
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(mode_like((top / place).stat(), folder.stat()) | 0o700)


def link(top: Path, snapshot: Path, place: str) -> None:
    make_folder(top, snapshot, os.path.dirname(place))
    (snapshot / place).symlink_to(top / place)


def leads_to_project(entry: os.DirEntry[str], layout: Layout) -> bool:
    """Whether this is a link that `link` made. Its target ends with its own place in the snapshot."""
    place = entry.path.removeprefix(str(layout.snapshot))
    return entry.is_symlink() and os.path.isabs(target := os.readlink(entry)) and target.endswith(place)


def links_to_project(layout: Layout) -> list[Path]:
    found = evidence.entries(str(layout.snapshot)) if layout.snapshot.is_dir() else {}
    return [Path(entry) for entry in found.values() if leads_to_project(entry, layout)]


def relink(layout: Layout, code: Code) -> None:
    """Get the snapshot ready for rows: point its links and git at the project where it is now."""
    if not code.snapshot_sha256:
        return
    top = names.top_of(Path(code.workdir), code.subfolder)
    linked = [names.from_top(code.subfolder, name) for name in files.read(layout.code_listing, Listing).linked]
    if code.commit:
        git.pin(top, layout.snapshot, code.commit, linked)
    for place in linked:
        if not (layout.snapshot / place).exists() and (top / place).exists():
            (layout.snapshot / place).unlink(missing_ok=True)
            link(top, layout.snapshot, place)


class Linker:
    """Links the ignored paths that appear after the freeze, such as a new checkpoint."""

    def __init__(self, layout: Layout, code: Code) -> None:
        self._layout, self._code = layout, code
        self._top = names.top_of(Path(code.workdir), code.subfolder)
        # The live folders that are real folders in the snapshot. A new entry changes a folder's time.
        self._folders: set[str] = set()
        self._times: dict[str, int] = {}
        self._repositories: list[Path] = []

    def keep_up(self) -> None:
        """Refresh for as long as the process lives, so that running and queued rows see new paths too."""
        pause_s = LEAST_PAUSE_S
        while self._code.snapshot_sha256:
            time.sleep(pause_s)
            began = time.monotonic()
            self.refresh()
            pause_s = max(LEAST_PAUSE_S, (time.monotonic() - began) / SHARE_OF_TIME)

    def refresh(self) -> None:
        if not self._code.snapshot_sha256:
            return
        # The run needs nothing from the live project, so it goes on if that has been moved or broken.
        with contextlib.suppress(OSError, UserError):
            if not self._folders:
                self._start()
            times = {folder: self._time(folder) for folder in self._folders}
            if times != self._times:
                self._times = times
                for path in names.ignored(self._repositories, self._layout.root.resolve()):
                    self._link(path)

    def _start(self) -> None:
        listing = files.read(self._layout.code_listing, Listing)
        self._repositories = names.repositories(Path(self._code.workdir), self._top)
        parents = {name.rpartition("/")[0] for name in (*listing.code, *listing.settings, *listing.linked)}
        for folder in {*parents, *listing.folders, ""}:
            self._watch_above(names.from_top(listing.subfolder, os.path.join(folder, "*")))
        root = self._layout.root.resolve()
        if root.is_relative_to(self._top):
            self._watch_above(str(root.relative_to(self._top)))

    def _watch_above(self, place: str) -> None:
        while (place := os.path.dirname(place)) not in self._folders:
            self._folders.add(place)

    def _time(self, folder: str) -> int:
        try:
            return os.stat(f"{self._top}/{folder}").st_mtime_ns
        except OSError:
            return 0

    def _link(self, path: Path) -> None:
        snapshot, place = self._layout.snapshot.resolve(), str(path.relative_to(self._top))
        copy = snapshot / place
        if copy.parent.resolve() != copy.parent or copy.is_symlink() or names.named(place, names.CACHES):
            return
        self._watch_above(place)
        if not copy.exists():
            with contextlib.suppress(FileExistsError):
                link(self._top, snapshot, place)
                git.exclude(snapshot, place)
        elif copy.is_dir() and path.is_dir():
            self._watch_above(f"{place}/*")
            for child in path.iterdir():
                self._link(child)
