"""The matches of a `glob` axis."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct

from evalshard.support.errors import UserError

MAX_MATCHES = 100_000
_WILDCARD = re.compile(r"[*?[]")


class Glob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pattern: str
    ready: tuple[str, ...] = ()
    every: int = 0


class Match(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The parts of the path from the pattern's first wildcard to its last.
    name: str
    # Absolute, since the run's snapshot lacks what appeared after the freeze.
    path: str
    step: int | None = None

    @property
    def order(self) -> tuple[bool, int, str]:
        return self.step is None, self.step or 0, self.name


def last_number(name: str) -> int | None:
    """The last whole number in a name. The 5 in .h5 or .hdf5 does not count."""
    numbers = re.findall("[0-9]+", re.sub(r"\.(h5|hdf5)$", "", name))
    return int(numbers[-1]) if numbers else None


def ready_matches(axis: Glob, workdir: Path, known: Collection[str] = ()) -> list[Match]:
    """The matches whose `ready` files all exist, by step, less those whose name is `known`.

    Only the folders in which a wildcard stands are listed.
    """
    parts = Path(axis.pattern).parts
    # Counted from the end, since `~` may stand for several parts.
    wild = [at - len(parts) for at, part in enumerate(parts) if _WILDCARD.search(part)] or [-1]
    matches, in_name = [], slice(wild[0], wild[-1] + 1 or None)
    pattern, skipped = os.path.expanduser(axis.pattern), known if len(wild) == 1 else ()
    for number, found in enumerate(_paths(pattern, workdir, skipped), len(skipped)):
        if number >= MAX_MATCHES:
            raise UserError(f"`{axis.pattern}` matches more than {MAX_MATCHES:,} paths; narrow it, or use a `file`")
        name = "/".join([part for part in found.split("/") if part not in ("", ".")][in_name])
        if name in known:
            continue
        path, step = str(workdir / found), last_number(name)
        if axis.every and (step is None or step % axis.every):
            continue
        if is_ready(path, axis.ready):
            matches.append(Match(name=name, path=path, step=step))
    return sorted(matches, key=lambda match: match.order)


def _paths(pattern: str, workdir: Path, skipped: Collection[str]) -> Iterator[str]:
    """The paths that match, less those in which the first wildcard stands for a `skipped` name.

    Those cost only their place in one listing, so a watch stays quick however many matches it has.
    """
    parts = pattern.split("/")
    at = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), None)
    if at is None or not skipped:
        yield from glob.iglob(pattern, root_dir=workdir)
        return
    try:
        names = set(os.listdir(workdir / "/".join([*parts[:at], ""]))).difference(skipped)
    except OSError:
        return
    for name in fnmatch.filter(names, parts[at]):
        # As in a shell, a wildcard does not match a leading dot.
        if parts[at].startswith(".") or not name.startswith("."):
            yield from glob.iglob("/".join([*parts[:at], glob.escape(name), *parts[at + 1 :]]), root_dir=workdir)


def is_ready(path: str, ready: tuple[str, ...]) -> bool:
    if not os.path.exists(path):
        return False
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return all(
        any(os.path.exists(os.path.join(folder, name)) for name in glob.iglob(each, root_dir=folder)) for each in ready
    )
