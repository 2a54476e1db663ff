"""A sweep of 5,000 jobs, and `status` on a finished run of 10,000 rows.

The first case's squeue and sacct are stand-ins that print a prepared answer, so all of its time is ours; its logs are
real files. The second asks the real SLURM lab.
"""

import sys
from pathlib import Path

from harness import BIN, ENVIRON, REPOSITORY, Bench, project, snakemake, timed

sys.path.insert(0, str(REPOSITORY / "tests"))

from labs.slurm import SlurmLab
from sweep import trainer
from sweep.standin import Slurm, log_of

JOBS = 5000
SWEEP = [BIN / "evalshard", "sweep", "--log-dir", "sweeps"]
CRASH = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\nValueError: bad shape\n'


def with_logs(jobs: int, *arguments: str):
    """Every job has a log to read: seven in ten run, two have completed and one has failed."""
    logs = {
        "rl__": log_of((trainer.HEALTHY * 40, 1000)),
        "sft__": log_of(([trainer.sft(2 - step / 400) for step in range(400)], 1000)),
        "datagen__": log_of(lambda *streams: trainer.generate(7.5, *streams)) * 100,
        "eval-": log_of(trainer.evaluate) * 100,
        "other-": "working\n" * 10000,
    }

    def contender(folder: Path) -> float:
        slurm = Slurm(folder)
        for index in range(jobs):
            prefix, log = list(logs.items())[index // 10 % len(logs)]
            state = {0: "FAILED", 1: "COMPLETED", 2: "COMPLETED"}.get(index % 10, "RUNNING")
            slurm.add(f"{prefix}{index}", state, log + CRASH * (state == "FAILED"))
        slurm.save()
        return timed([*SWEEP, *arguments], folder, {"PATH": f"{slurm.bin}:{ENVIRON['PATH']}"}, code=1)

    return contender


def run(bench: Bench) -> None:
    bench.compare("Sweep 10 jobs with logs (stand-in SLURM)", {"evalshard sweep": with_logs(10)})
    forms = {"evalshard sweep": with_logs(JOBS), "evalshard sweep --json": with_logs(JOBS, "--json")}
    bench.compare(f"Sweep {JOBS:,} jobs with logs (stand-in SLURM)", forms)
    with SlurmLab() as lab:
        for _ in range(JOBS // 1000):
            lab.run("sbatch", "--hold", "--array=0-999", "-J", "eval-held", "--wrap", "true")
        contenders = {
            "squeue alone": lambda folder: timed(["squeue", "--array"], folder, lab.env),
            "evalshard sweep": lambda folder: timed(SWEEP, folder, lab.env),
        }
        bench.compare(f"Sweep {JOBS:,} queued jobs (SLURM lab)", contenders)

    def status(folder: Path) -> float:
        snakemake(project(folder, {"id": "row-{n}", "matrix": {"n": {"range": [0, 10000]}}, "command": ["true"]}))
        return timed([BIN / "evalshard", "status", "runs/evals"], folder)

    bench.compare("Status of a finished run of 10,000 rows", {"evalshard status": status}, repeats=1)
