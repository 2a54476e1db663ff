"""Stands in for the Opik projection. It posts one summary of the bundle instead of a dataset and an experiment."""

import json
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def project_completed_eval_to_opik(*, suite_ref, eval_results_path):
    from urllib.request import ProxyHandler, build_opener

    endpoint, receipt = os.environ.get("ROBOCLAWS_OPIK_ENDPOINT"), eval_results_path.with_name("opik_projection.json")
    if os.environ.get("STANDIN_OPIK_CRASH"):
        os._exit(7)
    bundle = json.loads(eval_results_path.read_text())
    run_dirs = [(ROOT / trial["artifacts"]["run_dir"]).resolve() for trial in bundle["results"]]
    beside = [each for each in run_dirs if each.is_relative_to(eval_results_path.parent.resolve())]
    traces = sum((each / "openai-agents-spans.jsonl").is_file() for each in beside)
    if not endpoint:
        state, reason = "disabled", "endpoint_not_configured"
    elif receipt.exists() or bundle["suite"]["suite_id"] != f"household_world.{suite_ref}":
        state, reason = "unavailable", "opik_projection_failed"
    else:
        try:
            body = json.dumps({"suite": suite_ref, "traces": traces}).encode()
            build_opener(ProxyHandler({})).open(endpoint, body, timeout=60).close()
            state, reason = "ready", "projected"
        except OSError:
            state, reason = "unavailable", "opik_unavailable"
    receipt.write_text(json.dumps({"state": state, "reason": reason}))
    return {"receipt": str(receipt), "state": state, "reason": reason}
