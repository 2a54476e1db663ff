"""Decides how a metric merges and which direction is better.

The user's table decides first, then the harness, then the metric's name.
"""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache

from evalshard.manifest.table import Merge, Table
from evalshard.scores.model import Better, Score
from evalshard.support.errors import suggest

_MEANS = {"acc", "accuracy", "em", "match", "rate", "mean", "avg", "average", "pass", "success"}
_NOT_MEANS = {
    *("bleu", "chrf", "ter", "wer", "cer", "f1", "precision", "recall", "auc", "mcc", "macro", "balanced"),
    *("perplexity", "ppl", "median", "max", "min", "std", "root", "geometric", "harmonic", "p50", "p90", "p95", "p99"),
}
_SHARES = {"acc", "accuracy", "em", "match", "pass", "success", "resolved", "solved"}
_NOT_SHARES = {"delta", "diff", "gain", "gap", "drop", "change", "ratio", "count", "num", "n", "total", "steps", "loss"}
_DELAYS = {"latency", "ttft", "tpot", "itl", "duration", "elapsed", "runtime", "time", "seconds", "ms"}
_SPEEDS = {"throughput", "tps", "qps", "rps"}
_COSTS = {
    *("loss", "nll", "error", "errors", "err", "mse", "rmse", "mae", "perplexity", "ppl", "bpb", "bits", "brier"),
    *("wer", "cer", "ter", "cost", "regret", "fail", "failed", "failure", "failures", "collisions", "toxicity"),
}
# Matches only at the end of a name, because `std_acc` can mean "standard accuracy".
_SPREAD = re.compile(r"(^|[_/ .-])(std|stdev|stddev|stderr)$", re.I)
# Words that say how or where something was measured, but not what.
_QUALIFIER = re.compile(r"mean|avg|average|median|min|max|total|sum|p\d+|train|val|valid|validation|dev|test")


@lru_cache(maxsize=4096)
def _words(metric: str) -> frozenset[str]:
    """The lower-case words of a metric's name, without lm-eval's filter suffix such as `,none`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric.partition(",")[0]).lower()
    name = re.sub(r"(_per_|/)(s|sec|second)$", "_throughput", name)
    return frozenset(re.findall("[a-z0-9]+", re.sub(r"_(s|sec)$", "_seconds", name)))


def matches(metric: str, globs: Iterable[str]) -> bool:
    """Whether any glob matches the metric. `acc` also matches `acc,none`."""
    return any(fnmatchcase(metric, glob) or fnmatchcase(metric.partition(",")[0], glob) for glob in globs)


def is_shown(metric: str, table: Table) -> bool:
    return not metric or not table.metrics or matches(metric, table.metrics)


def unmatched(table: Table, scores: Iterable[list[Score]]) -> Iterator[str]:
    """A warning for each glob in the table that matches no metric.

    A misspelt glob would otherwise silently hide a metric or reverse its direction.
    """
    keys = ("metrics", "merge", "lower_is_better", "higher_is_better")
    globs = [(key, glob) for key in keys for glob in getattr(table, key)]
    names = {score.metric: None for own in scores for score in own} if globs else {}
    for key, glob in globs:
        if names and not any(matches(name, [glob]) for name in names):
            yield f"No metric matches `{glob}` in table.{key}; {suggest(glob, names)}"


def _measured_words(metric: str, task: str) -> frozenset[str]:
    """The words that say what was measured.

    They are the task's if the metric only qualifies it, as in {"latency": {"p50": 3}}.
    """
    words = _words(metric)
    return _words(task) if all(map(_QUALIFIER.fullmatch, words)) else words


def names_a_measure(metric: str) -> bool:
    """Whether the name says what was measured. `p50` and `mean` leave that to their task."""
    return not all(map(_QUALIFIER.fullmatch, _words(metric)))


@lru_cache(maxsize=4096)
def names_a_share(metric: str) -> bool:
    """Whether the name is that of a share of samples, such as `acc`, `exact_match`, `pass@1` or `success_rate`."""
    words = _words(metric)
    is_share = not words.isdisjoint(_SHARES) and words.isdisjoint(_NOT_MEANS | _DELAYS | _SPEEDS | _NOT_SHARES)
    return is_share and not _SPREAD.search(metric)


def is_timing(metric: str, task: str) -> bool:
    return not _measured_words(metric, task).isdisjoint(_DELAYS | _SPEEDS)


def merge_of(score: Score, table: Table) -> Merge:
    for glob, merge in table.merge.items():
        if matches(score.metric, [glob]):
            return merge
    words = _words(score.metric)
    return score.merge or ("weighted" if words & _MEANS and not words & _NOT_MEANS else "never")


def better_of(metric: str, stated: Better | None, table: Table, task: str) -> Better:
    if matches(metric, table.lower_is_better):
        return "lower"
    if matches(metric, table.higher_is_better):
        return "higher"
    if stated:
        return stated
    words = _measured_words(metric, task)
    if words & (_COSTS | _DELAYS) and not words & _SPEEDS:
        return "lower"
    return "neither" if _SPREAD.search(metric) else "higher"
