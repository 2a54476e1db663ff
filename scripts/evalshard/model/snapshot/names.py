"""Finds the paths of a project, and tells code from what only lies beside it."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import translate
from functools import cache
from itertools import islice
from pathlib import Path

from evalshard.manifest import sheet
from evalshard.model.layout import Layout
from evalshard.support import documents, git
from evalshard.support.errors import UserError
from evalshard.worker.credentials import is_key_file

LARGE_BYTES = 100 << 20
CACHES = (
    ".git",
    "__pycache__",
    ".snakemake",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".import_linter_cache",
    ".hypothesis",
    ".DS_Store",
)
CONSOLE_LOGS = ("nohup.out", "slurm-*.out", "*.log")
SOURCE_SUFFIXES = (".py", ".sh")
MANIFEST_SUFFIXES = (".yaml", ".yml", ".json", *sheet.SUFFIXES)
MOST_FOLDERS_OUTSIDE_GIT = 2000
# Only a file whose start has one of these words is parsed to see whether it is a manifest.
_COMMAND = re.compile(rb"\b(command|shell)\b", re.IGNORECASE)
_START_BYTES = 1 << 16


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)))


def named(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether any part of the path matches one of the globs."""
    return any(map(_any_of(patterns).match, name.split("/")))


def from_top(subfolder: str, name: str) -> str:
    """A name as seen from the top of the repository, in which the project is `subfolder`."""
    return os.path.normpath(f"{subfolder}/{name}") if subfolder else name


def top_of(workdir: Path, subfolder: str) -> Path:
    return Path(os.path.normpath(workdir / ("../" * len(Path(subfolder).parts))))


def holds_keys(name: str) -> bool:
    return any(map(is_key_file, name.split("/")))


def key_file(name: str, path: Path | None) -> str:
    """The name up to its first part that may hold keys; empty if it has none and `path` is no link to such a file."""
    parts = name.split("/")
    for depth, part in enumerate(parts, 1):
        if is_key_file(part):
            return "/".join(parts[:depth])
    return name if path and path.is_symlink() and is_key_file(os.path.basename(os.path.realpath(path))) else ""


def consoles() -> set[tuple[int, int]]:
    """The device and inode of the files that this process prints to."""
    with contextlib.suppress(OSError):
        return {(each.st_dev, each.st_ino) for each in map(os.fstat, (1, 2))}
    return set()


def is_console(name: str, status: os.stat_result, printed_to: Collection[tuple[int, int]]) -> bool:
    """Whether the file holds a driver's own output, and so is not code."""
    return ("/" not in name and named(name, CONSOLE_LOGS)) or (status.st_dev, status.st_ino) in printed_to


def is_manifest(path: Path) -> bool:
    """Whether the file is a list of rows that each have an ID and a command."""
    suffix = path.suffix.lower()
    if suffix not in MANIFEST_SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    is_sheet = suffix in sheet.SUFFIXES
    # A workbook is compressed, so its start shows nothing.
    if suffix != ".xlsx" and not (_COMMAND.search(start) and (is_sheet or b"rows" in start)):
        return False
    try:
        document = sheet.read_sheet(path.read_bytes(), path)[0] if is_sheet else documents.load(path)
    except UserError:
        return False
    rows = document.get("rows") if isinstance(document, dict) else None
    return isinstance(rows, list) and bool(rows) and all(map(_is_row, rows))


def _is_row(row: object) -> bool:
    return isinstance(row, dict) and bool(row.keys() & {"id", "row_id"}) and bool(row.keys() & {"command", "shell"})


def _files(folder: Path, *options: str) -> Iterator[Path]:
    """The files that git lists with these options, with those of submodules and other nested repositories."""
    for name in git.ls(folder, *options):
        path = folder / name
        if os.path.isfile(path) or os.path.islink(path):
            yield path
        elif (path / ".git").exists():
            yield from _files(path, "--cached", "--others")


def _repositories(folder: Path) -> Iterator[Path]:
    """The folder and the submodules under it."""
    yield folder
    for entry in git.ls(folder, "--stage"):
        path = folder / entry.partition("\t")[2] if entry.startswith("160000") else None
        if path and (path / ".git").exists():
            yield from _repositories(path)


def repositories(workdir: Path, top: Path) -> list[Path]:
    """The folders in which git must be asked for ignored paths, since it does not look into a nested repository."""
    untracked = [workdir / name for name in git.ls(workdir, "--others")]
    nested = [path for path in untracked if (path / ".git").exists() and not path.is_symlink()]
    return [each for folder in (top, *nested) for each in _repositories(folder)]


def ignored(folders: Collection[Path], root: Path) -> Iterator[Path]:
    """What git ignores in these repositories, less the run folder `root`."""
    for folder in folders:
        for name in git.ls(folder, "--others", "--ignored", "--directory"):
            if not named(name, CACHES):
                yield from around(folder / name, root)


def around(path: Path, inner: Path) -> Iterator[Path]:
    """The path itself or, if it contains `inner`, everything else in it."""
    if path in inner.parents and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from around(child, inner)
    elif not path.is_relative_to(inner):
        yield path


def in_git(workdir: Path, top: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """Each path of the repository, and whether it is left in place and linked."""
    yield from ((path, False) for path in _files(workdir, "--cached", "--others"))
    yield from ((path, True) for path in ignored(repositories(workdir, top), root))
    if top == workdir:
        return
    yield from ((path, False) for path in _files(top, "--cached") if not path.is_relative_to(workdir))
    # Outside the project, untracked files may be anything, as in a home folder that is in git. Only scripts are copied.
    for name in git.ls(top, "--others", "--directory"):
        for path in (each for part in around(top / name, workdir) for each in around(part, root)):
            for each in _files(path, "--cached", "--others") if _is_package(path) else [path]:
                yield each, not (each.suffix in SOURCE_SUFFIXES and each.is_file())


def _is_package(path: Path) -> bool:
    """Whether this is a Python package, or a folder of them such as src."""
    if path.is_symlink() or path.name.startswith("."):
        return False
    return os.path.isfile(path / "__init__.py") or any(path.glob("*/__init__.py"))


def scripts(folder: Path) -> Iterator[Path]:
    """The scripts under a folder that is not in git. They stand in for its code."""
    for parent, folders, names in islice(os.walk(folder), MOST_FOLDERS_OUTSIDE_GIT):
        foreign = "pyvenv.cfg" in names or "conda-meta" in folders or Layout(Path(parent)).lock.exists()
        folders[:] = [] if foreign else sorted(name for name in folders if not name.startswith("."))
        found = [] if foreign else [Path(parent, name) for name in sorted(names) if name.endswith(SOURCE_SUFFIXES)]
        yield from (path for path in found if os.access(path, os.R_OK) and path.is_file())
