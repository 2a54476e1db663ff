"""Rows that share a model server, beside a shell script and a server for each row. The labs need root.

All but `lm_eval` use the stand-in in stand_in_model/.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import yaml
from harness import BIN, LAST_RELEASE, REPOSITORY, Bench, Measured, installed, project, snakemake, timed

sys.path.append(str(REPOSITORY / "tests"))
from docs import blocks
from guides import pages
from labs.kubernetes import kubernetes_lab
from labs.slurm import SlurmLab

FOUR_MODELS = ["m0", "m1", "m2", "m3"]
JOB_FOR_EACH_ROW = ("--config", "packing=none")


def place_stand_in(folder: Path) -> Path:
    """A fresh copy, whose `loads` file counts for one contender."""
    return shutil.copytree(REPOSITORY / "benchmarks/stand_in_model", folder / "model")


def with_loads(seconds: float, stand_in: Path) -> Measured:
    return Measured(seconds, {"loads": len((stand_in / "loads").read_text().splitlines())})


def server(stand_in: Path, model: str) -> dict[str, Any]:
    return {
        "command": ["python3", f"{stand_in}/server.py", model, "{port}"],
        "health_url": "http://127.0.0.1:{port}/health",
    }


def clients(stand_in: Path, models: list[str], rows: int) -> dict[str, Any]:
    return {
        "id": "{model}-{n}",
        "matrix": {"model": models, "n": {"range": [0, rows]}},
        "command": ["python3", "-S", f"{stand_in}/client.py", "{model}"],
    }


def served_project(folder: Path, stand_in: Path, models: list[str], rows: int, profile: str, **pool: Any) -> Path:
    """`stand_in` is the path as the rows see it."""
    home = folder / "project"
    home.mkdir()
    row = clients(stand_in, models, rows) | {"uses": ["llm"], "env": {"MODEL_PORT": "{llm.port}"}}
    project(home, row, services={"llm": server(stand_in, "{model}") | {"resources": {"gpus": 1}, "max_rows": 4}})
    (home / f"profiles/{profile}/site.local.yaml").write_text(yaml.dump({"pools": {profile: pool}}))
    return home


def local(models: list[str], rows: int, gpus: int, folder: Path, *arguments: str) -> Measured:
    stand_in = place_stand_in(folder)
    home = served_project(folder, stand_in, models, rows, "local", cpus=32, gpus=gpus)
    return with_loads(snakemake(home, *arguments), stand_in)


def script(models: list[str], rows: int, gpus: int, folder: Path) -> Measured:
    stand_in = place_stand_in(folder)
    return with_loads(timed([stand_in / "by_hand.sh", str(gpus), str(rows), *models], folder), stand_in)


def old_release(models: list[str], rows: int, gpus: int, folder: Path) -> Measured:
    stand_in, home, programs = place_stand_in(folder), folder / "project", installed(LAST_RELEASE)
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    timed([programs / "evalshard", "init", home], folder, env)
    row = clients(stand_in, models, rows) | {"needs": ["server:{model}"], "resources": {"gpus": 1}}
    (home / "evals.yaml").write_text(yaml.dump({"rows": [row]}))
    sidecars = {f"server:{model}": server(stand_in, model) | {"env": {"MODEL_PORT": "{port}"}} for model in models}
    pool = {"cpus": 32, "gpus": gpus, "sidecars": sidecars}
    (home / "profiles/local/site.local.yaml").write_text(yaml.dump({"pools": {"local": pool}}))
    return with_loads(timed([programs / "snakemake", "--profile", "profiles/local"], home, env), stand_in)


def shared_and_not(contender: Callable[..., Measured]) -> dict[str, Callable[[Path], Measured]]:
    return {"evalshard": contender, "a job for each row": lambda folder: contender(folder, *JOB_FOR_EACH_ROW)}


def four_models(bench: Bench) -> None:
    work = (FOUR_MODELS, 8, 2)
    contenders = shared_and_not(partial(local, *work)) | {"shell script": partial(script, *work)}
    contenders["0.2.0, with sidecars"] = partial(old_release, *work)
    bench.compare("4 models with 8 rows each, 2 GPUs", contenders, repeats=1)


def one_model(bench: Bench) -> None:
    work = (["m0"], 128, 4)
    contenders = {"evalshard": partial(local, *work), "shell script, one server": partial(script, *work)}
    bench.compare("1 model with 128 rows, 4 GPUs", contenders, repeats=1)


def slurm(bench: Bench) -> None:
    with SlurmLab() as lab:

        def ours(folder: Path, *arguments: str) -> Measured:
            stand_in = place_stand_in(folder)
            home = served_project(folder, stand_in, FOUR_MODELS, 8, "slurm")
            env = lab.env | {"PATH": f"{BIN}:{lab.env['PATH']}"}
            seconds = snakemake(home, *arguments, profile="slurm", env=env)
            lab.await_idle()
            return with_loads(seconds, stand_in)

        bench.compare("4 models with 8 rows each, 4 GPUs on SLURM", shared_and_not(ours), repeats=1)


def kubernetes(bench: Bench) -> None:
    tools = os.environ.get("K8S_LAB_DIR") or Path(tempfile.gettempdir(), "k8s-lab")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("K8S_LAB_GPUS", "4")
        with kubernetes_lab(tools, os.environ.get("K8S_LAB_NET", "10.213.77")) as lab:
            claim, shared = lab["K8S_LAB_PVC"], lab["K8S_LAB_SHARED"]
            env = lab | {"EVALSHARD_IMAGE": lab["K8S_LAB_IMAGE"], "EVALSHARD_CLAIM": claim}
            # Small requests leave the GPUs as the only limit on a small node.
            pool = {"claim_dir": shared, "persistent_volumes": [f"{claim}:/claim"], "cpu_scalar": 0.01}

            def ours(folder: Path, *arguments: str) -> Measured:
                stand_in = place_stand_in(Path(shared, folder.name))
                stand_in.chmod(0o777)
                in_pod = "/claim" / stand_in.relative_to(shared)
                home = served_project(folder, in_pod, FOUR_MODELS, 8, "kubernetes", **pool)
                return with_loads(snakemake(home, *arguments, profile="kubernetes", env=env), stand_in)

            bench.compare("4 models with 8 rows each, 4 GPUs on Kubernetes", shared_and_not(ours), repeats=1)


def lm_eval(bench: Bench) -> None:
    """The first run downloads the models, so it does not count."""
    env = pages.ENV | {"PATH": f"{pages.TOOLS / 'bin'}:{BIN}:{os.environ['PATH']}"}
    timed(["bash", "-ec", blocks(pages.LANGUAGE_MODELS, "sh")[0]], REPOSITORY, env)

    def ours(folder: Path, *config: str) -> Measured:
        shutil.copytree(REPOSITORY / "examples/lm-eval/tasks", project(folder) / "tasks")
        (folder / "evals.yaml").write_text(blocks(pages.LANGUAGE_MODELS, "yaml")[0])
        seconds = snakemake(folder, "--cores", "6", "--config", "run_root=run", *config, env=env)
        logs = "".join(path.read_text() for path in folder.glob("run/ops/attempts/*/service-llm.log"))
        return Measured(seconds, {"loads": logs.count("Uvicorn running on")})

    with tempfile.TemporaryDirectory() as first:
        ours(Path(first))
    contenders = {"evalshard": ours, "a server for each row": lambda folder: ours(folder, "packing=none")}
    bench.compare("the lm-eval example", contenders, repeats=1)


def run(bench: Bench) -> None:
    for part in (four_models, one_model, slurm, kubernetes, lm_eval):
        part(bench)
