"""Follows the guide with the real harness, server and models, and the SLURM lab."""

import csv
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from docs import blocks, run_blocks
from guides.pages import LANGUAGE_MODELS
from labs.slurm import SlurmLab
from labs.slurm_project import SlurmProject
from project import Project, wait_until

pytestmark = [pytest.mark.guides, pytest.mark.timeout(1200)]
SMALLEST, ADDED, CHAT = "distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def project(tmp_path):
    """Only root can start the SLURM lab. For other users, the guide's step on SLURM runs on this machine."""
    with ExitStack() as stack:
        path = tmp_path / "llm-evals"
        lab = None if os.geteuid() else stack.enter_context(SlurmLab(accounting=False))
        yield (made := stack.enter_context(SlurmProject(path, lab) if lab else Project(path)))
        made.cli("stop", made.root)


def scores(project, task):
    with (project.root / "scores.csv").open() as file:
        return {line["model"]: line for line in csv.DictReader(file) if line["task"] == task}


def loads(project):
    logs = project.root.glob("ops/attempts/*/service-llm.log")
    return sum(log.read_text().count("Uvicorn running on") for log in logs)


def answers(folder, task):
    (path,) = folder.glob(f"*/samples_{task}_*.jsonl")
    return [json.loads(line)["resps"] for line in path.read_text().splitlines()]


def test_the_guide_can_be_followed(project, set_up, tmp_path):
    install, make_project, plan, run, add, show, look, fix, on_slurm, latex = blocks(LANGUAGE_MODELS, "sh")
    typo, revision, answer = map(str.strip, blocks(LANGUAGE_MODELS, "text"))
    (manifest,) = blocks(LANGUAGE_MODELS, "yaml")
    assert len(manifest.splitlines()) <= 25
    set_up(project, install + make_project)

    project.write("evals.yaml", manifest.replace("--tasks {task}", "--tasks {tsak}"))
    assert typo in run_blocks(project, f"! {plan}")
    project.write("evals.yaml", manifest)
    assert "4 rows" in run_blocks(project, plan)

    with subprocess.Popen(["bash", "-c", run], cwd=project.path, env=project.env) as first:
        wait_until(lambda: project.receipts("submitted"), "the first job")
        printed = run_blocks(project, add)
    assert first.returncode == 1 and "Taking over" in printed and revision in printed
    assert "(6 passed)" in printed and loads(project) == 3

    assert ADDED in run_blocks(project, show)
    assert [float(line["value"]) for line in scores(project, "capitals").values()] == [0, 0, 0]
    assert answer in run_blocks(project, look)
    sequences = scores(project, "sequences")
    with ThreadPoolExecutor() as pool:
        # The redo needs one core, so the first two models are evaluated without evalshard on the other.
        redo = pool.submit(run_blocks, project, fix)
        wait_until(lambda: "A-Z" in (project.path / "tasks/capitals.yaml").read_text(), "the fix")
        by_hand = {model: tmp_path / "by hand" / model for model in (SMALLEST, CHAT)}
        for model, folder in by_hand.items():
            run_blocks(project, f"'{Path(__file__).with_name('by_hand.sh')}' {model} '{folder}'")
        redo.result()
    assert [model for model, line in scores(project, "capitals").items() if float(line["value"])] == [SMALLEST]

    jobs_before = len(project.receipts("submitted"))
    where = "slurm" if isinstance(project, SlurmProject) else "local"
    assert "(6 passed)" in run_blocks(project, on_slurm.replace("profiles/slurm", f"profiles/{where}"))
    assert [each["pool"] for each in project.receipts("submitted")[jobs_before:]] == [where, where]
    assert all(float(line["value"]) for line in scores(project, "capitals").values())
    assert scores(project, "sequences") == sequences and loads(project) == 6

    for model, folder in by_hand.items():
        (results,) = folder.glob("*/results_*.json")
        for task in ("capitals", "sequences"):
            ours, theirs = scores(project, task)[model], json.loads(results.read_text())["results"][task]
            assert float(ours["value"]) == theirs["exact_match,first_word"]
            assert float(ours["stderr"]) == theirs["exact_match_stderr,first_word"]
            assert answers(project.root / "rows" / ours["row_id"], task) == answers(folder, task)

    run_blocks(project, f"{latex}\nevalshard check runs/evals")
    table = (project.path / "table.tex").read_text()
    lines = table.partition("\\midrule\n")[2].partition("\\bottomrule")[0].splitlines()
    assert [line.partition(" & ")[0] for line in lines] == [SMALLEST, ADDED, CHAT] and "\\textbf" in table
    print(f"\n{run_blocks(project, show)}\nThe project is in {project.path}")
