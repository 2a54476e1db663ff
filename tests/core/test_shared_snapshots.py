"""Finished runs of a large repository store its files once, and no row can reach a shared one."""

import os
import shutil
import stat

import pytest

from evalshard.model import snapshot
from evalshard.model.snapshot import sharing
from evalshard.state.run import Run


def status(project, run, name="src/1.txt"):
    return (project.path / "runs" / run / "ops/source/code" / name).stat()


@pytest.fixture
def large(project):
    for number in range(sharing.LEAST_FILES):
        project.write(f"src/{number}.txt", f"{number}\n")
    project.manifest({"id": "a", "command": "cat src/1.txt"})
    project.commit()
    project.run(run_root="runs/first")
    return project


def test_finished_runs_share_unchanged_files_and_a_run_that_goes_on_has_its_own(large):
    large.write("src/2.txt", "edited\n")
    large.run()
    assert os.path.samestat(status(large, "first"), status(large, "evals"))
    assert not status(large, "evals").st_mode & stat.S_IWUSR
    assert status(large, "evals", "src/2.txt").st_nlink == 1

    writer = {"id": "writer", "shell": "stat -c %A src/1.txt; echo spoiled >> src/1.txt"}
    large.manifest({"id": "a", "command": "cat src/1.txt"}, writer)
    large.run()
    assert large.stdout("writer").startswith("-rw") and list(large.collection()["unverified"]) == ["writer"]
    assert (large.path / "runs/first/ops/source/code/src/1.txt").read_text() == "1\n"
    large.cli("check", "runs/first", code=0)
    shutil.rmtree(large.path / "runs/first")
    large.cli("check", large.root, code=0)


def test_nothing_stays_shared_with_a_run_that_is_woken_meanwhile(large, monkeypatch):
    large.run()
    first, second = Run.open(large.path / "runs/first"), Run.open(large.root)
    snapshot.wake(second.layout)
    share = sharing._share
    monkeypatch.setattr(sharing, "_share", lambda *given: (snapshot.wake(first.layout), share(*given)))
    snapshot.rest(second.layout, second.plan.code)
    assert {path.stat().st_nlink for path in first.layout.snapshot.glob("src/*")} == {1}
