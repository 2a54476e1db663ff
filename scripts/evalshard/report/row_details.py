"""What the page shows of one row: its attempts, the end of its logs, its scores, its samples and its files."""

import json
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from evalshard.evidence.collect import Collected
from evalshard.manifest_kinds import kind_named
from evalshard.model.outcomes import RowResult
from evalshard.report import log_text, samples, summary
from evalshard.report.causes import PLAIN_WORDS
from evalshard.report.own_files import OwnFiles
from evalshard.scores.cell_text import format_number
from evalshard.scores.rows import RowFiles
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.overlap import overlapped
from evalshard.worker import evidence

MOST_SCORES, MOST_FIELDS, MOST_CHARACTERS = 200, 20, 1000
# report.html holds the details of this many rows at most, within this size, from score files of this size in all.
EMBEDDED_ROWS, EMBEDDED_BYTES, READ_BYTES = 2000, 3 << 20, 64 << 20
ROWS_AT_ONCE = 200
_SCORE_FILES = (".json", ".jsonl", ".eval", ".xml", ".csv")


def details(
    run: Run, row_id: str, result: RowResult | None, log_bytes: int, most_samples: int, own: OwnFiles | None = None
) -> dict[str, Any]:
    """`result` is None for a row that has not ended. Its files are then those that are in its folder now."""
    own = own or OwnFiles(run)
    row, folder = run.all_rows[row_id], own.row_dir(row_id)
    if folder and not own.has_folder(folder):
        folder = None
    names, empty = recorded_names(result) if result else _names_in(folder)
    attempts = run.history.attempts_of.get(row_id, [])
    scores, found, unread = [], [], ""
    if folder and result:
        scores = RowFiles(run, result, str(folder), samples=most_samples > 0).measured().scores
        readable = kind_named(run.plan.manifest_kind).score_files(row, list(names))
        records, unread = samples.records_of(run, folder, readable if most_samples else ())
        found = samples.samples_of(records, scores) if most_samples else []
    relative = run.layout.relative(folder) if folder else ""
    logs = own.logs_of_row(relative) if folder else _job_logs(run, row_id, own)
    ends = {path: log_text.end_of(run, run.layout.root / path, log_bytes) for path in logs if logs[path]}
    return {
        "command": log_text.fit_to_show(run, shlex.join(row.command)),
        "producers": row.depends_on,
        "attempts": [_attempt(run, row_id, each, own) | {"number": number} for number, each in enumerate(attempts, 1)],
        "folder": relative,
        "files": samples.files_of(names, empty, found),
        "logs": [(path, ends.get(path, "")) for path in logs],
        "scores": [(each.task, each.metric, format_number(each.value)) for each in scores[:MOST_SCORES]],
        "samples": [_sample(run, each) for each in found[:most_samples]],
        "unread": log_text.fit_to_show(run, unread),
        "sampled": (len(found), sum(each.outcome == "failed" for each in found)),
    }


def embedded(collected: Collected) -> dict[str, dict[str, Any]]:
    """The details that report.html holds. First come rows that did not pass or were sent again, then media."""
    run, found = collected.run, dict[str, dict[str, Any]]()
    room, own, affordable = EMBEDDED_BYTES, OwnFiles(run), islice(_affordable(collected), EMBEDDED_ROWS)

    def read(row_id: str) -> dict[str, Any]:
        result = collected.results[row_id]
        own.note_audited(result)
        return details(run, row_id, result, 1000 if result.outcome == "passed" else 4000, 20, own)

    while batch := list(islice(affordable, ROWS_AT_ONCE)):
        for row_id, shown in zip(batch, overlapped(read, batch), strict=True):
            found[row_id] = shown
            room -= len(files.encode(shown))
            if room <= 0:
                return found
    return found


def _affordable(collected: Collected) -> Iterator[str]:
    """The rows whose score files fit into READ_BYTES together, the most interesting first."""
    run, unread = collected.run, READ_BYTES
    for row_id in _by_interest(run, collected.results):
        names = [name for name in collected.results[row_id].artifacts if name.endswith(_SCORE_FILES)]
        paths = [folder / name for name in names] if names and (folder := run.row_dir(row_id)) else []
        size = sum(path.stat().st_size for path in paths if path.is_file())
        if size <= unread:
            unread -= size
            yield row_id


def recorded_names(result: RowResult) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the row's files, without links, and of those that are empty."""
    names = tuple([name for name, digest in result.artifacts.items() if evidence.is_file_digest(digest)])
    return names, tuple([name for name in names if result.artifacts[name] == evidence.EMPTY_SHA256])


def _by_interest(run: Run, results: Mapping[str, RowResult]) -> Iterator[str]:
    with_media, others = [], []
    for row_id, result in results.items():
        if result.outcome != "passed" or len(run.history.attempts_of.get(row_id, ())) > 1:
            yield row_id
        elif len(result.artifacts) > len(evidence.LOGS) and any(map(samples.media_type, result.artifacts)):
            with_media.append(row_id)
        elif run.rows[row_id].depends_on or {*result.artifacts.values()} != {evidence.EMPTY_SHA256}:
            others.append(row_id)
    yield from (*with_media, *others)


def _names_in(folder: Path | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    entries = evidence.entries(str(folder)) if folder else {}
    names = tuple(name for name, entry in entries.items() if not entry.is_symlink())
    return names, tuple(name for name in names if not entries[name].stat().st_size)


def _job_logs(run: Run, row_id: str, own: OwnFiles) -> dict[str, bool]:
    """What stands in for the logs of a row that never started."""
    return {run.layout.relative(path): own.has_content(path) for path in summary.logs(run, row_id)}


def _attempt(run: Run, row_id: str, attempt: Attempt, own: OwnFiles) -> dict[str, Any]:
    return {
        "pool": attempt.opened.labels["pool"],
        "job": attempt.job_id,
        "sent": attempt.opened.at,
        "ending": run.masked(_ending(row_id, attempt)),
        "logs": own.logs_of_attempt(attempt, row_id),
    }


def _ending(row_id: str, attempt: Attempt) -> str:
    closed = attempt.closed
    if not closed:
        return attempt.flag or "Its job has not ended"
    if override := next((each for each in closed.overrides if row_id in each.row_ids), None):
        return f"{PLAIN_WORDS.get(override.failure_class, override.outcome.capitalize())}: {override.detail}"
    if row_id in closed.accepted:
        return "Reused" if attempt.opened.state == "reused" else "Passed"
    grounds = closed.retry_grounds.get(row_id, closed.cause)
    return ": ".join(filter(None, [PLAIN_WORDS.get(grounds, "Did not finish"), closed.reason]))


def _sample(run: Run, sample: samples.Sample) -> tuple[str, str, str, list[tuple[str, str]]]:
    def text(value: object) -> str:
        whole = log_text.fit_to_show(run, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return whole if len(whole) <= MOST_CHARACTERS else f"{whole[:MOST_CHARACTERS]}…"

    values = ", ".join(f"{metric} {format_number(value)}" for metric, value in sample.values.items())
    fields = [(text(key), text(value)) for key, value in sample.record.items() if not key.endswith("_hash")]
    return text(sample.name), sample.outcome, values, fields[:MOST_FIELDS]
