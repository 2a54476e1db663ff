"""What the gates add to a casual run, and the way to an approval with a small and a large manifest."""

from functools import partial
from pathlib import Path

from harness import BIN, Bench, commit_all, project, snakemake, timed

STEPS = {
    "preflight": lambda folder: timed([BIN / "evalshard", "preflight"], folder),
    "smoke": lambda folder: snakemake(folder, "--config", "stage=smoke"),
    "pilot": lambda folder: snakemake(folder, "--config", "stage=pilot"),
    "approve": lambda folder: timed([BIN / "evalshard", "approve", "--yes", "--cpu-hours", "100"], folder),
}


def committed(folder: Path, rows: int) -> Path:
    project(folder, {"id": "r{n}", "matrix": {"n": {"range": [0, rows]}}, "command": "echo {n}"})
    commit_all(folder)
    return folder


def gates(folder: Path, rows: int) -> float:
    committed(folder, rows)
    return sum(step(folder) for step in STEPS.values())


def formal(folder: Path) -> float:
    gates(folder, 1000)
    return snakemake(folder, "--config", "stage=formal")


def publish(folder: Path) -> float:
    formal(folder)
    return timed([BIN / "evalshard", "publish", "runs/evals-formal", "--yes"], folder)


def run(bench: Bench) -> None:
    contenders = {
        "casual run": lambda folder: snakemake(committed(folder, 1000)),
        "formal run, with a budget": formal,
        "publish": publish,
    }
    bench.compare("1,000 rows", contenders)
    sizes = {f"{rows:,} rows": partial(gates, rows=rows) for rows in (10, 100_000)}
    bench.compare(", ".join(STEPS), sizes)
