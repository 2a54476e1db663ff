"""Stages a real run's inputs on a disk, and runs the job's own command against them."""

import json
import os
import subprocess
import sys

import pytest

from evalshard.backends.base import Context
from evalshard.backends.pool import Pool
from evalshard.backends.transport.bundles import Bundle
from evalshard.backends.transport.disk import DiskTransport
from evalshard.backends.transport.juicefs import JuiceFSTransport, MountedVolume
from evalshard.backends.transport.staging import BootstrapSpec, Stager, output_prefix
from evalshard.lifecycle.jobs import make_spec
from evalshard.manifest.rows import Row
from evalshard.model.config import Config
from evalshard.state.run import Run
from evalshard.support.errors import UserError


def store_in(mount, *, packed):
    """A store of archives, or one of files that are ready to be mounted."""
    return JuiceFSTransport(MountedVolume(mount), "store") if packed else DiskTransport(mount, "store")


def start(staged_inputs, order):
    return subprocess.run(staged_inputs.argv(sys.executable, order), capture_output=True, text=True, timeout=100)


def assert_it_ran(folder):
    *read, listed = (folder / "rows/use/stdout.log").read_text().splitlines()
    assert read == ["42", "weights", "scene", "tool"]
    assert {"tool.sh", "config"} <= set(listed.split())
    assert not {"private.txt", "profiles", "evals.yaml", "runs"} & set(listed.split())
    assert json.loads((folder / "marker.json").read_text())["status"] == "succeeded"


def test_a_job_runs_on_inputs_that_are_in_place(prepare, tmp_path):
    disk = DiskTransport(tmp_path, "store")
    _, staged_inputs = prepare(tmp_path / "store/staged", tmp_path / "store/runs/a")
    disk.stage(staged_inputs.bundles)
    assert not disk.has_output("runs/a")
    done = start(staged_inputs, BootstrapSpec())
    assert done.returncode == 0, done.stderr
    disk.download("runs/a", tmp_path / "attempt")
    assert_it_ran(tmp_path / "attempt")


def test_a_store_that_is_no_longer_mounted_is_not_taken_for_an_empty_one(tmp_path):
    with pytest.raises(UserError, match="mount the storage"):
        DiskTransport(tmp_path, "store").download("runs/a", tmp_path / "attempt")


def test_a_job_unpacks_archives_and_returns_one(prepare, tmp_path):
    disk = store_in(tmp_path, packed=True)
    spec, staged_inputs = prepare(tmp_path / "node/inputs", tmp_path / "node/out")
    disk.stage(staged_inputs.bundles)
    disk.reserve(prefix := output_prefix(spec))
    links = {str(tmp_path / "node/elsewhere/code"): spec.cwd}
    done = start(
        staged_inputs,
        BootstrapSpec(source=str(tmp_path / "store/staged"), send=str(tmp_path / "store" / prefix), links=links),
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "node/elsewhere/code/tool.sh").exists()
    disk.download(prefix, tmp_path / "attempt")
    assert_it_ran(tmp_path / "attempt")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "old"), [("worker", b"worker/lane"), ("code", b"echo tool"), ("output", b"42\n"), ("config", b"remote")]
)
def test_a_damaged_copy_stops_the_job_before_any_row(prepare, tmp_path, packed, kind, old):
    disk = store_in(tmp_path, packed=packed)
    _, staged_inputs = prepare(tmp_path / "node" if packed else tmp_path / "store/staged", tmp_path / "out")
    disk.stage(staged_inputs.bundles)
    for path in (tmp_path / "store/staged" / kind).rglob("*"):
        if path.is_file() and not path.is_symlink():
            path.write_bytes(path.read_bytes().replace(old, b"#" + old[1:]))
    done = start(staged_inputs, BootstrapSpec(source=str(tmp_path / "store/staged") if packed else ""))
    assert done.returncode == 78
    assert f"the staged copy {kind}/by-sha256/" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("packed", [False, True])
def test_only_an_absent_marker_causes_an_upload(tmp_path, packed):
    bundle = Bundle.of("asset", {"a": b"content"})
    store_in(tmp_path, packed=packed).stage([bundle])
    (marker,) = (tmp_path / "store/staged" / bundle.key).glob("*.sha256")
    copy = marker.parent / ("data.tar" if packed else "data/a")
    good = copy.read_bytes()
    copy.write_text("damaged")
    store_in(tmp_path, packed=packed).stage([bundle])
    assert copy.read_text() == "damaged"
    marker.unlink()
    store_in(tmp_path, packed=packed).stage([bundle])
    assert copy.read_bytes() == good


@pytest.mark.parametrize("packed", [False, True])
def test_a_file_that_changed_is_never_staged_under_its_old_digest(tmp_path, packed):
    (tmp_path / "a").write_text("before")
    bundle = Bundle.of("asset", {"": tmp_path / "a"})
    (tmp_path / "a").write_text("after")
    disk = store_in(tmp_path, packed=packed)
    with pytest.raises(UserError, match="changed before they could be staged"):
        disk.stage([bundle])
    assert disk.missing([bundle.key]) == [bundle.key]


def test_a_script_made_executable_is_staged_anew(tmp_path):
    (tmp_path / "a").write_text("echo")
    before = Bundle.of("code", {"a": tmp_path / "a"}).key
    (tmp_path / "a").chmod(0o755)
    assert Bundle.of("code", {"a": tmp_path / "a"}).key != before


def test_what_a_killed_worker_left_is_sent_by_the_container_beside_it(prepare, tmp_path):
    disk = DiskTransport(tmp_path, "store")
    disk.reserve("runs/a")
    # The row kills the whole job, as running out of memory does.
    _, staged_inputs = prepare(
        tmp_path / "store/staged", tmp_path / "out", 'echo so far > $EVALSHARD_ROW_DIR/a; kill -9 -$(cat "$GROUP_FILE")'
    )
    disk.stage(staged_inputs.bundles)
    order = {"send": str(tmp_path / "store/runs/a"), "guard": str(tmp_path / "guard")}
    with subprocess.Popen(staged_inputs.argv(sys.executable, BootstrapSpec(run=False, **order))) as rescuer:
        note_group = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', tmp_path / "pid"]
        worker = subprocess.run(
            [*note_group, *staged_inputs.argv(sys.executable, BootstrapSpec(**order))],
            start_new_session=True,
            env=os.environ | {"GROUP_FILE": str(tmp_path / "pid")},
        )
    assert (worker.returncode, rescuer.returncode) == (-9, 0)
    store_in(tmp_path, packed=True).download("runs/a", tmp_path / "attempt")
    assert (tmp_path / "attempt/rows/use/a").read_text() == "so far\n"
    assert not (tmp_path / "attempt/marker.json").exists()


def test_an_ignored_path_in_a_command_is_pointed_out(frozen):
    run = Run.open(frozen.root)
    stager = Stager(Context("remote", run.layout, run.plan, lambda: None), "/inputs")
    row = Row(id="a", argv=("./tool.sh", "--in=./private.txt", "data/weights.bin"))
    assert stager.unstaged_paths([row]) == ["private.txt"]


@pytest.mark.parametrize("folder", ["${prep:ds}", "${pre*:ds}"])
def test_readers_that_share_a_job_do_not_see_each_others_caches(project, tmp_path, folder):
    reader = {"id": "r{n}", "matrix": {"n": [1, 2]}, "shell": f"touch {folder}/cache-{{n}}; ls {folder}"}
    project.manifest({"id": "prep", "shell": "mkdir {row_dir}/ds; touch {row_dir}/ds/data"}, reader)
    project.run()
    run, disk = Run.open(project.root), store_in(tmp_path, packed=True)
    stager = Stager(Context("remote", run.layout, run.plan, lambda: None), str(tmp_path / "node/inputs"))
    shard, inputs = run.shards[run.shard_of["r1"]], {"${prep:ds}": str(run.layout.rows / "prep/ds")}
    spec = make_spec(run, Config(manifest=""), shard, ["r1", "r2"], Pool(backend="remote"), inputs)
    staged_inputs = stager.staged_inputs(stager.adapt(spec, str(tmp_path / "node/out")))
    disk.stage(staged_inputs.bundles)
    assert start(staged_inputs, BootstrapSpec(source=str(tmp_path / "store/staged"))).returncode == 0
    listed = [(tmp_path / f"node/out/rows/r{n}/stdout.log").read_text() for n in (1, 2)]
    assert listed == ["cache-1\ndata\n", "cache-2\ndata\n"]
