"""A JSON object of numbers: {"acc": 0.9, "acc_stderr": 0.1, "n": 10}. An object inside it is a task."""

from typing import Any

from evalshard.scores.model import Reading, Score, Source, count_of, error_of, is_number, value_of

_COUNTS = ("n", "n_samples", "num_samples")
_UNMEASURED = ("n/a", "nan", "inf", "-inf", "infinity", "-infinity")
_PLANNED = "n_planned"


def read(source: Source) -> Reading | None:
    if source.first != b"{":
        return None
    scores: list[Score] = []
    loose = _gather(source.document, "", scores)
    return Reading(scores=scores, loose=loose)


def _gather(values: dict[str, Any], task: str, scores: list[Score]) -> bool:
    """Says whether there was anything but numbers."""
    loose = False
    counter = next((key for key in _COUNTS if key in values), "") if len(values) > 1 else ""
    n, planned = (count_of(values[key]) if key in values else None for key in (counter, _PLANNED))
    for key, value in values.items():
        if key in (counter, _PLANNED) or (key.endswith("_stderr") and key.removesuffix("_stderr") in values):
            continue
        if is_number(value) or f"{key}_stderr" in values or (isinstance(value, str) and value.lower() in _UNMEASURED):
            stderr = error_of(values[f"{key}_stderr"]) if f"{key}_stderr" in values else None
            scores.append(Score(task=task, metric=key, value=value_of(value), stderr=stderr, n=n, planned=planned))
        elif isinstance(value, dict):
            loose |= _gather(value, f"{task}/{key}" if task else key, scores)
        else:
            loose |= value is not None
    return loose
