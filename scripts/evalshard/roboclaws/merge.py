"""The keys of the merged manifest that the harness's report code reads."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from evalshard.evidence.collect import Collected
from evalshard.manifest.rows import Row
from evalshard.model.spec import Spec
from evalshard.roboclaws import bundles, frozen, manifest, private
from evalshard.support import files
from evalshard.worker import evidence

DECISION_REPORT = "observability_decision_report"
NOT_REGENERATED = {
    "schema": "roboclaws_observability_decision_report_v1",
    "state": "not_applicable",
    "reason": "rendered_by_evalshard",
}


def head(collected: Collected, rows: list[dict[str, Any]]) -> dict[str, Any]:
    run, collection = collected.run, collected.collection
    # The harness takes latency as comparable when this is 1, and also when it is absent.
    width = 1 if run.plan.purpose == "latency" else max(2, collection.parallel.peak_concurrency)
    merged: dict[str, Any] = private.stripped(
        {key: value for key, value in frozen.document(run).items() if key != "rows"}
    )
    merged |= {
        "mode": "execute",
        "output_dir": str(run.layout.root),
        "execution": {"row_ids": list(run.rows), "authorized_max_active_tasks": width},
        "candidate_status": "terminal" if collection.verdict == "passed" else "terminal_with_failures",
        "publication_authorized": False,
    }
    if run.plan.only and merged.get("summary"):
        merged["summary"] = manifest.recount(merged["summary"], rows)
    if DECISION_REPORT in merged:
        merged[DECISION_REPORT] = NOT_REGENERATED
    return merged


def row(collected: Collected, row: Row, outcome: dict[str, Any]) -> dict[str, Any]:
    run, result = collected.run, collected.results.get(row.id)
    source = private.stripped(frozen.rows(run)[row.id])
    # Drop result keys that an earlier run left. Empty ones are the manifest's own placeholders, and stay.
    merged = {key: value for key, value in source.items() if key not in manifest.RESULT_KEYS or not value} | outcome
    if result is None:
        return merged
    bundle = bundles.find(row, result.artifacts)
    names = [*evidence.LOGS, bundle, bundle.replace(bundles.NAME, "eval_report.html")]
    names = [*(name for name in names if name in result.artifacts), evidence.RESULT]
    merged["output_artifacts"] = [f"rows/{row.id}/{name}" for name in names]
    if attempt := run.history.accepted_attempt.get(row.id):
        pool = run.plan.pools[attempt.opened.pool]
        spec = run.layout.spec(*attempt.key)
        target = "local" if pool.local else _target_in(spec, attempt.opened.at) or pool.backend
        merged |= {"execution_target": target, "execution": {"execution_target": target}}
    try:
        if bundle:
            merged["eval_aggregate"] = msgspec.to_builtins(bundles.read(run.layout.rows / row.id / bundle).aggregate)
    except bundles.Unreadable as error:
        # Do not list the file, or the harness's renderer would fail for the whole run.
        merged["output_artifacts"].remove(f"rows/{row.id}/{bundle}")
        merged["eval_results_error"] = str(error)
    return merged


@lru_cache(maxsize=64)
def _target_in(spec: Path, _written_at: str) -> str:
    """What the job's rows were told that their pool counts as. Empty for reused rows, which had no job."""
    return files.read(spec, Spec).target if spec.exists() else ""
