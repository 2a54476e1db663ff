"""A Roboclaws eval_results.json. Only the suite's name and its aggregate are read: trials hold private truth."""

from msgspec.structs import replace

from evalshard.scores.model import Reading, Score, Source, count_of, value_of

SCHEMA = "roboclaws_eval_results_bundle_v1"


def read(source: Source) -> Reading | None:
    document = source.document
    if document.get("schema") != SCHEMA:
        return None
    totals, task = document["aggregate"], str((document.get("suite") or {}).get("suite_id", ""))
    graded = int(totals["passed"]) + int(totals["failed"])
    # With every trial blocked the bundle says 0, although nothing was measured.
    if not graded:
        return Reading(scores=[])
    # A sample's trials are repeats of it, not further samples.
    samples = {
        sample_id: sample["passed"] / trials
        for sample_id, sample in (totals.get("samples") or {}).items()
        if source.wants_samples and (trials := sample["passed"] + sample["failed"])
    }
    first = Score(
        task=task,
        metric="pass_at_1",
        value=value_of(totals.get("pass_at_1")),
        n=count_of(graded),
        planned=count_of(totals.get("total")),
        merge="weighted",
        better="higher",
        samples=samples or None,
    )
    repeated = [
        replace(first, metric=f"{name}/{k}", value=value_of(value), n=count_of(n), planned=None, samples=None)
        for name in ("pass_at_k", "pass_caret_k")
        for k, value in (totals.get(name) or {}).items()
        if k != "1"
        for n in [totals.get(f"{name}_eligible", {}).get(k, totals.get("sample_count"))]
    ]
    return Reading(scores=[first, *repeated])
