"""SLURM, on the lab: evalshard against the stock plugin, submitit and a bare array. Needs root."""

import sys
import time
from functools import partial
from pathlib import Path

from harness import BIN, REPOSITORY, Bench, installed, peers, project, snakemake, timed

sys.path.append(str(REPOSITORY / "tests"))
from labs.slurm import SlurmLab

SNAKEFILE = """
rule all:
    input: expand("out/{{n}}", n=range({rows}))

rule row:
    output: "out/{{n}}"
    resources: runtime=10, mem_mb=500, slurm_partition="low", slurm_account="root"
    shell: "touch {{output}}"
"""
# Every wait that can be turned down is.
TUNED = [
    "--executor=slurm",
    "--jobs=64",
    "--scheduler=greedy",
    "--max-jobs-per-timespan=1000/1s",
    "--max-status-checks-per-second=100",
    "--seconds-between-status-checks=1",
    "--slurm-init-seconds-before-status-checks=1",
    "--slurm-status-command=squeue",
]
SUBMITIT = """
import subprocess, sys, submitit

def run(numbers):
    for n in numbers:
        subprocess.run(["touch", f"out/{n}"], check=True)

rows, jobs = map(int, sys.argv[1:])
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(time=10, array_parallelism=1000)
parts = [range(first, rows, jobs) for first in range(jobs)]
# The lab has SLURM's default MaxArraySize.
sent = [job for first in range(0, jobs, 1000) for job in executor.map_array(run, parts[first : first + 1000])]
for job in sent:
    job.result()
"""


def run(bench: Bench) -> None:
    # These runs are mostly start-up, which the development packages would slow.
    programs = installed("HEAD")
    with SlurmLab() as lab:
        env = lab.env | {"PATH": f"{BIN}:{lab.env['PATH']}"}

        def ours(rows: int, folder: Path, told: bool = False) -> float:
            """`told` gives it what whoever batches by hand knows: that rows are short, and how many run at once."""
            row = {"id": "r{n}", "matrix": {"n": {"range": [0, rows]}}, "command": "touch {row_dir}/out"}
            project(folder, row | {"expected_s": 0.01} if told else row)
            if told:
                (folder / "profiles/slurm/site.local.yaml").write_text("pools: {slurm: {max_active: 32}}")
            lab.await_idle()
            return snakemake(folder, profile="slurm", env=env, programs=programs)

        def stock(rows: int, folder: Path) -> float:
            (folder / "Snakefile").write_text(SNAKEFILE.format(rows=rows))
            lab.await_idle()
            return timed([BIN / "snakemake", *TUNED], folder, env)

        def submitit(rows: int, jobs: int, folder: Path) -> float:
            (folder / "out").mkdir()
            python = peers("submitit==1.5.4") / "python"
            lab.await_idle()
            return timed([python, "-c", SUBMITIT, str(rows), str(jobs)], folder, env)

        def bare(rows: int, folder: Path) -> float:
            (folder / "out").mkdir()
            lab.await_idle()
            began = time.perf_counter()
            lab.run("sbatch", f"--array=1-{rows}", "--wrap=touch out/$SLURM_ARRAY_TASK_ID", cwd=folder)
            while len(list((folder / "out").iterdir())) < rows:
                time.sleep(0.02)
            return time.perf_counter() - began

        few = {"evalshard": partial(ours, 20)}
        bench.compare(
            "20 one-row jobs on SLURM",
            few | {"sbatch --array, unchecked": partial(bare, 20), "submitit": partial(submitit, 20, 20)},
        )
        many = {"evalshard": partial(ours, 2000)}
        batched = {
            "evalshard, with expected_s and max_active": partial(ours, 2000, told=True),
            "submitit, in 32 batches": partial(submitit, 2000, 32),
        }
        bench.compare("2,000 short rows on SLURM", many | batched)
        # These two take minutes, so they run once.
        bench.compare("20 one-row jobs on SLURM", few | {"stock plugin, tuned": partial(stock, 20)}, repeats=1)
        bench.compare(
            "2,000 short rows on SLURM", many | {"submitit, a job a row": partial(submitit, 2000, 2000)}, repeats=1
        )
