"""A run gains revisions: rows are added, changed, removed and redone."""

import json
import random
import shlex

import pytest

from evalshard.model.revisions import edited, pieces_of
from evalshard.state.run import Damaged, Run
from project import wait_until


def scoring(project, row_id, value, **more):
    script = f'echo "start $EVALSHARD_ROW_ID" >> {project.trace}/log; echo \'{{"acc": {value}}}\' > {{row_dir}}/s.json'
    return {"id": row_id, "shell": script, "scores": "s.json", **more}


def advised_redo(printed):
    command = next(line for line in printed.splitlines() if "redo_reason=WHY" in line)
    return dict(word.split("=", 1) for word in shlex.split(command) if word.startswith("redo"))


def test_rows_are_added_changed_removed_and_brought_back(project):
    user = project.traced("user", depends_on=["edited"])
    kept, edited_row, dropped = (scoring(project, name, 0.5) for name in ("kept", "edited", "dropped"))
    failing, slow = {"id": "broken", "command": "false"}, {"id": "slow", "command": "sleep 0.5", "timeout_s": 0.1}
    waiter = project.traced("waiter", depends_on=["broken"])
    project.manifest(kept, edited_row, user, dropped, failing, waiter, slow, scoring(project, "misread", 1, scores="x"))
    project.run(code=1)
    first = (project.root / "ops/source/manifest/evals.yaml").read_bytes()
    rest = [project.traced("broken"), waiter, slow | {"timeout_s": 60}, scoring(project, "misread", 1)]
    project.manifest(kept, project.traced("new"), scoring(project, "edited", 0.9), user, *rest)

    ledger = project.receipts()
    preview = project.run("-n")
    assert project.receipts() == ledger
    for told in (
        "revision 1: 1 added, 3 to run again, 2 out of date, 1 removed, 2 kept",
        "to run again: broken (the command changed)",
        "to run again: slow (its resources or limits changed)",
        "out of date: edited (the command changed)",
        "out of date: user (producer edited is out of date)",
        "scores read again: misread",
    ):
        assert told in preview

    printed = project.run()
    assert set(project.starts().values()) == {1}
    rows = project.read("eval_harness.json")["rows"]
    assert [row["row_id"] for row in rows] == ["kept", "new", "edited", "user", "broken", "waiter", "slow", "misread"]
    assert {row["outcome"] for row in rows} == {"passed"}
    assert "dropped" not in (project.root / "scores.csv").read_text()
    assert not (project.root / "rows/dropped").exists()
    assert (project.root / "ops/source/manifest/evals.yaml").read_bytes() == first
    assert not project.collection()["complete_baseline"]
    assert advised_redo(printed)["redo"] == "edited,user"

    project.manifest(kept, project.traced("new"), scoring(project, "edited", 0.9), user, dropped, *rest)
    project.run(**advised_redo(printed))
    assert {row_id for row_id, times in project.starts().items() if times != 1} == {"edited", "user"}
    assert project.collection()["complete_baseline"]
    assert project.read("rows/edited/s.json") == {"acc": 0.9}
    assert project.read("rows/dropped/s.json") == {"acc": 0.5}
    assert Run.open(project.root).manifest_data == (project.path / "evals.yaml").read_bytes()

    project.cli("check", project.root, code=0)
    earlier = next(path for path in project.root.glob("ops/attempts/*/rows/edited/s.json") if "0.5" in path.read_text())
    earlier.write_text("{}")
    assert "was changed" in project.cli("check", project.root, code=3).stdout
    (project.root / "ops/revisions/1.json").write_text("{}")
    with pytest.raises(Damaged, match=r"1\.json is missing or was changed"):
        Run.open(project.root)


def test_only_widens_and_never_narrows(project):
    project.manifest(*map(project.traced, "abc"))
    project.run(only="a")
    assert "1 added, 1 kept" in project.run(only="b")
    assert project.collection()["accepted"] == ["a", "b"]
    project.run()
    assert project.starts() == dict.fromkeys("abc", 1)
    assert project.collection()["complete_baseline"]
    assert "revision" not in project.run("-n", only="a")


def test_new_rows_run_the_frozen_code_and_redone_rows_run_todays(project):
    rows = [
        {"id": name, "shell": "cat model.txt; ls {state_dir}; touch {state_dir}/left"} for name in ("a", "b", "late")
    ]
    user = project.traced("user", depends_on=["a"])
    project.manifest(*rows[:2], user)
    project.write("model.txt", "old\n")
    project.commit()
    project.run()
    project.write("model.txt", "fixed\n")
    project.manifest(*rows, user)
    assert "They run the frozen code, not today's (model.txt)" in project.run()

    printed = project.run(redo="a", redo_reason="fix #3")
    assert [project.stdout(name) for name in ("a", "b", "late")] == ["fixed\n", "old\n", "old\n"]
    assert project.collection()["out_of_date"] == {"user": "producer a ran again"}
    assert advised_redo(printed)["redo"] == "user"
    assert not project.collection()["unverified"]
    assert "did not all run the same code" in project.cli("scores", project.root).stdout
    report = (project.root / "eval_harness.md").read_text()
    assert "a ran the code of revision 2" in report
    assert "across a code change (model.txt). Reason: fix" in report

    assert "Nothing to run" in project.run(redo="a", redo_reason="fix #3")
    project.run(redo="a,user", redo_reason="once more")
    assert project.stdout("a") == "fixed\n", "{state_dir} was not emptied"
    assert list(project.read("ops/plan.json")["later_code"]) == ["2"]
    assert project.collection()["complete_baseline"]
    project.cli("check", project.root, code=0)


def test_a_redo_that_changes_nothing_is_a_retry(project):
    flaky = scoring(project, "flaky", 0)
    project.manifest(flaky | {"shell": f"{flaky['shell']}; test -e {project.trace}/go"})
    project.run(code=1)
    project.open_gate()
    assert "go together" in project.run(redo="flaky", code=1)
    project.run(redo="flaky", redo_reason="unlucky")
    assert project.collection()["retried"] == ["flaky"]


def test_live_jobs_are_adopted_and_needless_ones_stopped(project):
    project.site(box={"backend": "local", "max_active": 4})
    project.manifest(*(project.traced(name, "go") for name in ("stays", "changes", "leaves")))
    driver = project.start()
    wait_until(lambda: len(project.starts()) == 3)
    driver.kill()
    driver.wait()
    project.manifest(project.traced("stays", "go", timeout_s=500), project.traced("changes"), project.traced("new"))
    driver = project.start()
    wait_until(lambda: {("end", "changes"), ("end", "new")} <= set(project.events()) or driver.poll() is not None)
    project.open_gate()
    assert driver.wait() == 0, driver.log.read_text()
    assert "stopping 2 jobs" in driver.log.read_text()
    assert project.starts() == {"stays": 1, "changes": 2, "leaves": 1, "new": 1}
    assert ("end", "leaves") not in project.events()
    assert project.collection()["accepted"] == ["stays", "changes", "new"]


def test_a_row_that_changes_inside_a_shared_live_job_runs_in_its_new_form(project):
    project.site(box={"backend": "local", "max_active": 1})
    rows = [project.traced(f"r{number}", "go", expected_s=0.001) for number in range(40)]
    project.manifest(*rows)
    driver = project.start()
    wait_until(project.starts)
    driver.kill()
    driver.wait()
    changed, removed = project.receipts("submit_pending")[0]["row_ids"][1:3]
    kept = [row for row in rows if row["id"] not in (changed, removed)]
    project.manifest(*kept, {"id": changed, "command": "echo new form"})
    driver = project.start()
    wait_until(lambda: project.receipts("revised"))
    project.open_gate()
    assert driver.wait() == 0, driver.log.read_text()
    assert project.stdout(changed) == "new form\n"
    assert set(project.starts().values()) == {1}
    assert len(project.collection()["accepted"]) == 39
    project.cli("check", project.root, code=0)


def test_an_edited_manifest_is_stored_as_its_new_lines():
    draw, lines = random.Random(1), [b"line %d\n" % number for number in range(2000)]
    first = data = b"".join(lines)
    edits = []
    for number in range(50):
        lines.insert(draw.randrange(len(lines)), draw.choice([b"new %d\r\n" % number, b"\xff\r", b"no end", b"\n"]))
        del lines[draw.randrange(len(lines))]
        edits.append(pieces_of(b"".join(lines), data))
        data = b"".join(lines)
        assert edited(first, edits) == data
        assert len(json.dumps(edits[-1], default=repr)) < 200


def test_a_new_row_that_damages_its_finished_producer_is_caught(project):
    producer = {"id": "fit", "shell": "echo 1 > {row_dir}/gains"}
    project.manifest(producer)
    project.run()
    project.manifest(producer, {"id": "vandal", "shell": "echo 2 >> ${fit:gains}"})
    assert "was changed after it was recorded" in project.run(code=1)


def test_a_number_that_repeats_a_new_axis_is_no_score_any_more(project):
    row = {"shell": """echo '{"width": 1, "acc": 0.5}' > {row_dir}/s.json""", "scores": "s.json"}
    project.manifest(row | {"id": "eval-1"})
    project.run()
    assert "width" in project.cli("scores", project.root).stdout
    project.manifest(row | {"id": "eval-{width}", "matrix": {"width": [1]}})
    project.run()
    assert len((project.root / "scores.csv").read_text().splitlines()) == 2
