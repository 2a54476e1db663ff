"""After the usual mistakes, the message names the cause, and its commands work as they are pasted."""

import os
import shutil
from fnmatch import fnmatchcase

import pytest

from docs import run_blocks
from evalshard import cli
from evalshard.driver import advice
from project import wait_until


def commands(output):
    return [line.strip() for line in output.splitlines() if line.startswith(("  evalshard ", "  snakemake "))]


@pytest.mark.slow
def test_a_failed_run_says_how_to_read_retry_and_fix_its_rows(project):
    project.write("work.sh", "echo broken; exit 1")
    project.manifest(project.traced("good"), {"id": "bad", "command": "sh work.sh"}, project.traced("other"))
    project.commit()
    read, retry, fix = commands(project.run(code=1, only="good,bad"))
    assert "broken" in run_blocks(project, read)
    project.write("work.sh", "true")
    assert "A required row failed" in run_blocks(project, f"! ({retry})")
    assert project.result("bad")["attempt"] == 2
    assert "Every required row passed" in run_blocks(project, fix)
    assert project.starts() == {"good": 1}
    assert "Nothing to run" in run_blocks(project, fix)


def test_the_finished_rows_of_a_run_that_is_going_are_reused(project):
    project.site(box={"backend": "local", "max_active": 1})
    weights = project.write("weights.bin", "1")
    rows = [project.traced(f"r{number}", expected_s=0.001) for number in range(40)]
    for row in rows:
        # The fourth row to start waits, in a job whose first rows have finished.
        waits = f'[ "$(grep -c start "$1/log")" != 3 ] || set -- "$1" go; {row["command"][2]}'
        row["command"] = [*row["command"][:2], waits, *row["command"][3:], str(weights)]
    project.manifest(*rows)
    project.start()
    wait_until(lambda: len(project.starts()) == 4)
    finished = [row_id for event, row_id in project.events() if event == "end"]
    printed = project.run(run_root="runs/b", reuse="runs/evals")
    assert "may still be running" in printed and "reusing 3 rows" in printed
    assert not project.receipts("collected")
    assert [project.starts()[row_id] for row_id in finished] == [1, 1, 1]
    project.cli("check", "runs/b", code=0)


def test_a_row_is_not_reused_if_a_data_file_that_it_names_was_edited(project):
    data = project.write("my data.txt", "0.5")
    project.manifest({"id": "a", "command": ["cp", "my data.txt", "copy.txt"]})
    project.run()
    project.write("older.txt", "0.9").rename(data)
    os.utime(data, (0, 0))
    printed = project.run("-n", run_root="runs/b", reuse="runs/evals", reuse_reason="no excuse")
    assert "Not reused: a (input my data.txt changed)" in printed and "reusing 0 rows" in printed


def test_unfinished_rows_follow_the_site_to_its_first_pool(project):
    project.manifest(project.traced("done"), project.traced("open", secrets=["NEEDED"]))
    project.run(code=1)
    project.site(cluster={"backend": "local"}, local={"backend": "local"})
    project.env["NEEDED"] = "1"
    project.run()
    sent = {each["row_ids"][0]: each["pool"] for each in project.receipts("submit_pending")}
    assert sent == {"done": "local", "open": "cluster"}


def test_a_key_in_a_dotenv_file_is_neither_copied_nor_printed_nor_kept(project):
    key = "sk-madeup-0123456789"
    project.write(".gitignore", ".snakemake")
    project.manifest(
        {"id": "prints", "command": "cat .env"},
        {"id": "keeps", "shell": "cp .env {row_dir}/llama-3-8b-instruct"},
    )
    project.commit()
    lines = ["\ufeffMODEL_KEY=llama-3-8b-instruct", f'export ACME_API_KEY = "{key}"  # mine', "OTHER_KEY=your-key-here"]
    project.write(".env", "\r\n".join(lines))
    project.run(code=1)
    assert '"[masked ACME_API_KEY in .env]"' in project.stdout("prints")
    assert "your-key-here" in project.stdout("prints")
    assert {each["variable"] for each in project.collection()["problems"]} == {"ACME_API_KEY in .env"}
    assert project.collection()["accepted"] == ["prints"]


def test_a_run_folder_that_is_deleted_under_the_driver_is_named_with_its_jobs(project):
    project.manifest(project.traced("held", "go"))
    driver = project.start()
    wait_until(lambda: project.starts() and project.receipts("submitted"))
    job_id = project.receipts("submitted")[0]["task_id"]
    project.root.rename(project.path / "gone")
    shutil.rmtree(project.path / "gone", ignore_errors=True)
    assert driver.wait(120) == 1
    project.open_gate()
    assert "runs/evals was deleted or moved" in driver.log.read_text()
    assert f"pool local: {job_id}" in driver.log.read_text()


def test_a_second_config_option_is_refused_since_it_would_drop_the_first(project):
    assert "would ignore run_root=runs/a" in project.run("--config", "run_root=runs/a", only="random-1", code=1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "evals.yaml"], "snakemake --profile"),
        (["--version"], "0."),
        (["status", "runs"], "runs is not a run folder: it has no ops/plan.json; did you mean `runs/b`"),
        (["check", "b"], "b does not exist; the choices are runs/b"),
    ],
)
def test_a_slip_on_the_command_line_is_answered(tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/b/ops").mkdir(parents=True)
    (tmp_path / "runs/b/ops/plan.json").touch()
    with pytest.raises(SystemExit):
        cli.main(words)
    assert said in "".join(capsys.readouterr())


@pytest.mark.parametrize(("failed", "other"), [("qwen2-{}", "qwen-base"), ("t{}", "train"), ("a-{}", "a-1x")])
def test_the_redo_that_is_advised_names_no_other_row(failed, other):
    row_ids = [failed.format(number) for number in range(1, 12)]
    globs = advice._globs(row_ids, [*row_ids, other])
    assert [each for each in (*row_ids, other) if any(fnmatchcase(each, glob) for glob in globs)] == row_ids
