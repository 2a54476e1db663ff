import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deciding import RULE, write_manifest
from evalshard.decide.trial import require_fair
from evalshard.driver.deciding import rule_of
from evalshard.manifest.decide import Decide
from evalshard.manifest.table import Table
from evalshard.manifest_kinds import read_manifest
from evalshard.model.receipts import Answered
from evalshard.scores.standing import check
from evalshard.state.run import Run
from evalshard.support.errors import UserError
from evalshard.testing.project import wait_until
from project import REPOSITORY


@pytest.fixture(autouse=True)
def _two_slots(project):
    project.site(local={"backend": "local", "cpus": 2})


def test_a_run_stops_at_its_answer_and_says_so(project):
    write_manifest(project, "159")
    output = project.run()
    collection = project.collection()
    decision, read = collection["decision"], collection["decision"]["findings"]["9"]["read"]
    assert (decision["state"], decision["best"], collection["complete_baseline"]) == ("decided", ["9"], False)
    assert decision["rows_skipped"] == collection["counts"]["skipped"] == 300 - decision["rows_run"] > 180
    sentence = f"Decided after {read} of 100 values of seed, by higher success: 9 is the best; 1, 5 are beaten."
    page = (project.root / "report.html").read_text()
    assert sentence in output
    assert sentence in page
    assert page.count('"band":') == 2
    order = project.receipts("deciding")[0]["order"]
    assert order != sorted(order, key=int) == list(map(str, range(100)))
    assert {row_id.partition("-")[2] for row_id in project.starts()} <= set(order[: read + 25])
    assert project.result(f"m9-{order[-1]}")["outcome"] == "skipped"

    cells = json.loads(project.cli("scores", project.root, "--format", "json", code=0).stdout)["cells"]
    best = next(cell for cell in cells if cell["axes"] == {"model": "9"})
    # Equal scores have no spread, yet so few cannot rule out a rare failure.
    assert (best["rows"], best["complete"], best["stderr"]) == (read, True, None)
    assert best["low"] < 0.85
    compared = json.loads(project.cli("compare", project.root, "--by", "model", "--json", code=0).stdout)["scores"]
    compared = [each for each in compared if "9" in each["values"]]
    assert {(each["method"], each["result"]) for each in compared} == {("sequential", "better")}
    assert all(0 < each["low"] < each["change"] < each["high"] for each in compared)

    run = Run.open(project.root)
    assert not check(run).collection.problems
    answer = run.history.decisions.answer
    swapped = answer.findings | {"9": answer.findings["5"], "5": answer.findings["9"]}
    run.ledger.append(Answered(answer=replace(answer, findings=swapped)))
    assert "that the scores do not give" in project.cli("check", project.root, code=3).stdout


@pytest.mark.slow
def test_added_candidates_and_redo_start_new_decisions_and_skipped_rows_can_run(project):
    write_manifest(project, "05", 60)
    project.run()
    write_manifest(project, "059", 60)
    assert "Decision 2, a new one after adding 9. Decided" in project.run()
    assert project.collection()["decision"]["best"] == ["9"]
    assert set(project.starts().values()) <= {1, 2}
    first = f"m9-{project.receipts('deciding')[0]['order'][0]}"
    assert f"Decision 3, a new one after running or scoring {first} again" in project.run(redo=first, redo_reason="x")
    before = project.collection()["decision"]
    project.run(run_skipped="true")
    assert project.collection()["decision"] == before | {"rows_run": 180, "rows_skipped": 0}
    assert project.collection()["complete_baseline"]
    project.cli("check", project.root, code=0)
    write_manifest(project, "059", 60, alpha=0.2)
    assert "`decide` differs" in project.run(code=1)


@pytest.mark.slow
def test_a_killed_run_comes_to_the_same_decision(project):
    write_manifest(project, "079", 200)
    driver = project.start()
    wait_until(lambda: project.receipts("skipped"), "the first candidate to drop out")
    driver.kill()
    driver.wait()
    assert project.cli("check", project.root).returncode in (0, 2)
    dropped = project.receipts("answered")[0]["answer"]["findings"]["0"]
    project.run()
    decision = project.collection()["decision"]
    assert (decision["best"], decision["number"], decision["findings"]["0"]) == (["9"], 1, dropped)
    assert len(project.receipts("deciding")) == 1
    project.cli("check", project.root, code=0)


@pytest.mark.slow
def test_an_undecided_run_passes_and_more_seeds_carry_it_on(project):
    write_manifest(project, "19", 8, baseline="1", better="lower")
    more = int(re.search(r"would take about (\d+) more rows", project.run())[1])
    assert project.collection()["decision"]["state"] == "undecided"
    write_manifest(project, "19", 40, baseline="1", better="lower")
    assert "9 is worse than 1" in project.run()
    decision = project.collection()["decision"]
    assert decision["number"] == 1
    assert more / 2 <= 2 * (decision["findings"]["9"]["read"] - 8) <= more * 2


@pytest.mark.slow
def test_scores_that_are_missing_or_out_of_range_decide_nothing(project):
    write_manifest(project, "19", 20, range=[0, 0.5])
    assert "outside decide.range [0, 0.5]" in project.run()
    write_manifest(project, "19", 20, metric="sucess")
    assert "40 rows measured no sucess" in project.run(run_root="runs/other")
    assert len(project.starts()) == 40
    assert set(project.starts().values()) == {2}


@pytest.mark.slow
def test_a_stock_executor_is_refused(project):
    write_manifest(project, "19")
    project.profile = None
    assert "`decide` needs evalshard's own executor" in project.run("--cores", "1", code=1)


@pytest.mark.parametrize(
    ("rule", "more", "words"),
    [
        ({"by": "modle"}, (), "`decide.by` names `modle`"),
        ({"baseline": "7"}, (), "no selected row has model=7"),
        ({"range": (1, 0)}, (), "lowest and then the highest"),
        ({"margin": 2}, (), "score's own units"),
        ({}, [{"id": "x", "matrix": {"model": [1], "seed": [0]}, "command": "true"}], "on the same work"),
        ({}, [{"id": "plot", "depends_on": ["m1-0"], "command": "true"}], "may skip"),
    ],
)
def test_a_rule_that_the_rows_cannot_answer_is_refused(project, rule, more, words):
    write_manifest(project, "19", 3, *more)
    path = project.path / "evals.yaml"
    with pytest.raises(UserError, match=words):
        require_fair(Decide(**RULE | rule), read_manifest(path, path.read_bytes(), {}).rows)


@pytest.mark.slow
def test_a_summary_runs_after_the_stop_and_again_after_the_skipped_rows(project):
    write_manifest(project, "09", 40, {"id": "summary", "shell": "cat ${m*:scores.json} | wc -l"})
    project.run()
    assert int(project.stdout("summary")) == project.collection()["decision"]["rows_run"] < 80
    project.run(run_skipped="true")
    assert int(project.stdout("summary")) == 80 and project.collection()["complete_baseline"]


def serve_models(project, models, wait=":", **service):
    """Returns a function that counts each model's loads. A row begins with the command `wait`."""
    project.write("server.py", (REPOSITORY / "tests/model_server.py").read_text())
    llm = {
        "command": ["python3", "server.py", "{port}", project.trace_in_job, "{model}"],
        "health_url": "http://127.0.0.1:{port}/health",
    }
    row = {
        "id": "{model}-{seed}",
        "matrix": {"model": list(models), "seed": {"range": [0, 500]}},
        "uses": ["llm"],
        "shell": wait + """; echo '{"success": 0.{model}}' > {row_dir}/s.json""",
        "scores": "s.json",
        "inputs": {"ignore": [project.trace_in_job]},
    }
    project.manifest(row, services={"llm": llm | service}, decide=RULE)
    return lambda: Counter(line[0] for line in (project.trace / "loads").read_text().splitlines())


@pytest.mark.slow
def test_services_that_fit_side_by_side_stay_loaded_until_the_answer(project):
    project.site(local={"backend": "local", "cpus": 6})
    wait = f"until [ $(wc -l < '{project.trace_in_job}/loads') -ge 3 ]; do sleep 0.05; done; sleep 0.03"
    loads = serve_models(project, "089", wait)
    project.run()
    decision = project.collection()["decision"]
    # That is more values than two batches would have.
    assert decision["best"] == ["9"] and decision["findings"]["9"]["read"] > 64
    assert loads() == {"0": 1, "8": 1, "9": 1} and decision["rows_run"] < 400
    project.cli("check", project.root, code=0)


@pytest.mark.slow
def test_services_that_do_not_fit_side_by_side_take_turns_also_across_a_kill(project):
    loads = serve_models(project, "89", "sleep 0.01")
    driver = project.start()
    wait_until(lambda: project.receipts("moved"), "the first job to give rows back")
    driver.kill()
    driver.wait()
    project.run()
    decision = project.collection()["decision"]
    assert decision["best"] == ["9"] and decision["rows_run"] < 600 and loads().total() <= 6
    project.cli("check", project.root, code=0)


@pytest.mark.slow
def test_with_room_for_copies_a_beaten_models_service_gets_no_further_batch(project):
    project.site(local={"backend": "local", "cpus": 8})
    serve_models(project, "09", max_copies=2)
    project.run()
    decision = project.collection()["decision"]
    assert (decision["best"], decision["rows_run"]) == (["9"], 64)


@pytest.mark.parametrize(("metric", "better"), [("loss/mean", "lower"), ("reward/mean", "higher"), ("loss", "lower")])
def test_the_direction_of_a_metric_that_only_qualifies_its_task_is_the_tasks(metric, better):
    rule = {"by": "model", "metric": metric, "over": "seed"}
    manifest = SimpleNamespace(document={"decide": rule}, kind="native", path="evals.yaml")
    assert rule_of(manifest, Table()).better == better
