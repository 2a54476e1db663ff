"""evalshard status"""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalshard import files
from evalshard.errors import plain, some
from evalshard.progress import STATES, Progress, Watcher
from evalshard.run import Run
from evalshard.worker.evidence import LOGS

WATCH_S = 2.0
MOST_LINES = 30


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("--json", action="store_true", help="every row and live task, for scripts")
    parser.add_argument("--watch", action="store_true", help="keep showing it until its driver ends")


def main(args: Namespace) -> int:
    run = Run.open(args.run)
    watcher = Watcher(run)
    while True:
        driven = files.is_locked(run.layout.lock)
        progress = watcher.look(time.monotonic())
        status = describe(run, progress, driven)
        if args.json:
            print(files.encode(status).decode(), flush=True)
        else:
            clear = "\x1b[H\x1b[2J" if args.watch and sys.stdout.isatty() else ""
            print(clear + plain("\n".join(_lines(run, status, progress))), flush=True)
        if not (args.watch and driven):
            return 0
        time.sleep(WATCH_S)


def describe(run: Run, progress: Progress, driven: bool) -> dict[str, Any]:
    history, now = run.history, time.time()
    verdict = history.reported.verdict if history.reported and history.report_is_current else ""
    rows = []
    for row_id, state in progress.states.items():
        row: dict[str, Any] = {"row_id": row_id, "state": state}
        if ruling := history.rulings.get(row_id):
            row |= {"failure_class": ruling.failure_class or ruling.blocker_category, "detail": ruling.detail}
        elif state == "running":
            folder = run.row_dir(row_id)
            spoke = [(folder / name).stat().st_mtime for name in LOGS if folder and (folder / name).exists()]
            row |= {
                "elapsed_s": round(max(0, now - files.seconds(progress.started[row_id])), 1),
                "silent_s": round(max(0, now - max(spoke, default=now)), 1),
                "stalled": row_id in progress.stalled,
            }
        rows.append(row)
    live = [attempt for shard_id in run.shards if (attempt := history.live(shard_id))]
    return {
        "run_id": run.plan.run_id,
        "state": "finished" if verdict else "running" if driven else "interrupted",
        "verdict": verdict,
        "driver": driven,
        "counts": {"selected": len(rows)} | {state: progress.counts[state] for state in STATES},
        "tasks": [
            {
                "shard_id": each.shard_id,
                "attempt": each.number,
                "pool": each.pending.pool,
                "task_id": each.task_id,
                "name": each.pending.task_name,
                "flag": each.flag,
            }
            for each in live
        ],
        "rows": rows,
    }


def _lines(run: Run, status: dict[str, Any], progress: Progress) -> Iterator[str]:
    words = {
        "finished": f"finished, {status['verdict']}",
        "running": "running",
        "interrupted": "no driver is running; the same snakemake command carries on",
    }
    yield f"{status['run_id']}: {words[status['state']]}"
    yield f"{progress} ({progress.counts['passed']:,} passed)"
    for row in [row for row in status["rows"] if row["state"] == "running"][:MOST_LINES]:
        times = f"for {files.duration(row['elapsed_s'])}, last output {files.duration(row['silent_s'])} ago"
        yield f"  {'stalled' if row['stalled'] else 'running'}  {row['row_id']}  {times}"
    for task in [task for task in status["tasks"] if task["flag"]][:MOST_LINES]:
        yield f"  {task['shard_id']} ({task['pool']} {task['task_id']})  {task['flag']}"
    alike: dict[tuple[str, str, str], list[str]] = {}
    for row in status["rows"]:
        if row["state"] in ("failed", "blocked"):
            alike.setdefault((row["state"], row.get("failure_class", ""), row.get("detail", "")), []).append(
                row["row_id"]
            )
    for (state, failure_class, detail), row_ids in list(alike.items())[:MOST_LINES]:
        yield f"  {state}  {some(row_ids)}" + f"  ({failure_class}: {detail})" * bool(detail)
    if status["verdict"]:
        yield f"Report: {run.layout.html}"
