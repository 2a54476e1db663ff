"""Growing a finished run, many revisions, and how soon a watch submits a ready checkpoint."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from harness import BIN, ENVIRON, Bench, project, snakemake, timed

CHECKPOINTS = {"id": "c{ckpt.step}", "matrix": {"ckpt": {"glob": "ckpts/*", "ready": ["DONE"]}}, "command": "true"}
# The same watch with hardly any pauses, so that a thousand revisions do not take a thousand times 2 s.
UNPAUSED = "from evalshard.driver import quiet, watch\nquiet.QUIET_S, watch.MOST_PAUSE_S = 0, 0.005\n"


def resume(folder: Path, added: int) -> float:
    project(folder, {"id": "r{n}", "matrix": {"n": {"range": [0, 10_000]}}, "command": "/bin/echo {n}"})
    snakemake(folder)
    manifest = folder / "evals.yaml"
    manifest.write_text(manifest.read_text().replace("10000", str(10_000 + added)))
    return snakemake(folder)


def adding(bench: Bench) -> None:
    contenders = {"a plain resume": partial(resume, added=0), "adding 10 rows": partial(resume, added=10)}
    bench.compare("a finished run of 10,000 rows", contenders)


def submission_times(ledger: Path, driver: subprocess.Popen[bytes]) -> Iterator[float]:
    with ledger.open() as file:
        line = ""
        while driver.poll() is None:
            line += file.readline()
            if not line.endswith("\n"):
                time.sleep(0.002)
                continue
            receipt, line = json.loads(line), ""
            if receipt["event"] == "submitted":
                yield datetime.fromisoformat(receipt["at"]).timestamp()
    raise RuntimeError("the watch ended early")


def watch(folder: Path, checkpoints: int) -> list[float]:
    """Save each checkpoint once the last one was submitted. Returns the seconds from ready to submitted of each."""
    argv = [BIN / "snakemake", "--profile", "profiles/local", "--config", "watch={until: FINISHED}"]
    ledger, waits = folder / "runs/evals/ops/task-receipts.jsonl", []
    with subprocess.Popen(argv, cwd=folder, env=ENVIRON, stderr=subprocess.DEVNULL) as driver:
        try:
            while not ledger.exists() and driver.poll() is None:
                time.sleep(0.05)
            submissions = submission_times(ledger, driver)
            for step in range(checkpoints):
                (folder / f"ckpts/{step}").mkdir(parents=True)
                (folder / f"ckpts/{step}/DONE").touch()
                ready_at = time.time()
                waits.append(next(submissions) - ready_at)
        finally:
            (folder / "FINISHED").touch()
    return waits


def latency(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as name:
        waits = watch(project(Path(name), CHECKPOINTS), 5)
    bench.note("watch", "from ready to submitted", f"{statistics.median(waits):.2f} s, at most {max(waits):.2f} s")


def revisions(bench: Bench) -> None:
    for count in (250, 1000):
        with tempfile.TemporaryDirectory() as name:
            folder, work = project(Path(name), CHECKPOINTS), f"{count:,} revisions"
            (folder / "Snakefile").write_text(UNPAUSED + (folder / "Snakefile").read_text())
            bench.note(work, "making them", f"{sum(watch(folder, count)):.1f} s")
            size = sum(path.stat().st_size for path in (folder / "runs").rglob("*") if path.is_file())
            bench.note(work, "the run folder", f"{size / 1e6:.1f} MB")
            bench.note(work, "check", f"{timed([BIN / 'evalshard', 'check', 'runs/evals'], folder):.2f} s")


def run(bench: Bench) -> None:
    for part in (adding, latency, revisions):
        part(bench)
