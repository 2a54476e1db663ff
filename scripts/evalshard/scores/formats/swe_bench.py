"""SWE-bench: the run report, <model>.<run ID>.json."""

from evalshard.scores.model import FileScores, ResultFile, Score, error_of_share

RATE = "resolved_rate"
# The ways in which an instance is not resolved.
FAILURES = ("unresolved_instances", "empty_patch_instances", "error_instances")


def read(source: ResultFile) -> FileScores | None:
    report = source.document
    if not report.keys() >= {"total_instances", "submitted_instances", "resolved_instances"}:
        return None
    total, resolved = int(report["total_instances"]), int(report["resolved_instances"])
    # With --instance_ids, `submitted_instances` also counts predictions that were never meant to be run.
    n = min(int(report["submitted_instances"]), total - len(report.get("incomplete_ids") or ()))
    if not n:
        raise ValueError("no instance was submitted")
    if not 0 <= resolved <= n:
        raise ValueError(f"it reports {resolved} resolved instances of {n} submitted")
    failed = [id_ for key in FAILURES for id_ in report.get(key.replace("instances", "ids")) or ()]
    samples = dict.fromkeys(failed, 0.0) | dict.fromkeys(report.get("resolved_ids") or (), 1.0)
    rate = Score(
        task="",
        metric=RATE,
        value=resolved / n,
        stderr=error_of_share(resolved, n),
        n=n,
        planned=total,
        is_part=n < total,
        merge="weighted",
        better="higher",
        range=(0, 1),
        is_rate=True,
        samples=samples if source.wants_samples and len(samples) == n else None,
    )
    scores = [rate]
    for key in filter(report.__contains__, FAILURES):
        failures = int(report[key])
        error = error_of_share(failures, n)
        scores.append(
            Score(task="", metric=key, value=float(failures), stderr=error and error * n, merge="sum", better="lower")
        )
    return FileScores(scores=scores)
