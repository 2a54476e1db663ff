"""Stands in for Roboclaws' own CloudML worker. Its one argument makes it misbehave."""

import json
import os
import subprocess
import sys
from pathlib import Path

given = {name.removeprefix("ROBOCLAWS_CLOUDML_").lower(): value for name, value in os.environ.items()}
out, twist, code = Path(given["output_dir"]), sys.argv[1], 2
marker = {key: given[key] for key in ("shard_id", "worker_pool", "code_commit", "asset_manifest_sha256")}
changed = {"marker": marker, "result": {"started_at": "2026-07-22T02:15:00Z", "finished_at": "2026-07-22T02:15:09Z"}}
if "=" in twist:
    name, _, value = twist.partition("=")
    changed[name.partition(".")[0]][name.partition(".")[2]] = value
if twist != "setup":
    execute = [".venv/bin/python", "-m", "roboclaws.evals.cli", "execute", f"manifest={given['manifest']}"]
    code = subprocess.call([*execute, f"row_id={given['row_ids']}", f"shard_id={given['shard_id']}", "max_parallel=1"])
    path = out / "rows" / given["row_ids"] / "row_result.json"
    result = json.loads(path.read_text()) | changed["result"]
    result["command"] += ["another=argument"] * (twist == "command")
    path.write_text(json.dumps(result))
    if twist == "elsewhere":
        (path.parent / "evals").rename(out / "evals")
        path.parent.rename(out / "rows/another-name")
marker |= {"schema": "roboclaws_eval_harness_cloudml_terminal_v1", "row_ids": given["row_ids"].split(",")}
marker |= {"status": "failed" if code else "succeeded", "exit_code": code, "finished_at": "2026-07-22T02:15:10+00:00"}
(out / "markers").mkdir()
(out / "markers" / f"{given['shard_id']}.json").write_text(json.dumps(marker))
sys.exit(code)
