"""Finds the files of a run that hold a credential, or that nobody could search for one.

The workers search for the values that they had, and the driver for those that it has now.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick

from evalshard.evidence import worker_searches
from evalshard.model import snapshot
from evalshard.model.collection import Problem
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.overlap import overlapped
from evalshard.worker import evidence, scanner
from evalshard.worker.credentials import credentials, fingerprint, is_exempt, searchable, variable_of
from evalshard.worker.scanner import TooLarge, Unsearchable

_DELETE = "keep the row from writing it and delete every file named, so that it runs again"
_HOLDS = "holds the value of {0}; " + _DELETE + ", or add {1} to `not_secret` if it is not a credential or is revoked"
_MISSED = (
    "could not be searched for {0}, whose value is not known here; "
    "run the same command with {1} as the row had it, or delete the file"
)


class Scanner(scanner.Scanner):
    if sys.version_info < (3, 14):
        streams = scanner.Scanner.streams | {scanner.ZSTD: "backports.zstd"}
        zip_module = "backports.zstd.zipfile"

    def __init__(self, secrets: Mapping[str, str]) -> None:
        super().__init__(secrets)
        self._matcher = BytesAhoCorasick([text for text, _ in self._pairs])

    def in_bytes(self, data: bytes) -> set[str]:
        return {self._pairs[index][1] for index, _, _ in self._matcher.find_matches_as_indexes(data)}


class _Finding(NamedTuple):
    path: str
    variable: str
    fingerprint: str
    detail: str


def forbidden_values(run: Run, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The credentials in the environment that no file may hold, by variable."""
    providers = {name for use in {row.provider for row in run.all_rows.values()} if use for name in use.env}
    return searchable(credentials(environ, run.env_names, run.not_secret), providers)


def all_forbidden_values(run: Run) -> dict[str, str]:
    """Those, and the passwords in its URLs and the values in the project's key files."""
    secrets = forbidden_values(run)
    return secrets | {name: value for name, value in searchable(run.suspects).items() if value not in secrets.values()}


def scan(run: Run) -> list[Problem]:
    secrets = all_forbidden_values(run)
    known = {name: fingerprint(value, run.plan.run_uid) for name, value in secrets.items()}
    found = list(_search(run, secrets, known)) if secrets else []
    if run.plan.format == 1:
        found = _as_in_format_1(run, found)
    for each in (*_reported(run), *_from_workers(run, known)):
        searched_now = _is_known(each.variable, each.fingerprint, known)
        if not searched_now and not is_exempt(each.variable, run.not_secret) and _exists(run, each.path):
            found += [each, *_published_copy(run, each)]
    problems: dict[tuple[str, str], Problem] = {}
    for path, variable, mark, detail in sorted(found):
        row_id = path.partition("rows/")[2].partition("/")[0]
        problems[path, variable] = Problem(
            kind="leaked",
            path=run.masked(path),
            detail=detail,
            row_ids=(row_id,) if row_id in run.rows else (),
            variable=variable,
            fingerprint=mark,
        )
    return list(problems.values())


def _is_known(name: str, mark: str, known: Mapping[str, str]) -> bool:
    """Whether the driver has that credential's value. Without a fingerprint, any value under its name must do."""
    if mark:
        return any(mark == each and variable_of(name) == variable_of(other) for other, each in known.items())
    return name in known


def _exists(run: Run, path: str) -> bool:
    # A backslash may stand for a byte that JSON cannot hold.
    name = path.encode().decode("unicode_escape").encode("latin-1") if "\\x" in path else b""
    return any(os.path.lexists(run.layout.root / each) for each in (path, os.fsdecode(name)) if each)


def _search(run: Run, secrets: Mapping[str, str], known: Mapping[str, str]) -> Iterator[_Finding]:
    root, searcher = str(run.layout.root), Scanner(secrets)
    rows, answers = f"{root}/rows", dict[int, set[str]]()

    def search(entry: os.DirEntry[str]) -> list[_Finding]:
        path = evidence.printable(entry.path[len(root) + 1 :])
        try:
            if not path.startswith("rows/") or entry.inode() not in answers:
                answers[entry.inode()] = searcher.in_file(entry.path)
        except FileNotFoundError:
            return []
        except (Unsearchable, PermissionError) as error:
            # Only its owner can read the site, which was checked for credentials when it was loaded.
            if isinstance(error, TooLarge) or (run.plan.format > 1 and entry.path != str(run.layout.site)):
                why = "cannot be read" if isinstance(error, PermissionError) else error
                return [_Finding(path, "", "", f"{why}, so it cannot be searched for credentials")]
            return []
        return [
            _Finding(path, name, known[name], _HOLDS.format(name, variable_of(name))) for name in answers[entry.inode()]
        ]

    # Files under rows/ are hard links into an attempt, so they come last and reuse the answer for their inode.
    for entries in (scanner.walk(root, {rows}, overlapped), scanner.walk(rows, (), overlapped)):
        yield from chain.from_iterable(overlapped(search, entries))


def _as_in_format_1(run: Run, found: list[_Finding]) -> list[_Finding]:
    """Such a run does not count a URL's password or a key file's value if a file under ops/source holds it too."""
    source = run.layout.relative(run.layout.source)
    public = run.suspects.keys() & {each.variable for each in found if each.path.startswith(source)}
    return [each for each in found if each.variable not in public]


def _reported(run: Run) -> Iterator[_Finding]:
    """What the last report found. It stands while the value is not known here."""
    for each in run.history.reported.problems if run.history.reported else ():
        # What is under rows/ now may be a later attempt's.
        if each.variable and (run.plan.format == 1 or not each.path.startswith("rows/")):
            yield _Finding(each.path, each.variable, each.fingerprint if run.plan.format > 1 else "", each.detail)


def _from_workers(run: Run, known: Mapping[str, str]) -> Iterator[_Finding]:
    # By the revision that froze it: the credentials of workers that were killed before they had searched a snapshot.
    in_snapshots: dict[int, dict[str, str]] = {}
    for attempt in run.history.all_attempts() if run.plan.format > 1 else ():
        noted = worker_searches.read(run, attempt)
        for path, names in noted.hits.items():
            for name in names:
                yield _Finding(path, name, noted.credentials.get(name, ""), _HOLDS.format(name, variable_of(name)))
        # A report has either made up for what the worker missed, or recorded it.
        if attempt.is_reported or not attempt.closed:
            continue
        unknown = {
            name: mark
            for name, mark in noted.credentials.items()
            if not (_is_known(name, mark, known) if mark else name in os.environ)
        }
        for path in worker_searches.missed(run, attempt, noted) if unknown else ():
            yield from _missed(path, unknown)
        if unknown and not noted.searched_the_rest and worker_searches.ran_in_run_folder(run, attempt):
            in_snapshots.setdefault(run.shards[attempt.key[0]].code, {}).update(unknown)
    for revision, unknown in in_snapshots.items():
        for path in _left_in_snapshot(run.with_code(revision)):
            yield from _missed(path, unknown)


def _left_in_snapshot(run: Run) -> Iterator[str]:
    if run.plan.code.snapshot_sha256:
        for name in snapshot.leftovers(run.layout, files.read(run.layout.code_listing, snapshot.Listing)):
            path = os.path.normpath(os.path.relpath(run.workdir / name, run.layout.root.absolute()))
            if not (run.layout.root / path).is_symlink():
                yield path


def _missed(path: str, unknown: Mapping[str, str]) -> Iterator[_Finding]:
    return (_Finding(path, name, mark, _MISSED.format(name, variable_of(name))) for name, mark in unknown.items())


def _published_copy(run: Run, finding: _Finding) -> Iterator[_Finding]:
    """The same file under rows/. It must be deleted too, or a resume would restore the first from it."""
    folder, _, name = finding.path.partition("/rows/")
    attempt = run.history.accepted_attempt.get(name.partition("/")[0])
    if attempt and folder == attempt.opened.output_prefix and _exists(run, f"rows/{name}"):
        yield finding._replace(path=f"rows/{name}")
