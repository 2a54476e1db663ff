"""Finds the result files among a row's files, and reads them into one list of scores."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from evalshard.manifest.score_mapping import ScoreMapping
from evalshard.scores.joining import joined
from evalshard.scores.model import FileScores, ResultFile, Score, Unfinished, Unreadable
from evalshard.support.errors import abbreviate
from evalshard.worker import evidence
from evalshard.worker.score_files import score_glob

# The files that are read without being declared. The last is VLMEvalKit's.
SUFFIXES = (".json", ".eval", ".xml", "_acc.csv")
# Files that only a mapping reads. They are named if their row has no scores.
_MAPPED_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
OWN_FILES = (*evidence.LOGS, evidence.RESULT)
# An undeclared JSON file above this size is parsed only if one of these keys is near its start.
_SMALL_BYTES = 1 << 20
_HARNESS_KEYS = re.compile(
    rb'"(results|eval|aggregate|config_general|task_name|details|per_task|per_episode|harness_version)"\s*:'
)
# What a reader raises when a file does not have the shape of its format.
_SHAPE_ERRORS = (TypeError, LookupError, AttributeError, ArithmeticError)
_READ_ERRORS = (ValueError, SyntaxError, RecursionError, OSError, *_SHAPE_ERRORS)


class Reading(Struct, frozen=True, kw_only=True):
    """What was read from a row's files."""

    scores: list[Score] = []
    # The harness that wrote each file, where one was recognised.
    harnesses: dict[str, str] = {}
    # The keys that gave no score, and then the files that gave none.
    left_out: list[str] = []


def read(path: Path | str, pattern: str | ScoreMapping = "", *, samples: bool = False) -> list[Score]:
    """Read the scores in a file, or at any depth under a folder.

    Links in a folder are not followed. Raises `Unreadable` if a file, or the files that `pattern` matches, give no
    scores. In a folder without a `pattern`, files of unknown formats are skipped. An unfinished Inspect log always
    raises `Unfinished`.
    """
    return read_path(path, pattern, samples=samples).scores


def read_path(path: Path | str, declared: str | ScoreMapping = "", *, samples: bool = False) -> Reading:
    """Like `read`, but also tells what was left out."""
    if os.path.isdir(path):
        names = [name for name, entry in evidence.entries(str(path)).items() if not entry.is_symlink()]
        return read_files(os.path.abspath(path), names, declared, samples=samples)
    folder, name = os.path.split(os.path.realpath(path))
    if not os.path.isfile(path):
        raise Unreadable(f"{path}: no such file or folder")
    if isinstance(declared, ScoreMapping):
        return _read_mapped(folder, [name], declared, samples)
    return _read(folder, [name], os.listdir(folder), declared=True, samples=samples)


def read_files(
    folder: str,
    names: Collection[str],
    declared: str | ScoreMapping = "",
    *,
    samples: bool = False,
    format_1: bool = False,
) -> Reading:
    """Read a folder as a row's `scores` declares, opening only the files in `names`.

    With `format_1`, no file is refused that release 0.2.0 accepted, so that its runs keep their verdict.
    """
    pattern = declared if isinstance(declared, str) else declared.file
    others = [name for name in names if name not in OWN_FILES]
    matches = score_glob(pattern).search if pattern else lambda name: name.endswith(SUFFIXES)
    chosen = sorted(filter(matches, others))
    if pattern and not chosen:
        left = abbreviate(sorted(others)) or "only its logs in {row_dir}, where its results belong"
        raise Unreadable(f"no file matches `{pattern}`; the row left {left}")
    if isinstance(declared, ScoreMapping):
        return _read_mapped(folder, chosen, declared, samples)
    found = Reading()
    if chosen:
        found = _read(folder, chosen, names, declared=bool(pattern), samples=samples, format_1=format_1)
    if found.scores:
        return found
    skipped = sorted(_escaped(name) for name in others if name.endswith(_MAPPED_SUFFIXES) and name not in chosen)
    return replace(found, left_out=[*found.left_out, *skipped])


def _read_mapped(folder: str, chosen: list[str], mapping: ScoreMapping, samples: bool) -> Reading:
    from evalshard.scores.mapped import apply
    from evalshard.scores.parsing import parse

    readings = {}
    # The samples of all files count together, since a harness may write a file for each episode.
    for names in [chosen] if mapping.sample_id else [[name] for name in chosen]:
        contents = {}
        for name in names:
            with _refusing(name):
                contents[name] = parse(ResultFile(folder, name))
        with _refusing(abbreviate(names)):
            readings[names[0]] = apply(mapping, contents, samples=samples)
        if not readings[names[0]].scores:
            raise Unreadable(f"{abbreviate(names)}: `{mapping.metrics}` finds no numbers")
    return _reading(readings, [])


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise Unreadable(f"{name} cannot be read: {_cause(error)}") from None


def _read(
    folder: str, chosen: list[str], names: Collection[str], *, declared: bool, samples: bool, format_1: bool = False
) -> Reading:
    readings = {}
    for name in chosen:
        try:
            reading = _recognise(ResultFile(folder, name, names, samples, chosen), declared, format_1)
        except _READ_ERRORS as error:
            if declared and (name.endswith(SUFFIXES) or len(chosen) == 1):
                hint = _hint(folder, name) if name.endswith((".jsonl", ".ndjson")) else ""
                cause = f"its format is not known{hint}" if hint else _cause(error)
                raise Unreadable(f"{name} cannot be read: {cause}") from None
            continue
        if reading:
            readings[name] = reading
    finished = {each.retry_key for each in readings.values() if each.retry_key and not each.unfinished}
    for name, reading in readings.items():
        if reading.unfinished and reading.retry_key not in finished:
            raise Unfinished(f"{name}: {reading.unfinished}")
    # JSON that mixes numbers with other values may be settings. Count it only if the row declared its scores and no
    # harness's file was found. A harness's other files hold its settings and predictions, so they need no mention.
    has_harness = any(each.harness not in ("", "JUnit XML") for each in readings.values())
    lenient = declared and not has_harness
    scored = {name: each for name, each in readings.items() if each.scores and (lenient or not each.has_other_content)}
    if lenient and not format_1:
        _require_all_read(folder, chosen, readings)
    if declared and not scored and format_1:
        scored = _settings_as_scores(folder, readings)
    if declared and not readings:
        raise Unreadable(
            f"{abbreviate(chosen)} cannot be read: it is none of the known formats; see docs/result-files.md"
        )
    if declared and not scored:
        hint = "" if has_harness else _hint(folder, next(iter(readings)))
        raise Unreadable(f"{abbreviate(chosen)} {'holds' if len(chosen) == 1 else 'hold'} no scores{hint}")
    skipped = [name for name in chosen if name not in scored and not has_harness]
    return _reading(scored, skipped)


def _require_all_read(folder: str, chosen: list[str], readings: dict[str, FileScores]) -> None:
    """Refuse a declared file with results that were not read, since the numbers beside them are often not scores."""
    for name in chosen:
        if name not in readings:
            if hint := _hint(folder, name):
                raise Unreadable(f"{name} cannot be read: its format is not known{hint}")
        elif lists := readings[name].unread_lists:
            where = abbreviate([f"`{key}`" for key in lists])
            advice = _hint(folder, name) or "; give `scores` as a mapping that says what to read"
            raise Unreadable(
                f"{name} holds results under {where}, and a list is read only with a `scores` mapping{advice}"
            )


def _hint(folder: str, name: str) -> str:
    """The end of a message that shows a mapping for the file, or nothing if it holds no numbers."""
    from evalshard.scores import parsing, suggesting

    if not name.lower().endswith(parsing.SUFFIXES):
        return ""
    try:
        hint = suggesting.suggestion(name, parsing.parse(ResultFile(folder, name)))
    except _READ_ERRORS:
        return ""
    return hint and f"; {hint}"


def _settings_as_scores(folder: str, readings: dict[str, FileScores]) -> dict[str, FileScores]:
    """Read plain files as release 0.2.0 did, which took any number for a score."""
    from evalshard.scores.formats.plain import read_object

    names = [name for name, each in readings.items() if not each.harness]
    again = {name: read_object(ResultFile(folder, name).document, settings_are_scores=True) for name in names}
    return {name: each for name, each in again.items() if each.scores}


def _reading(scored: dict[str, FileScores], skipped: list[str]) -> Reading:
    keys = [key for each in scored.values() for key in each.left_out]
    return Reading(
        scores=[_printable(score) for score in joined(scored)],
        harnesses={name: each.harness for name, each in scored.items() if each.harness},
        left_out=[_escaped(name) for name in dict.fromkeys([*keys, *skipped])],
    )


def _recognise(source: ResultFile, declared: bool, format_1: bool) -> FileScores | None:
    from evalshard.scores.formats import FORMAT_1_READERS, READERS, plain

    if not source.first:
        raise ValueError("it is empty")
    if not declared and source.first == b"{" and source.size > _SMALL_BYTES and not _HARNESS_KEYS.search(source.head):
        return None
    for harness, reader in READERS.items():
        may_refuse = not format_1 or reader in FORMAT_1_READERS
        try:
            reading = reader(source)
        except _READ_ERRORS:
            if may_refuse:
                raise
            continue
        if reading and (may_refuse or not reading.unfinished):
            return replace(reading, harness=harness)
    return plain.read_object(source.document) if source.first == b"{" else None


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, KeyError):
        return f"it lacks the key {error}"
    return f"it is not laid out as its format requires ({error})" if isinstance(error, _SHAPE_ERRORS) else str(error)


def _printable(score: Score) -> Score:
    if score.task.isascii() and score.metric.isascii():
        return score
    return replace(score, task=_escaped(score.task), metric=_escaped(score.metric))


def _escaped(name: str) -> str:
    """Escape lone surrogates. JSON can hold them, but the UTF-8 files that we write cannot."""
    return name.encode(errors="backslashreplace").decode()
