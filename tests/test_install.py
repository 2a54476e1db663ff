"""The product as people get it: outside the checkout, in an environment made for it."""

import json
import os
import re
import subprocess
import sys

import pytest

from project import BIN, REPOSITORY, Project

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]
CLEAN = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH", "MAKEFLAGS")}


def sh(script, cwd, *bins):
    path = ":".join([*map(str, bins), *(each for each in CLEAN["PATH"].split(":") if each != str(BIN))])
    done = subprocess.run(["bash", "-ec", script], cwd=cwd, env=CLEAN | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def clone(tmp_path):
    sh(f"git clone -q '{REPOSITORY}' clone", tmp_path)
    return tmp_path / "clone"


def first_run(folder, bin_folder):
    """The README's own commands, after its install line."""
    block = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[0]
    output = sh("\n".join(line for line in block.splitlines() if "pip install" not in line), folder, bin_folder)
    assert "Every required row passed" in output
    assert str(REPOSITORY) not in sh(
        "python -c 'import evalshard; print(evalshard.workflow_file(\"rules\"))'", folder, bin_folder
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_from_a_wheel_or_a_git_url(clone, tmp_path, source):
    sh(f"{BIN}/uv venv -q --python {sys.executable} env", tmp_path)
    if source == "wheel":
        sh(f"{BIN}/uv build -q --out-dir ../dist", clone)
    sh(
        f"{BIN}/uv pip install -q --python env/bin/python {'dist/*.whl' if source == 'wheel' else f'git+file://{clone}'}",
        tmp_path,
    )
    sh("rm -rf clone", tmp_path)
    first_run(tmp_path, tmp_path / "env/bin")
    imports = sh("PYTHONPROFILEIMPORTTIME=1 snakemake --help", tmp_path, tmp_path / "env/bin")
    assert "snakemake_executor_plugin_slurm" in imports and not re.search(r"\| +pandas$", imports, re.MULTILINE)


def test_environment_yml_builds_a_working_environment(clone, tmp_path):
    sh(f"micromamba create -q -y -p '{tmp_path}/env' -f environment.yml", clone)
    sh("rm -rf clone", tmp_path)
    first_run(tmp_path, tmp_path / "env/bin")


def test_make_run_in_a_fresh_clone_scores_real_controllers(clone):
    assert "Report: runs/evals/" in sh("make run", clone)
    rows = json.loads((clone / "runs/evals/eval_harness.json").read_text())["rows"]
    assert {row["outcome"] for row in rows} == {"passed"}
    returns = {}
    for row in rows[1:]:
        scores = json.loads((clone / "runs/evals" / row["row_dir"] / "scores.json").read_text())
        returns.setdefault(row["axes"]["policy"], []).append(scores["mean_return"])
    assert sum(returns["random"]) < sum(returns["pd"]) < sum(returns["lqr"])
    assert sh("git status --porcelain", clone) == ""


def test_the_worker_runs_on_python_3_8(tmp_path):
    sh("micromamba create -q -y -p ./old -c conda-forge python=3.8", tmp_path)
    old = tmp_path / "old/bin/python"
    modules = ", ".join(f"worker.{path.stem}" for path in (REPOSITORY / "scripts/evalshard/worker").glob("[a-z]*.py"))
    imports = f"import sys; sys.path.append(sys.argv[1]); import {modules}"
    sh(f"{old} -I -S -B -c '{imports}' '{REPOSITORY}/scripts/evalshard'", tmp_path)
    with Project(tmp_path / "project") as project:
        project.manifest(
            {"id": "a", "shell": "readlink /proc/$PPID/exe"},
            {"id": "b", "command": "sleep 9", "timeout_s": 0.2, "optional": True},
        )
        project.write("../hooks/sitecustomize.py", f"import sys; sys.executable = {str(old)!r}")
        project.env["PYTHONPATH"] = str(tmp_path / "hooks")
        project.run()
        assert (project.stdout("a").strip(), project.result("b")["failure_class"]) == (str(old.resolve()), "timeout")
