"""Makes the frozen copy, and finds out how it differs from its listing later."""

import contextlib
import os
import shutil
import sys
from functools import cache, partial
from pathlib import Path

from evalshard.model.layout import Layout
from evalshard.model.plan import Code
from evalshard.model.snapshot import links
from evalshard.model.snapshot.listing import Listing, uncommitted
from evalshard.model.snapshot.names import CACHES, from_top, named, top_of
from evalshard.support import files, git
from evalshard.support.errors import UserError
from evalshard.support.filesystem import restrict_like
from evalshard.worker import code_watch, evidence


def take(workdir: Path, layout: Layout, listing: Listing, *, copy: bool) -> Code:
    """Record the listing and, in a git project, copy the files that it names."""
    commit = (git.ask(workdir, "rev-parse", "HEAD") or "") if listing.in_git else ""
    copied = copy and listing.in_git
    changed = uncommitted(workdir, listing) if listing.in_git else []
    originals = layout.source / code_watch.ORIGINALS
    # Remove what an interrupted freeze has left.
    for folder in (layout.snapshot, originals):
        shutil.rmtree(folder, ignore_errors=True)
    if copied:
        _copy(top_of(workdir, listing.subfolder), layout.snapshot, listing)
        _keep_originals(layout.snapshot / listing.subfolder, originals, listing, changed)
    return Code(
        commit=commit,
        dirty=listing.in_git and (not commit or bool(changed)),
        snapshot_sha256=files.digest(listing.code) if copied else "",
        # Written after the copy, so that a worker need not read the files that are older than the listing.
        listing_sha256=files.write(layout.code_listing, files.pretty(listing), durable=True),
        workdir=str(workdir),
        subfolder=listing.subfolder,
        python_path=_own_imports(workdir, listing) if copied else (),
    )


def _copy(top: Path, target: Path, listing: Listing) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(mode=0o700)  # Closed to others until all that is in it has its mode.
    subfolder, linked = listing.subfolder, set(listing.linked)
    make_folder = cache(partial(links.make_folder, top, target))
    for name, digest in (listing.code | listing.settings).items():
        if name in linked:
            continue
        place = from_top(subfolder, name)
        source, copy = f"{top}/{place}", f"{target}/{place}"
        make_folder(os.path.dirname(place))
        if digest.startswith(evidence.LINK):
            os.symlink(digest.removeprefix(evidence.LINK), copy)
        elif _copy_file(source, copy) != digest and name in listing.code:
            raise UserError(
                f"{source} changed while it was being frozen; run the same command again, or have git ignore it"
            )
    for name in listing.linked:
        links.link(top, target, from_top(subfolder, name))
    for name in (".", *listing.folders):
        links.make_folder(top, target, from_top(subfolder, name))
    target.chmod(links.mode_like(top.stat(), target.stat()) | 0o700)
    restrict_like(target, top)


def _copy_file(source: str, copy: str) -> str:
    """Copy a file and its time, and return the copy's digest. Where the file system can, the two share their blocks.

    A hard link would always be free, but a row that wrote to it would change another run's file, or the user's.
    """
    with open(source, "rb", buffering=0) as old, open(copy, "w+b", buffering=0) as new:
        before, made, copied = os.fstat(old.fileno()), os.fstat(new.fileno()), 0
        with contextlib.suppress(OSError, AttributeError):  # Not every system has this call, or allows it across disks.
            copied = os.copy_file_range(old.fileno(), new.fileno(), before.st_size)
        if copied < before.st_size:
            shutil.copyfileobj(old, new)
        os.fchmod(new.fileno(), links.mode_like(before, made))
        digest = evidence.open_file_sha256(new.fileno(), before.st_size)
    # After closing it, since NFS sets a file's time when its data arrives.
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    if os.path.islink(source):
        restrict_like(Path(copy), Path(source))
    return digest


def _keep_originals(project: Path, originals: Path, listing: Listing, uncommitted: list[str]) -> None:
    """Keep a second copy of the files that git could not give back if a row changed them."""
    changed, linked = set(uncommitted), set(listing.linked)
    # git names a submodule with changes, and not the files in it.
    folders = tuple(f"{name}/" for name in changed - listing.code.keys())
    for name, digest in listing.code.items():
        if (name in changed or name.startswith(folders)) and name not in linked and digest.isalnum():
            originals.mkdir(mode=0o700, exist_ok=True)
            if not (originals / digest).exists():
                _copy_file(f"{project}/{name}", f"{originals}/{digest}")


def _own_imports(workdir: Path, listing: Listing) -> tuple[str, ...]:
    """The repository's folders on sys.path. Rows get their frozen copies, also where nothing is installed."""
    folders = {str(parent) for name in listing.code if name.endswith(".py") for parent in Path(name).parents}
    inside = [os.path.relpath(entry, workdir) for entry in sys.path[1:] if os.path.isabs(entry)]
    return tuple(dict.fromkeys(entry for entry in inside if entry in folders))


def leftovers(layout: Layout, listing: Listing) -> dict[str, str]:
    """How the snapshot differs from its listing: "" for a new file, "deleted", or a changed file's digest."""
    found = evidence.entries(str(layout.snapshot)) if layout.snapshot.is_dir() else {}
    if listing.subfolder:
        found = {os.path.relpath(f"/{name}", f"/{listing.subfolder}"): entry for name, entry in found.items()}
    frozen = {evidence.printable(name): digest for name, digest in (listing.code | listing.settings).items()}
    linked = {*listing.linked, *(name for name, digest in frozen.items() if digest.startswith(evidence.LINK))}
    changed = {
        name: ""
        for name in found.keys() - frozen.keys() - linked
        if not named(name, CACHES) and not links.leads_to_project(found[name], layout)
    }
    for name in frozen.keys() - linked - listing.settings.keys():
        digest = evidence.entry_digest(found[name]) if name in found else "deleted"
        if digest != frozen[name]:
            changed[name] = digest
    return dict(sorted(changed.items()))
