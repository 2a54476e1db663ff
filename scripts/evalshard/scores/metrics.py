"""What a metric is: by the user's word, else by its harness's, else by its name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from evalshard.scores.model import Better, Merge, Score
from evalshard.scores.settings import Table

_MEANS = {"acc", "accuracy", "em", "match", "rate", "mean", "avg", "average", "pass", "success"}
_NOT_MEANS = {
    *("bleu", "chrf", "ter", "wer", "cer", "f1", "precision", "recall", "auc", "mcc", "macro", "balanced"),
    *("perplexity", "ppl", "median", "max", "min", "std", "root", "geometric", "harmonic", "p50", "p90", "p95", "p99"),
}
_DELAYS = {"latency", "ttft", "tpot", "itl", "duration", "elapsed", "runtime", "time", "seconds", "ms"}
_SPEEDS = {"throughput", "tps", "qps", "rps"}
_COSTS = {
    *("loss", "nll", "error", "errors", "err", "mse", "rmse", "mae", "perplexity", "ppl", "bpb", "bits", "brier"),
    *("wer", "cer", "ter", "cost", "regret", "fail", "failed", "failure", "failures", "collisions", "toxicity"),
}


@lru_cache(maxsize=4096)
def _words(metric: str) -> frozenset[str]:
    """Without lm-eval's filter."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric.partition(",")[0]).lower()
    name = re.sub(r"(_per_|/)(s|sec|second)$", "_throughput", name)
    return frozenset(re.findall("[a-z0-9]+", re.sub(r"_(s|sec)$", "_seconds", name)))


def matches(metric: str, globs: Iterable[str]) -> bool:
    """`acc` stands for `acc,none` too."""
    return any(fnmatchcase(metric, glob) or fnmatchcase(metric.partition(",")[0], glob) for glob in globs)


def is_timing(metric: str) -> bool:
    return not _words(metric).isdisjoint(_DELAYS | _SPEEDS)


def merge_of(score: Score, table: Table) -> Merge:
    for glob, merge in table.merge.items():
        if matches(score.metric, [glob]):
            return merge
    words = _words(score.metric)
    return score.merge or ("weighted" if words & _MEANS and not words & _NOT_MEANS else "never")


def better_of(metric: str, stated: Better | None, table: Table) -> Better:
    if matches(metric, table.lower_is_better):
        return "lower"
    if matches(metric, table.higher_is_better):
        return "higher"
    words = _words(metric)
    return stated or ("lower" if words & (_COSTS | _DELAYS) and not words & _SPEEDS else "higher")
