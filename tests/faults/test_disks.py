"""Real full and read-only file systems, mounted in a namespace of the test's own."""

import subprocess

import pytest

from project import BIN

pytestmark = pytest.mark.slow
RUN = "snakemake --profile profiles/local"


def in_namespace(project, script):
    (project.path / "runs").mkdir(exist_ok=True)
    argv = ["unshare", "--map-root-user", "--mount", "bash", "-c", script]
    done = subprocess.run(argv, cwd=project.path, env=project.env, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("size", ["16k", "64k", "128k", "200k", "260k"])
def test_a_full_disk_is_named_and_the_run_carries_on_once_there_is_room(project, size):
    project.manifest(
        project.traced("r{n}", matrix={"n": {"range": [0, 6]}}), {"id": "loud", "command": "head -c 150000 /dev/zero"}
    )
    output = in_namespace(
        project,
        f"mount -t tmpfs -o size={size} none runs && ! {RUN} && echo ROOM >&2 && mount -o remount,size=64m runs "
        f"&& {RUN} && {BIN}/evalshard check runs/evals && cp -r runs ../kept",
    )
    assert "No space left on device" in output.partition("ROOM")[0]
    for journal in (project.path.parent / "kept").glob("evals/ops/attempts/*/rows/r*/row_result.json"):
        assert len(list(journal.parents[3].glob(f"*/rows/{journal.parent.name}/row_result.json"))) == 1
    assert len(project.starts()) == 6


def test_a_read_only_run_root_can_be_looked_at_and_is_named_on_resume(project):
    project.run()
    look = " && ".join(
        f"{BIN}/evalshard {words}" for words in ("check runs/evals", "status runs/evals", "logs runs/evals random-1")
    )
    output = in_namespace(project, f"mount --bind -o ro runs runs && {look} && ! {RUN}")
    assert "runs/evals/ops/driver.lock: Read-only file system" in output
