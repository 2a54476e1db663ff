"""Follows the guide with the real trainer, policy server and simulator, and plays the video in a browser."""

import csv
import json
import re

import pytest

from docs import blocks, run_blocks
from guides.pages import ROBOT_POLICIES
from project import Project

pytestmark = [pytest.mark.guides, pytest.mark.timeout(900)]
CHECKPOINTS = ["step-50", "step-100", "step-200", "step-400"]
WITHOUT_A_SERVER = """
import json, pathlib
from network import Network
from simulate import play
for checkpoint in pathlib.Path("../checkpoints").glob("step-*"):
    network = Network.load(checkpoint)
    for seed in (1, 2, 3, 4):
        records = [record for record, _ in play(lambda offset: network.act(offset[None])[0], seed, 10)]
        print(json.dumps([f"{checkpoint.name}-seed{seed}", records]))
"""


def test_the_guide_can_be_followed(set_up, visit, tmp_path):
    install, make_project, watch, show, decide = blocks(ROBOT_POLICIES, "sh")
    evals, duel = blocks(ROBOT_POLICIES, "yaml")
    project = Project(tmp_path / "robot-evals")
    set_up(project, install + make_project)
    project.write("evals.yaml", evals)

    assert "(16 passed)" in run_blocks(project, watch)
    logs = "".join(path.read_text() for path in project.root.glob("ops/attempts/*/service-policy.log"))
    assert sorted(re.findall(r"Loaded (\S+)", logs)) == sorted(CHECKPOINTS)
    assert re.search("Largest batch so far: [2-4]", logs)
    expected = dict(map(json.loads, run_blocks(project, f"cd robot; python -B -c '{WITHOUT_A_SERVER}'").splitlines()))
    with (project.root / "scores.csv").open() as file:
        scores = {line["row_id"]: float(line["value"]) for line in csv.DictReader(file)}
    assert scores == {row_id: sum(each["success"] for each in own) / 10 for row_id, own in expected.items()}
    for row_id, records in expected.items():
        with (project.root / "rows" / row_id / "episodes.jsonl").open() as file:
            assert list(map(json.loads, file)) == records

    table = run_blocks(project, show)
    assert re.search(r"step-200 +0.625~", table) and re.search(r"step-400 +0.9\*", table), table

    page = visit(project.root / "report.html")
    assert "step-400" in page.inner_text("#answers") and page.is_visible("#curve-chart canvas")
    page.locator("#scores tr", has_text="step-400").get_by_role("link").first.click()
    page.locator("#rows").get_by_role("link", name="step-400-seed2").click()
    assert page.locator("#row-media figcaption").all_inner_texts() == ["failed episode_8.mp4"]
    assert not expected["step-400-seed2"][8]["success"]
    page.wait_for_function("() => document.querySelector('video').duration == 5")
    page.evaluate("() => Object.assign(document.querySelector('video'), {muted: true}).play()")
    page.wait_for_function("() => document.querySelector('video').currentTime > 0.2")

    project.write("duel.yaml", duel)
    assert "step-400 is the best" in run_blocks(project, decide)
    decision = json.loads((project.path / "runs/duel/ops/collection.json").read_text())["decision"]
    assert (decision["state"], decision["best"]) == ("decided", ["step-400"])
    assert decision["rows_run"] <= 250 and decision["rows_run"] + decision["rows_skipped"] == 1000
    print(f"\n{table}\nThe project is in {project.path}")
