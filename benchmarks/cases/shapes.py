"""Rows that are not plain and independent: with a GPU, with globs, or in a chain. The lab needs root."""

import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from cases.local import CORES, hyperqueue
from harness import BIN, REPOSITORY, Bench, Measured, commit_all, project, snakemake

sys.path.append(str(REPOSITORY / "tests"))
from labs.slurm import SlurmLab

GPU = {"resources": {"gpus": 1}}


def echoes(rows: int) -> dict[str, Any]:
    return {"id": "r{i}", "matrix": {"i": {"range": [0, rows]}}, "command": "/bin/echo {i}"}


def local(rows: list[dict[str, Any]], folder: Path) -> Measured:
    project(folder, *rows)
    (folder / "profiles/local/site.local.yaml").write_text("pools: {local: {gpus: 2}}")
    seconds = snakemake(folder, "--cores", CORES)
    return Measured(seconds, {"jobs": len(list(folder.glob("runs/evals/ops/attempts/*")))})


def gpu_rows(bench: Bench) -> None:
    contenders = {"CPU rows": partial(local, [echoes(1_000)]), "GPU rows": partial(local, [echoes(1_000) | GPU])}
    bench.compare("1,000 /bin/echo rows, 2 GPUs", contenders)


def many_gpu_rows(bench: Bench) -> None:
    contenders = {
        "evalshard, GPU rows": partial(local, [echoes(10_000) | GPU]),
        "HyperQueue, plain rows": partial(hyperqueue, 10_000),
    }
    bench.compare("10,000 /bin/echo rows, 2 GPUs", contenders)


def summary_row(bench: Bench) -> None:
    summary = {"id": "summary", "command": "/bin/echo done", "depends_on": ["r*"]}
    contenders = {
        "alone": partial(local, [echoes(1_000)]),
        "with a row that depends on them all": partial(local, [echoes(1_000), summary]),
    }
    bench.compare("1,000 /bin/echo rows", contenders)


def chain(bench: Bench) -> None:
    links = [{"id": f"r{n}", "command": f"/bin/echo {n}", "depends_on": [f"r{n - 1}"] * bool(n)} for n in range(2_000)]
    contenders = {"independent": partial(local, [echoes(2_000)]), "each after the one before": partial(local, links)}
    chained = {"HyperQueue, each after the one before": partial(hyperqueue, 2_000, is_chain=True)}
    bench.compare("2,000 /bin/echo rows", {**contenders, **chained})


def with_depends_on_globs(rows: int, folder: Path) -> Measured:
    """Each consumer has a glob of its own, which matches three producers."""
    groups = {"i": {"range": [0, rows // 4]}}
    fit = {"id": "fit-{i}-{seed}", "matrix": groups | {"seed": [1, 2, 3]}, "command": "/bin/echo {i} {seed}"}
    use = {"id": "use-{i}", "matrix": groups, "command": "/bin/echo {i}", "depends_on": ["fit-{i}-*"]}
    return local([fit, use], folder)


def with_asset_globs(rows: int, folder: Path) -> float:
    """Each asset has a glob of its own, which matches a hundred rows."""
    matrix = {"group": {"range": [0, rows // 100]}, "i": {"range": [0, 100]}}
    project(folder, {"id": "r-{group}-{i}", "matrix": matrix, "command": "/bin/echo {group} {i}"})
    assets = {f"a{n}": {"path": f"asset-{n}.txt", "rows": [f"r-{n}-*"]} for n in range(rows // 100)}
    for name, asset in assets.items():
        (folder / asset["path"]).write_text(name)
    (folder / "config/config.yaml").write_text(yaml.dump({"manifest": "evals.yaml", "assets": assets}))
    return snakemake(folder, "--cores", CORES)


def globs(bench: Bench) -> None:
    contenders = {
        "plain": partial(local, [echoes(100_000)]),
        "25,000 depends_on globs": partial(with_depends_on_globs, 100_000),
        "1,000 assets globs": partial(with_asset_globs, 100_000),
    }
    bench.compare("100,000 /bin/echo rows", contenders, repeats=1)


def nth_run(files: int, number: int, folder: Path) -> Measured:
    """The time and disk space of that run of an unchanged repository, whose files have 4 kB each."""
    project(folder, echoes(2))
    for n in range(files):
        (folder / f"src/{n // 500}").mkdir(parents=True, exist_ok=True)
        (folder / f"src/{n // 500}/{n}.txt").write_text(f"{n:4000}")
    commit_all(folder)
    for run in range(number):
        free = shutil.disk_usage(folder).free
        seconds = snakemake(folder, "--config", f"run_root=runs/run{run}")
    return Measured(seconds, {"MB of disk": (free - shutil.disk_usage(folder).free) >> 20})


def large_repository(bench: Bench) -> None:
    contenders = {"first run": partial(nth_run, 50_000, 1), "second run": partial(nth_run, 50_000, 2)}
    bench.compare("2 rows in a repository of 50,000 files", contenders, repeats=1)


def slurm_gpu_rows(bench: Bench) -> None:
    with SlurmLab() as lab:

        def started() -> int:
            """By SLURM's own count, which has jobs that found no row to run, and none cancelled in the queue."""
            lab.await_idle()
            lines = lab.run("sacct", "--allocations", "--noheader", "--starttime=now-1day", "--format=NodeList%20")
            return sum("None" not in line for line in lines.splitlines())

        def ours(folder: Path) -> Measured:
            project(folder, echoes(100) | GPU | {"command": "sleep 0.5"})
            before = started()
            seconds = snakemake(folder, profile="slurm", env=lab.env | {"PATH": f"{BIN}:{lab.env['PATH']}"})
            return Measured(seconds, {"jobs started": started() - before})

        bench.compare("100 half-second GPU rows, 4 GPUs on SLURM", {"evalshard": ours})


def run(bench: Bench) -> None:
    for part in (gpu_rows, many_gpu_rows, summary_row, chain, globs, large_repository, slurm_gpu_rows):
        part(bench)
