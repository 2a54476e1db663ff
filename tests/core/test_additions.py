"""What others add to assets and results is listed, and key files in assets stay at home."""

import errno
import os

import pytest

from evalshard.backends.base import Context
from evalshard.backends.transport.bundles import Bundle
from evalshard.backends.transport.staging import Stager
from evalshard.lifecycle.views import views_of
from evalshard.state.run import Run
from evalshard.support.errors import UserError
from evalshard.worker.views import Views

KEY = "hub-0123456789abcdef"


def test_additions_are_listed_and_an_overwritten_output_names_the_remedy(project, tmp_path):
    project.write("data/items.txt", "one")
    project.write("config/config.yaml", {"manifest": "evals.yaml", "assets": ["data"]})
    project.write("add.sh", "touch data/index.cache runs/evals/rows/a/.synced; mkdir runs/evals/rows/.stfolder")
    project.manifest({"id": "a", "command": "true"}, {"id": "b", "shell": "sh add.sh; : ${a:stdout.log}"})
    project.run()
    report = (project.root / "eval_harness.md").read_text()
    assert all(name in report for name in ("data/index.cache", "rows/a/.synced", "rows/.stfolder"))
    assert project.collection()["complete_baseline"]

    output = project.write("../results.json", "old").resolve()
    project.manifest({"id": "a", "command": ["cp", "add.sh", str(output)]})
    printed = project.run(run_root="runs/second", code=None)
    assert f"input {output} changed" in printed and "`inputs.ignore`" in printed


def test_key_files_in_an_asset_are_masked_and_never_staged(project):
    for name in ("model/weights", "model/sub/.env", "model/.envs/prod", "keys/prod.env"):
        project.write(f"../{name}", f"HUB_TOKEN={KEY}\n" if name == "model/sub/.env" else "x")
    (project.path.parent / "model/settings").symlink_to("sub/.env")
    assets = {"model": "../model", "keys": "../keys/prod.env"}
    project.write("config/config.yaml", {"manifest": "evals.yaml", "assets": assets})
    project.manifest({"id": "a", "command": "cat ../model/sub/.env"})
    project.run()
    assert "masked" in project.stdout("a") and not project.files_holding(KEY)
    run = Run.open(project.root)
    stager = Stager(Context("remote", run.layout, run.plan, lambda: None), "/staged")
    sent = stager.asset("model")
    assert (list(sent.members), sent.digest) == (["weights"], Bundle.of("asset", sent.members).digest)
    with pytest.raises(UserError, match="is a key file"):
        stager.asset("keys")


@pytest.mark.parametrize(
    "folder", ["${prep:ds}", '"$(dirname "${prep:ds/data}")"', "${pre*:ds}", '"$(cat ${@pre*:ds})"']
)
def test_readers_see_no_cache_of_another_that_runs_at_the_same_time_or_in_the_same_job(project, folder):
    project.site(box={"backend": "local", "cpus": 2})
    meet = f"touch {project.trace}/{{n}}; until [ $(ls {project.trace} | wc -l) -ge 2 ]; do sleep 0.02; done"
    script = f"[ {{n}} -gt 7 ] || touch {folder}/cache-{{n}}; {meet}; ls {folder}; ln -s {folder} {{row_dir}}/read"
    project.manifest(
        {"id": "prep", "shell": "mkdir {row_dir}/ds; echo x > {row_dir}/ds/data; cd {row_dir}; touch $(seq 1001)"},
        {
            "id": "r{n}",
            "matrix": {"n": {"range": [0, 12]}},
            "shell": script,
            "expected_s": 0.001,
            "timeout_s": 60,
            "inputs": {"ignore": [str(project.trace)]},
        },
    )
    project.run()
    assert [project.stdout(f"r{n}") for n in range(12)] == [f"cache-{n}\n" * (n <= 7) + "data\n" for n in range(12)]
    assert max(len(each["row_ids"]) for each in project.receipts("submit_pending")) > 1
    assert (project.root / "rows/r0/read/data").read_text() == "x\n"
    assert project.collection()["complete_baseline"] and not list(project.root.rglob("cache-*"))
    assert not list(project.root.glob("ops/views/*/own/*/* spare"))


def test_a_row_on_several_nodes_is_given_a_view_too(project):
    reader = {"id": "r{n}", "matrix": {"n": [1, 2]}, "command": "ls ${prep:stdout.log}", "optional": True}
    project.manifest({"id": "prep", "command": "true"}, reader | {"resources": {"nodes": 2}})
    project.run()
    run = Run.open(project.root)
    folder = run.row_dir("prep").absolute()
    assert list(views_of(run, run.rows["r1"], {"${prep:stdout.log}": f"{folder}/stdout.log"}, "s02.1")) == [str(folder)]


def refuse(*_, **__):
    raise OSError(errno.EPERM, "no links")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows/prep/ds").mkdir(parents=True)
    (tmp_path / "rows/prep/ds/data").write_text("x")
    return tmp_path / "rows/prep"


def test_without_hard_links_a_view_is_made_of_symbolic_ones(folder, tmp_path, monkeypatch):
    view, values = tmp_path / "views/prep", {"${prep:ds}": f"{folder}/ds"}
    monkeypatch.setattr(os, "link", refuse)
    Views(None).make({str(folder): str(view)}, values)
    assert values == {"${prep:ds}": f"{view}/ds"} and (view / "ds/data").samefile(folder / "ds/data")
    (view / "ds/cache").touch()
    assert os.listdir(folder / "ds") == ["data"]


def test_without_any_links_each_reader_gets_a_fresh_copy(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    views = Views(None)
    for reader, writes in (("r1", "data"), ("r2", "cache"), ("r3", "data")):
        view, values = tmp_path / "views" / reader / "prep", {"${prep:ds}": f"{folder}/ds"}
        views.make({str(folder): str(view)}, values)
        assert values == {"${prep:ds}": f"{view}/ds"}
        assert {path.name: path.read_text() for path in (view / "ds").iterdir()} == {"data": "x"}
        (view / "ds" / writes).write_text(reader)
        views.remove({str(folder): str(view)})
    assert {path.name: path.read_text() for path in (folder / "ds").iterdir()} == {"data": "x"}


def test_a_row_whose_view_cannot_be_made_is_blocked(folder, worker):
    (worker.folder / "views").touch()
    result = worker.run("true", views={str(folder): str(worker.folder / "views/prep")})
    assert result["outcome"] == "blocked" and f"its own view of {folder}: File exists" in result["detail"]


def test_a_read_only_producer_needs_no_view(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    values = {"${prep:ds}": f"{folder}/ds"}
    assert not Views(None).make({str(folder): str(tmp_path / "views/prep")}, values)
    assert values == {"${prep:ds}": f"{folder}/ds"}
