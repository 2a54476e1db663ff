"""Lets the finished runs of a large repository store the files that they have in common only once.

Rows may write to their snapshot, so its files are never shared while any can run. A snapshot *rests* from the end of a
run until it is woken for further rows, and only resting ones share files, as read-only hard links.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from evalshard.model.layout import Layout
from evalshard.model.plan import Code
from evalshard.model.snapshot.listing import Listing
from evalshard.model.snapshot.names import from_top
from evalshard.support import files, locks
from evalshard.worker import evidence

# A smaller snapshot is not worth sharing.
LEAST_FILES = 1000
_WRITABLE = 0o222


def rest(layout: Layout, code: Code) -> None:
    """Replace files by links to those of the project's last finished run. Call this only while no job is live."""
    if not code.snapshot_sha256 or layout.resting.exists():
        return
    listing = files.read(layout.code_listing, Listing)
    if len(listing.code) < LEAST_FILES:
        return
    project = os.fsencode(code.workdir)
    other, stamp = _last_resting(layout, project)
    # Written first, so that the next command undoes whatever a kill leaves half done.
    files.write(layout.resting, b"", durable=True)
    if other:
        for place, digest in _copied(listing):
            with contextlib.suppress(OSError):
                _share(f"{other.snapshot}/{place}", f"{layout.snapshot}/{place}", digest, _spare_name(layout))
        # If the other run has been woken meanwhile, its rows may write to files that it took for its own.
        if _stamp(other) != stamp:
            wake(layout)
            return
    files.write(layout.resting, project)


def wake(layout: Layout) -> None:
    """Give a resting snapshot its own files again, so that rows may run in it."""
    if layout.resting.exists():
        with locks.locked(layout.source):
            if layout.resting.exists():
                _unshare(layout)


def _unshare(layout: Layout) -> None:
    files.write(layout.resting, b"", durable=True)  # No run shares with it from now on.
    is_intact, spare = True, _spare_name(layout)
    for place, digest in _copied(files.read(layout.code_listing, Listing)):
        path = f"{layout.snapshot}/{place}"
        found = os.lstat(path) if os.path.lexists(path) else None
        if not (found and stat.S_ISREG(found.st_mode)):
            is_intact = False
            continue
        if found.st_nlink > 1:
            Path(spare).unlink(missing_ok=True)
            os.replace(shutil.copy2(path, spare), path)
        if not found.st_mode & stat.S_IWUSR:
            os.chmod(path, found.st_mode | stat.S_IWUSR)
        is_intact = is_intact and evidence.file_sha256(path, digest) == digest
    if is_intact:
        os.utime(layout.code_listing)  # A worker reads only the files that have changed after the listing.
    layout.resting.unlink()


def _copied(listing: Listing) -> Iterator[tuple[str, str]]:
    """The place and the digest of each file of code that the snapshot has a copy of."""
    linked = set(listing.linked)
    for name, digest in listing.code.items():
        if name not in linked and not digest.startswith(evidence.LINK):
            yield from_top(listing.subfolder, name), digest


def _spare_name(layout: Layout) -> str:
    return f"{layout.resting}.partial"


def _stamp(layout: Layout) -> tuple[int, int] | None:
    """Changes whenever the snapshot is woken."""
    with contextlib.suppress(OSError), layout.resting.open("rb") as file:
        found = os.fstat(file.fileno())
        return (found.st_mtime_ns, found.st_ino) if found.st_size else None
    return None


def _last_resting(layout: Layout, project: bytes) -> tuple[Layout | None, tuple[int, int] | None]:
    """Of the project's runs beside this one, the one that came to rest last, with its stamp."""
    found = {}
    for other in map(Layout, layout.root.absolute().parent.iterdir()):
        if (stamp := _stamp(other)) and files.read_if_there(other.resting) == project:
            found[other] = stamp
    return max(found.items(), key=lambda each: each[1], default=(None, None))


def _share(theirs: str, ours: str, digest: str, spare: str) -> None:
    found = os.lstat(theirs)
    if not stat.S_ISREG(found.st_mode) or _traits(found) != _traits(os.lstat(ours)):
        return
    if evidence.file_sha256(theirs, digest) == digest:
        if found.st_mode & _WRITABLE:
            os.chmod(theirs, found.st_mode & ~_WRITABLE)
        os.link(theirs, spare)
        os.replace(spare, ours)


def _traits(found: os.stat_result) -> tuple[int, ...]:
    return found.st_mode & ~_WRITABLE, found.st_uid, found.st_gid, found.st_size, found.st_mtime_ns
