"""Stands in for the harness's runner: `execute manifest=` and the report of a finished manifest."""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def execute(manifest, row_id, shard_id, max_parallel):
    document = json.loads(Path(manifest).read_text())
    rows = {row["row_id"]: row for row in document["rows"]}
    row, target = rows[row_id], os.environ.get("ROBOCLAWS_EVAL_EXECUTION_TARGET", "local")
    if not row["selected"] or (row["axes"].get("provider_profile") and target not in row["allowed_execution_targets"]):
        print(f"error: {row_id} cannot run on {target}", file=sys.stderr)
        return 2
    folder = Path(row["row_dir"])
    folder.mkdir(parents=True, exist_ok=True)
    row.update(attempt=row.get("attempt", 0) + 1, shard_id=shard_id, execution_target=target)
    row["worker_pool"] = os.environ.get("ROBOCLAWS_EVAL_WORKER_POOL", "local")
    if blocker := blocker_of(row, rows, document):
        block(row, *blocker)
    else:
        launch(row, folder)
    (folder / "row_result.json").write_text(json.dumps(row, indent=2))
    document["execution"] = {"shard_id": shard_id, "max_parallel": int(max_parallel), "row_ids": [row_id]}
    Path(document["output_dir"], "eval_harness.json").write_text(json.dumps(document))
    return 0 if row["requirement"] == "optional" else {"passed": 0, "failed": 1, "blocked": 2}[row["outcome"]]


def blocker_of(row, rows, document):
    for name in row.get("depends_on", ()):
        if (rows.get(name, {}).get("status"), rows.get(name, {}).get("outcome")) != ("ran", "passed"):
            return "dependency_blocked", f"{name} did not pass"
    if not (ROOT / ".venv/bin/python").exists():
        return "environment_blocked", ".venv/bin/python is missing"
    if "sandbox_skills" in row["requires"] and os.environ.get("STANDIN_NO_SANDBOX"):
        return "environment_blocked", "the sandbox is not ready"
    if "runtime_map_prior" in row["requires"] and not Path(document.get("runtime_map_prior") or ".").is_file():
        built = (any(Path(each["row_dir"], "run").glob("**/runtime_metric_map.json")) for each in rows.values())
        if not any(built):
            return "environment_blocked", "no map was built"
    return None


def block(row, category, detail=""):
    row.update(status="blocked", outcome="blocked", blocker_category=category)
    if detail:
        row["blockers"] = [{"category": category, "detail": detail}]


def launch(row, folder):
    try:
        done = subprocess.run(row["command"], cwd=ROOT, capture_output=True, timeout=row["timeout_s"] or None)
        row.update(status="ran", exit_code=done.returncode, outcome="failed" if done.returncode else "passed")
    except subprocess.TimeoutExpired as error:
        done = error
        row.update(status="ran", exit_code=124, outcome="failed", failure_class="harness_row_timeout")
        row["failure_detail"] = "row exceeded its timeout"
    (folder / "stdout.log").write_bytes(done.stdout or b"")
    (folder / "stderr.log").write_bytes(done.stderr or b"")
    options = dict(word.split("=", 1) for word in row["command"] if "=" in word)
    for path in (
        Path(options["output_dir"]).glob(f"*/{options['stamp']}/eval_results.json") if "stamp" in options else ()
    ):
        try:
            totals = json.loads(path.read_text())["aggregate"]
        except ValueError:
            row.update(outcome="failed", failure_class="harness_bug_unclassified")
            continue
        if totals["failed"]:
            row.update(outcome="failed", failure_class=min(totals["failure_classes"]))
        elif totals["blocked"]:
            block(row, min(totals["failure_classes"]))
    if row["exit_code"] and b"visual backend slot" in (done.stdout or b""):
        block(row, "environment_blocked", "the visual slot is taken")
    elif row["exit_code"] and b"rate limit" in (done.stdout or b"").lower():
        block(row, "model_or_provider_unavailable", "the provider failed")


def regenerate_observability_report(manifest_path):
    print("Noise from an import.")
    if os.environ.get("STANDIN_BROKEN_RENDERER"):
        raise ValueError("cannot reach http://renderer.invalid/v1")
    if os.environ.get("STANDIN_KILLS_ITS_DRIVER"):
        os.kill(os.getppid(), 9)
        sys.exit(1)
    folder, document = manifest_path.parent, json.loads(manifest_path.read_text())
    report = document["observability_decision_report"] = decide(document, folder.resolve())
    document["output_dir"] = str(folder)
    lines = [f"# Stand-in harness report: {document['mode']}, {document['summary']['selected_row_count']} selected"]
    lines += [f"- {row['row_id']}: {row['status']} {row.get('outcome', '')}" for row in document["rows"]]
    lines += [f"- {each['terminal_reason']}" for each in report.get("triage", {}).get("rows", ())]
    texts = {"eval_harness.json": json.dumps(document, indent=2, sort_keys=True), "eval_harness.md": "\n".join(lines)}
    for name, text in texts.items():
        (folder / name).write_text(text)
    if report["state"] == "ready":
        digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
        marker = {"run_id": folder.name, "finalized_at": time.time(), "artifacts": digests}
        (folder / "eval_harness.completed.json").write_text(json.dumps(marker))
        (folder / "opik_projection.json").write_text('{"state": "disabled"}')
    return report


def decide(document, root):
    execution = document.get("execution", {})
    scope = execution.get("row_ids")
    rows = [row for row in document["rows"] if row["selected"] and (not scope or row["row_id"] in scope)]
    if document["mode"] != "execute" or execution.get("shard_id") not in (None, "", "local-main"):
        return {"state": "not_applicable", "reason": "worker_shard_manifest"}
    if not all(row.get("outcome") for row in rows):
        return {"state": "not_applicable", "reason": "nonterminal_manifest"}
    triage = []
    for row in rows:
        paths = [Path(name).resolve() for name in row["output_artifacts"] if name.endswith("eval_results.json")]
        for path in (each for each in paths if each.is_relative_to(root) and each.is_file()):
            for trial in json.loads(path.read_text())["results"]:
                triage.append(
                    {"row_id": row["row_id"], "terminal_reason": trial["grader_outputs"]["runner"]["message"]}
                )
    serial = execution.get("authorized_max_active_tasks", 1) == 1
    return {"state": "ready", "triage": {"rows": triage}, "latency": "eligible" if serial else "incomparable"}
