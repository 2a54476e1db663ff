"""Verifies one attempt: its spec, marker, journal, results and files must agree with each other and its receipts."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from evalshard.model.collection import Problem, ProblemKind
from evalshard.model.outcomes import RowResult
from evalshard.model.spec import AttemptIdentity, Marker, Spec
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.overlap import overlapped
from evalshard.worker import evidence

CLUTTER = ".DS_Store"
decode_result = msgspec.json.Decoder(RowResult).decode


class VerifiedResult(NamedTuple):
    """A row's result, its exact bytes, and the inode of each of its files as it was verified."""

    result: RowResult
    raw: bytes
    inodes: dict[str, int]


@dataclass
class Findings:
    marker: Marker | None = None
    # By row ID, which of the row's own attempts this is, as the spec says.
    row_attempts: dict[str, int] = field(default_factory=dict)
    results: dict[str, VerifiedResult] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def reject(self, kind: ProblemKind, path: str, detail: str, row_ids: Iterable[str]) -> None:
        self.problems.append(Problem(kind=kind, path=path, detail=detail, row_ids=tuple(row_ids)))


def recorded_files(run: Run, digests: Mapping[str, str], row_ids: Iterable[str] = ()) -> Iterator[Problem]:
    """Compare files with the digests that a receipt holds for them."""
    for name, digest in digests.items():
        path = run.layout.root / name
        found = evidence.file_sha256(path, digest) if path.is_file() else ""
        if found != digest:
            yield _difference(name, found, tuple(row_ids))


def _difference(path: str, found: str, row_ids: tuple[str, ...]) -> Problem:
    # A power cut can leave a file with its name and none of its content.
    if found in ("", evidence.EMPTY_SHA256):
        return Problem(kind="missing", path=path, detail="is empty" if found else "is missing", row_ids=row_ids)
    return Problem(kind="mismatched", path=path, detail="was changed after it was recorded", row_ids=row_ids)


def compare_folder(
    root: str,
    folder: str,
    row_id: str,
    expected: Mapping[str, str],
    same: Mapping[str, int] = {},
    added: list[str] | None = None,
) -> tuple[dict[str, int], list[Problem]]:
    """Compare a row's folder with its digests. A hard link to a file in `same` is not read a second time.

    A file that was added later, such as a reader's cache, is no evidence and no problem. It is put into `added`.
    """
    try:
        found = evidence.entries(f"{root}/{folder}")
    except (FileNotFoundError, NotADirectoryError):
        return {}, [_difference(folder, "", (row_id,))]
    if added is not None:
        added += (f"{folder}/{name}" for name in found.keys() - expected.keys())
    inodes, problems = {}, []
    for name, digest in expected.items():
        entry = found.get(name)
        if entry is None:
            problems.append(_difference(f"{folder}/{name}", "", (row_id,)))
            continue
        # One call shows that a file is empty, as many logs are. Reading it would take two more.
        is_same = same.get(name) == entry.inode() or (digest == evidence.EMPTY_SHA256 and _is_empty(entry))
        actual = digest if is_same else evidence.entry_digest(entry, digest)
        if actual == digest or digest == evidence.UNREADABLE:
            inodes[name] = entry.inode()
        else:
            problems.append(_difference(f"{folder}/{name}", actual, (row_id,)))
    return inodes, problems


def _is_empty(entry: os.DirEntry[str]) -> bool:
    return not entry.is_symlink() and entry.stat().st_size == 0


def expected_files(result: RowResult, raw: bytes) -> dict[str, str]:
    return result.artifacts | {evidence.RESULT: evidence.sha256(raw)}


def verify_attempt(
    run: Run, attempt: Attempt, sealed: Mapping[str, str], row_ids: Iterable[str] | None = None
) -> Findings:
    """Verify an attempt against `sealed`, the digests of its marker and journal. Read only the folders of `row_ids`."""
    all_row_ids = attempt.row_ids
    # Each file is read once, so that what is parsed is what was digested.
    read, found = cache(partial(_read_file, run.layout.root)), Findings()
    for name, digest in {**attempt.opened.files, **sealed}.items():
        actual = "" if (data := read(name)) is None else evidence.sha256(data)
        if actual != digest:
            found.problems.append(_difference(name, actual, all_row_ids))
    if found.problems or not sealed:
        return found
    marker_name = next(name for name in sealed if name.endswith(evidence.MARKER))
    journal = _read_records(run, attempt, marker_name, read, found)
    if not found.marker:
        return found
    _reject_foreign_rows(run, attempt, {*journal, *found.marker.results}, found)
    root, rows_name = str(run.layout.root), run.layout.relative(run.layout.attempt_rows(*attempt.key))
    tainted = {row_id for problem in found.problems for row_id in problem.row_ids}
    wanted = [each for each in (all_row_ids if row_ids is None else row_ids) if each in journal and each not in tainted]

    def compare(row_id: str) -> tuple[dict[str, int], list[Problem]]:
        return compare_folder(root, f"{rows_name}/{row_id}", row_id, expected_files(*journal[row_id]))

    for row_id, (inodes, problems) in zip(wanted, overlapped(compare, wanted), strict=True):
        result, raw = journal[row_id]
        same_command = files.digest(result.command) == attempt.opened.command_sha256.get(row_id)
        if (result.shard_id, result.attempt) != (attempt.shard_id, found.row_attempts.get(row_id)) or not same_command:
            path = f"{rows_name}/{row_id}/{evidence.RESULT}"
            found.reject("mismatched", path, "belongs to another attempt or command", [row_id])
        elif problems:
            found.problems += problems
        else:
            found.results[row_id] = VerifiedResult(result, raw, inodes)
    return found


def _read_file(root: Path, name: str) -> bytes | None:
    path = root / name
    return files.read_if_there(path) if path.is_file() else None


def _read_records(
    run: Run, attempt: Attempt, marker_name: str, read: Callable[[str], bytes | None], found: Findings
) -> dict[str, tuple[RowResult, bytes]]:
    """Return the journal's results, and check the marker against the spec and the journal against the marker."""
    layout, all_row_ids = run.layout, attempt.row_ids
    spec_path, journal_path = layout.spec(*attempt.key), layout.attempt(*attempt.key) / evidence.JOURNAL
    spec_name, journal_name = layout.relative(spec_path), layout.relative(journal_path)
    try:
        spec = msgspec.json.decode(read(spec_name) or b"", type=Spec)
        found.marker = marker = msgspec.json.decode(read(marker_name) or b"", type=Marker)
        lines = [(decode_result(raw), raw) for raw in evidence.result_lines(read(journal_name) or b"")]
    except (msgspec.DecodeError, UnicodeError) as error:
        found.reject("mismatched", marker_name, f"or the journal beside it cannot be read: {error}", all_row_ids)
        return {}
    found.row_attempts = {row.id: row.attempt or attempt.number for row in spec.rows}
    differing = [
        key for key in AttemptIdentity.__struct_fields__ if getattr(marker, key) != getattr(spec.identity, key)
    ]
    if marker.spec_sha256 != attempt.opened.files[spec_name]:
        differing.append("spec_sha256")
    if differing:
        found.reject("mismatched", marker_name, f"disagrees with {spec_name} in {', '.join(differing)}", all_row_ids)
    allowed, results = set(all_row_ids), {}
    for result, raw in lines:
        if result.row_id in results:
            found.reject("duplicate", journal_name, "holds two results for one row", [result.row_id])
        elif result.row_id in allowed and marker.results.get(result.row_id) != evidence.sha256(raw):
            found.reject("mismatched", marker_name, "does not match the result in the journal", [result.row_id])
        results[result.row_id] = (result, raw)
    if absent := sorted(marker.results.keys() & allowed - results.keys()):
        found.reject("missing", journal_name, "lacks a result that the marker names", absent)
    return results


def _reject_foreign_rows(run: Run, attempt: Attempt, recorded: set[str], found: Findings) -> None:
    folder, allowed = run.layout.attempt_rows(*attempt.key), set(attempt.row_ids)
    present = os.listdir(folder) if folder.is_dir() else []
    # A row that moved to another job has left an empty folder here.
    moved = set(attempt.opened.row_ids) - allowed
    # Count a name as a row only if it has a result, since a row may write beside its folder, as in `{row_dir}.log`.
    foreign = {name for name in {*present} - allowed - moved if (folder / name / evidence.RESULT).exists()}
    for row_id in sorted((foreign | recorded) - allowed):
        kind: ProblemKind = "duplicate" if row_id in run.rows else "unknown"
        path = f"{run.layout.relative(folder)}/{row_id}"
        found.reject(kind, path, "is a row that this attempt was not given", [row_id])


def restore_files(run: Run, attempt: Attempt, problems: Iterable[Problem]) -> bool:
    """Restore lost results from the journal, and other lost files from rows/. Returns whether any was restored."""
    lost = {row_id for problem in problems if problem.kind == "missing" for row_id in problem.row_ids}
    journal = files.read_if_there(run.layout.attempt(*attempt.key) / evidence.JOURNAL) if lost else None
    restored = False
    for result, raw in readable_results(journal or b""):
        if result.row_id in lost and result.row_id in attempt.row_ids:
            restored |= _restore_row(run, run.layout.attempt_rows(*attempt.key) / result.row_id, result, raw)
    return restored


def readable_results(journal: bytes) -> Iterator[tuple[RowResult, bytes]]:
    """Each whole result with its line. One that cannot be read is skipped, and reported by `verify_attempt`."""
    for raw in evidence.result_lines(journal):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            yield decode_result(raw), raw


def _restore_row(run: Run, folder: Path, result: RowResult, raw: bytes) -> bool:
    published, restored = run.layout.rows / result.row_id, False
    surviving = evidence.entries(str(published)) if published.is_dir() else {}
    for name, entry in surviving.items():
        target = folder / os.path.relpath(entry.path, published)
        if not os.path.lexists(target) and evidence.entry_digest(entry) == result.artifacts.get(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            files.link(entry.path, str(target))
            restored = True
    if folder.is_dir() and not files.read_if_there(folder / evidence.RESULT):
        files.write(folder / evidence.RESULT, raw)
        restored = True
    return restored
