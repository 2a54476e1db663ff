"""Which files of the project travel to a job."""

import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from evalshard.backends.transport.bundles import Link, Source, source_of
from evalshard.model.layout import Layout
from evalshard.model.plan import Plan
from evalshard.model.snapshot import Listing
from evalshard.model.snapshot.names import (
    CACHES,
    CONSOLE_LOGS,
    LARGE_BYTES,
    MANIFEST_SUFFIXES,
    from_top,
    holds_keys,
    top_of,
)
from evalshard.support import files
from evalshard.support.errors import UserError
from evalshard.worker import evidence

# Outside git, code cannot be told from data, so a folder larger than this is refused.
MOST_FILES, MOST_BYTES = 20_000, 1 << 30


def project_files(layout: Layout, plan: Plan, skip: set[str]) -> tuple[dict[str, Source], dict[str, str]]:
    """Return the files except those in `skip`, and the digests that the snapshot recorded for them.

    All names are relative to the top of the repository.
    """
    listing, frozen = files.read(layout.code_listing, Listing), bool(plan.code.snapshot_sha256)
    folder = layout.snapshot.absolute() if frozen else top_of(Path(plan.code.workdir), listing.subfolder)
    if not listing.in_git:
        return {name: source_of(folder / name) for name in _outside_git(folder, skip)}, {}
    # Leave out the manifest and the profiles, so that another run of the same code reuses the staged copy.
    config = {
        name: digest
        for name, digest in listing.settings.items()
        if name.endswith(MANIFEST_SUFFIXES)
        and not name.startswith("profiles/")
        and Path(name).name != plan.manifest_name
    }
    placed = {from_top(listing.subfolder, name): digest for name, digest in (listing.code | config).items()}
    # A snapshot of format 1 may hold key files.
    digests = {name: digest for name, digest in placed.items() if not (_within(name, skip) or holds_keys(name))}
    if not frozen:
        return {name: source_of(folder / name) for name in digests if os.path.lexists(folder / name)}, {}
    members: dict[str, Source] = {
        name: Link(digest.removeprefix(evidence.LINK)) if digest.startswith(evidence.LINK) else folder / name
        for name, digest in digests.items()
    }
    return members, digests


def changed_since_listed(layout: Layout, plan: Plan, members: Mapping[str, Source]) -> tuple[str, ...]:
    """The files to send that differ from the run's listing, as they can if there is no snapshot."""
    if plan.code.snapshot_sha256:
        return ()
    listing = files.read(layout.code_listing, Listing)
    sent = {name: members.get(from_top(listing.subfolder, name)) for name in listing.code}
    return tuple(
        name
        for name, path in sent.items()
        if isinstance(path, Path) and evidence.file_sha256(path) != listing.code[name]
    )


def _within(name: str, paths: set[str]) -> bool:
    return any(name == path or name.startswith(f"{path}/") for path in paths)


def _outside_git(folder: Path, skip: set[str]) -> list[str]:
    names, size = [], 0
    for name, entry in _visible(folder, "", skip | {"profiles"}):
        bytes_ = entry.stat(follow_symlinks=False).st_size
        if bytes_ <= LARGE_BYTES:
            names.append(name)
            size += bytes_
        if len(names) > MOST_FILES or size > MOST_BYTES:
            raise UserError(
                f"{folder} is not in git and holds over {MOST_FILES:,} files or {MOST_BYTES >> 30} GiB, too much to "
                "send as code; put the project in git, and list its data under `assets`"
            )
    return names


def _visible(folder: Path, prefix: str, skip: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the files to send. Hidden files (such as .env), caches, environments and run folders are skipped."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        name, path = prefix + entry.name, Path(entry.path)
        if (
            name in skip
            or holds_keys(entry.name)
            or any(fnmatchcase(entry.name, glob) for glob in (".*", *CACHES, *CONSOLE_LOGS))
        ):
            continue
        if entry.is_symlink() or (entry.is_file() and os.access(path, os.R_OK)):
            yield name, entry
        elif entry.is_dir() and os.access(path, os.R_OK | os.X_OK):
            signs = (path / "pyvenv.cfg", path / "conda-meta", Layout(path).lock, Layout(path).plan)
            if not any(sign.exists() for sign in signs):
                yield from _visible(path, f"{name}/", skip)
