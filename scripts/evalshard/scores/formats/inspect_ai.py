"""Inspect AI: a log as JSON, or as an .eval archive with deflate or Zstandard members."""

import json
import sys
import zlib
from collections import Counter
from typing import Any

from evalshard.scores.model import Reading, Score, Source, count_of, error_of, require_small, value_of

_HEADER, _START, _REDUCTIONS = "header.json", "_journal/start.json", "reductions.json"
_ERRORS = ("stderr", "bootstrap_stderr", "bootstrap_std")
_MEANS = ("accuracy", "mean")
# Correct, incorrect, partial and no answer, which some reducers leave as they are.
_GRADES = {"C": 1.0, "I": 0.0, "P": 0.5, "N": 0.0}
_SPREADS = ("std", "var")


def read(source: Source) -> Reading | None:
    log = _archive(source) if source.head.startswith(b"PK\3\4") else source.document
    spec = log.get("eval")
    if not isinstance(spec, dict) or "task" not in spec or not ("status" in log or "plan" in log):
        return None
    status, model, work = log.get("status", "started"), str(spec.get("model") or ""), str(spec.get("task_id") or "")
    if status != "success":
        cause = str((log.get("error") or {}).get("message") or "")[:300]
        return Reading(scores=[], work=work, unfinished=f"Inspect's status is `{status}`" + f": {cause}" * bool(cause))
    results = log.get("results") or {}
    entries = results.get("scores") or []
    reductions = (log.get("reductions") or results.get("sample_reductions") or []) if source.wants_samples else []
    # Inspect counts each epoch of a sample, but reduces them to one value before it computes a metric.
    epochs = (spec.get("config") or {}).get("epochs") or 1
    completed, total = (count_of(results.get(key)) for key in ("completed_samples", "total_samples"))
    scores = []
    for entry, prefix in zip(entries, _prefixes(entries), strict=True):
        metrics = {name: metric["value"] for name, metric in entry["metrics"].items()}
        stderr = next((error_of(metrics[name]) for name in _ERRORS if name in metrics), None)
        scored = count_of(entry.get("scored_samples"))
        for name, value in metrics.items():
            if name in _ERRORS:
                continue
            is_mean = name in _MEANS
            scores.append(
                Score(
                    task=str(spec["task"]),
                    metric=f"{prefix}/{name}",
                    value=value_of(value),
                    stderr=stderr if is_mean else None,
                    n=scored if scored is not None else completed and completed // epochs,
                    planned=total and total // epochs,
                    merge="weighted" if is_mean else "never",
                    better="neither" if name in _SPREADS else None,
                    samples=_samples(reductions, entry) if is_mean else None,
                )
            )
    return Reading(scores=scores, model=model, work=work)


def _prefixes(entries: list[dict[str, Any]]) -> list[str]:
    """The score's name; with its reducer, and then its scorer, where several have that name."""
    names = [str(entry["name"]) for entry in entries]
    for key in ("reducer", "scorer"):
        variants = Counter(name for name, _ in {(name, e.get(key)) for name, e in zip(names, entries, strict=True)})
        names = [
            f"{name}/{entry[key]}" if variants[name] > 1 and entry.get(key) else name
            for name, entry in zip(names, entries, strict=True)
        ]
    return names


def _samples(reductions: list[dict[str, Any]], entry: dict[str, Any]) -> dict[str, float] | None:
    for reduction in reductions:
        if reduction["scorer"] == entry.get("scorer") and reduction.get("reducer") == entry.get("reducer"):
            values = {str(sample["sample_id"]): sample["value"] for sample in reduction["samples"]}
            own = {key: value.get(entry["name"]) if isinstance(value, dict) else value for key, value in values.items()}
            return {key: _GRADES.get(str(value), value_of(value)) for key, value in own.items()}
    return None


def _archive(source: Source) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:

            def member(name: str) -> Any:
                require_small(archive.getinfo(name).file_size)
                return json.loads(archive.read(name))

            names = set(archive.namelist())
            if _HEADER not in names:
                # The header is written last.
                return {**member(_START), "status": "started"} if _START in names else {}
            wanted = source.wants_samples and _REDUCTIONS in names
            return {**member(_HEADER), "reductions": member(_REDUCTIONS) if wanted else []}
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"a damaged archive: {error}") from None
