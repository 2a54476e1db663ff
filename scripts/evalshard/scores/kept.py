"""Keeps each attempt's scores in one file, so that a table need not open the files of every row.

The file is made from verified files when the attempt is closed, and the ledger holds its digest. It is not evidence: if
it is missing, changed or out of date, the rows are verified and read again.
"""

import contextlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata

import msgspec

from evalshard.evidence.verify import verify_attempt
from evalshard.model.outcomes import OutcomeOverride, RowResult
from evalshard.scores.rows import Measured, RowFiles, measure, measure_results, needs_samples
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.worker.evidence import sha256


class _Kept(msgspec.Struct):
    # A digest of all that decides how the rows' files are read.
    reading: str
    measured: Measured


def keep(run: Run, attempt: Attempt, rows: Mapping[str, RowFiles], overrides: Iterable[OutcomeOverride]) -> str:
    """Write the scores of the attempt's accepted rows. Returns the file's digest, or "" if it was not written."""
    by_row = {row_id: override for override in overrides for row_id in override.row_ids}
    kept = _Kept(_reading(run, rows), measure(rows.values(), by_row))
    # MessagePack, since JSON has no NaN.
    data = msgspec.msgpack.encode(kept)
    # A credential in a metric's name must not gain a copy.
    if rows and run.mask.whole(data) == data:
        with contextlib.suppress(OSError):
            return files.write(run.layout.kept_scores(*attempt.key), data)
    return ""


def scores_of_attempt(run: Run, attempt: Attempt) -> tuple[Measured, set[str]]:
    """The scores of a closed attempt's accepted rows, and those rows whose files were read again and are damaged."""
    receipt = attempt.closed
    if not receipt or not receipt.accepted:
        return Measured(), set()
    if (measured := _read(run, attempt)) is not None:
        return measured, set()
    results = verify_attempt(run, attempt, receipt.files, receipt.accepted).results
    folder = run.layout.attempt_rows(*attempt.key)
    rows = (RowFiles(run, each.result, f"{folder}/{row_id}") for row_id, each in results.items())
    return measure(rows, run.history.overrides), {*receipt.accepted} - results.keys()


def scores_of_results(run: Run, results: Mapping[str, RowResult]) -> Measured:
    """The scores of an audit's rows, in their order. Only the files of those whose scores were not kept are read."""
    accepted = run.history.accepted_attempt
    by_attempt = {each: _read(run, each) for each in set(accepted.values())}
    others = {
        row_id: each for row_id, each in results.items() if row_id in accepted and not by_attempt[accepted[row_id]]
    }
    found, read = Measured(), measure_results(run, others, samples=needs_samples(run))
    for row_id in filter(accepted.__contains__, results):
        source = by_attempt[accepted[row_id]] or read
        if row_id in source.scores:
            found.scores[row_id] = source.scores[row_id]
        if row_id in source.left_out:
            found.left_out[row_id] = source.left_out[row_id]
    return found


def _read(run: Run, attempt: Attempt) -> Measured | None:
    """What was kept, if it is intact and the rows' files would still be read in the same way."""
    receipt, data = attempt.closed, files.read_if_there(run.layout.kept_scores(*attempt.key))
    if receipt and data and sha256(data) == receipt.scores_sha256:
        with contextlib.suppress(msgspec.ValidationError):
            kept = msgspec.msgpack.decode(data, type=_Kept)
            if kept.reading == _reading(run, receipt.accepted):
                return kept.measured
    return None


def _reading(run: Run, row_ids: Iterable[str]) -> str:
    declared = [(row.score_mapping or row.scores, row.axes) for row in map(run.rows.__getitem__, row_ids)]
    return files.digest([_version(), needs_samples(run), declared])


@cache
def _version() -> str:
    return metadata.version("evalshard")
