"""Containers that rows and services start. The engine is the real podman, with this machine's /usr for an image.

Containers of plain podman end up below the worker, where a kill reaches them. Those started through its API service
belong to a daemon, as those of Docker do.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace

from evalshard.backends.base import worker_argv
from evalshard.backends.local import backend as local
from evalshard.model.spec import Spec, SpecService
from evalshard.support import files, locks
from evalshard.worker import daemon_clients, slots
from project import wait_until

PORT = slots.slot(slots.PORT)
DOCKER_OPTIONS = "--pull=never --network=host -v /usr:/usr:ro"
SETTINGS = """
[containers]
netns = "host"
default_ulimits = []
default_sysctls = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
tmp_dir = "{0}/tmp"
[network]
network_config_dir = "{0}/network"
"""


class Podman:
    def __init__(self, folder):
        (folder / "containers.conf").write_text(SETTINGS.format(folder))
        (folder / "storage.conf").write_text(
            f'[storage]\ndriver = "vfs"\nrunroot = "{folder}/run"\ngraphroot = "{folder}/graph"\n'
        )
        (folder / "root/usr").mkdir(parents=True)
        for name in ("bin", "lib", "lib64"):
            (folder / "root" / name).symlink_to(f"usr/{name}")
        self.environ = {"CONTAINERS_CONF": f"{folder}/containers.conf", "TMPDIR": str(folder)}
        self.environ["CONTAINERS_STORAGE_CONF"] = f"{folder}/storage.conf"
        self.folder, self.remote = folder, f"podman --url unix://{folder}/socket"
        self.image = f"-v /usr:/usr:ro --rootfs {folder}/root"
        argv = ["podman", "system", "service", "--time=0", f"unix://{folder}/socket"]
        self.daemon = subprocess.Popen(argv, env=os.environ | self.environ)
        wait_until((folder / "socket").exists)

    def ask(self, words):
        return subprocess.check_output(["podman", *words.split()], env=os.environ | self.environ, text=True).split()


@pytest.fixture
def podman(tmp_path_factory):
    if os.geteuid() or not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("needs root, podman and runc")
    started = Podman(tmp_path_factory.mktemp("pod"))
    yield started
    started.ask("rm --all --force --time=0")
    started.daemon.terminate()
    started.daemon.wait()


@pytest.fixture(scope="session")
def docker_programs(tmp_path_factory):
    if not (shutil.which("micromamba") and shutil.which("sudo")):
        pytest.skip("needs micromamba and sudo")
    folder = tmp_path_factory.mktemp("docker") / "programs"
    packages = ["docker-cli", "docker-compose"]
    subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)
    return folder / "bin"


@pytest.fixture
def docker(podman, docker_programs):
    """The variables with which Docker's own programs reach podman's daemon, where there is an image `server`."""
    podman.ask(f"import {shutil.make_archive(podman.folder / 'image', 'tar', podman.folder / 'root')} docker.io/server")
    (podman.folder / "client/cli-plugins").mkdir(parents=True)
    (podman.folder / "client/cli-plugins/docker-compose").symlink_to(docker_programs / "docker-compose")
    return podman.environ | {
        "PATH": f"{docker_programs}:{os.environ['PATH']}",
        "DOCKER": str(docker_programs / "docker"),
        "DOCKER_HOST": f"unix://{podman.folder}/socket",
        "DOCKER_CONFIG": str(podman.folder / "client"),
    }


@pytest.mark.slow
def test_a_rows_containers_are_gone_before_the_next_row_and_no_other_is_touched(worker, podman):
    podman.ask(f"run --detach --name=other {podman.image} sleep 300")
    leaves = f"podman run --detach {podman.image} sleep 300; {podman.remote} container run -d {podman.image} sleep 300"
    keeps = f"podman run --name=exited {podman.image} true"
    worker.run(f"set -e; {leaves}; {keeps}", "podman ps --all --format '{{.Names}}'", environ=podman.environ)
    assert sorted(worker.text("stdout.log", "r1").split()) == ["exited", "other"]
    assert podman.ask("ps --format {{.Names}}") == ["other"]
    assert not list(podman.folder.glob("evalshard-*/*"))


@pytest.mark.slow
@pytest.mark.parametrize("victims", ["lanes and keepers", "all"])
def test_no_container_outlives_a_kill(worker, podman, victims):
    server = f"{podman.remote} run --rm {podman.image} python3 -m http.server --bind 127.0.0.1 {PORT}"
    row = f"while :; do {podman.remote} run --rm {podman.image} sh -c 'echo up; sleep 300'; done"
    worker.prepare(row, services=served("sh", "-c", server))
    process, log = worker.start(**podman.environ), worker.out / "rows/r0/stdout.log"
    wait_until(lambda: log.exists() and log.read_text())
    assert len(podman.ask("ps --quiet")) == 2
    supervisor = psutil.Process(process.pid)
    doomed = [supervisor, *supervisor.children()] if victims == "all" else supervisor.children()
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for each in doomed:
            act(each)
    process.wait()
    wait_until(lambda: not list(podman.folder.glob("evalshard-*/*")))
    assert podman.ask("ps --quiet") == []


def test_a_killed_local_job_keeps_its_lock_until_the_guard_is_done(worker):
    """A script stands in for an engine that is slow to answer."""
    engine, lock = worker.folder / "docker", worker.folder / local.LOCK
    asked, answer = worker.folder / "asked", worker.folder / "answer"
    engine.write_text(f"#!/bin/sh\n[ $1 = run ] || {{ touch {asked}; until [ -e {answer} ]; do sleep 0.02; done; }}\n")
    engine.chmod(0o755)
    worker.prepare("docker run image; touch up; sleep 300")
    argv = worker_argv(sys.executable, str(worker.folder / "worker.zip"), str(worker.folder / "spec.json"))
    with open(locks.try_flock(lock)) as held:
        process = subprocess.Popen(argv, stdin=held, env={"PATH": f"{worker.folder}:{os.environ['PATH']}"})
    wait_until((worker.folder / "up").exists)
    found = local._workers(worker)
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for each in found:
            act(each)
    process.wait()
    wait_until(asked.exists)
    is_locked = locks.is_flocked(lock)
    answer.touch()
    assert (len(found), is_locked) == (2, True)
    wait_until(lambda: not locks.is_flocked(lock))


def test_the_wrapper_passes_on_arguments_variables_and_exit_code(worker):
    """A script stands in for the engine. The row finds it on a PATH of its own."""
    engine = worker.folder / "bin/nerdctl"
    engine.parent.mkdir()
    engine.write_text('#!/bin/sh\n[ "$1" = run ] || exit 0\nprintf "%s|" "$@" "$LD_LIBRARY_PATH"; exit 3\n')
    engine.chmod(0o755)
    path = f"{engine.parent}:{os.environ['PATH']}"
    worker.prepare("LD_LIBRARY_PATH=/own nerdctl run 'a b' ''")
    spec = files.read(worker.folder / "spec.json", Spec)
    rows = (replace(spec.rows[0], env={"PATH": path}),)
    (worker.folder / "spec.json").write_bytes(files.encode(replace(spec, rows=rows)))
    assert (worker.start(PATH=path).wait(), worker.result()["exit_code"]) == (0, 3)
    assert re.fullmatch(r"run\|--label=evalshard=[\w-]+\|a b\|\|/own\|", worker.text("stdout.log"))


@pytest.mark.parametrize(
    "command",
    [
        "docker run LABEL image",
        "docker -D --context run -Hunix://socket --config=x container create LABEL image",
        "docker compose -f run --compatibility run LABEL server",
        "docker-compose -p name run LABEL server",
        "docker compose create",
        "docker compose up",
        "docker exec name run",
        "docker network create name",
        "docker --version",
        "rm docker run",
    ],
)
def test_only_a_command_that_makes_a_container_gets_a_label(command, tmp_path):
    labelled = daemon_clients._labelled(str(tmp_path), [], command.replace(" LABEL", "").split())
    assert re.sub(r"--label=evalshard=\S+", "LABEL", " ".join(labelled)) == command


@pytest.mark.parametrize("words", ["docker", "-E docker", "-nu podman A=1 docker", "--user podman -- docker"])
def test_the_options_of_sudo_are_not_taken_for_its_command(words):
    assert daemon_clients._command_of_sudo(["sudo", *words.split(), "run"]) == len(words.split())


def served(*command):
    health = {"health_url": f"http://127.0.0.1:{PORT}/", "timeout_s": 60}
    return (SpecService(name="llm", is_sidecar=False, command=command, env={}, **health),)


def test_a_service_that_names_its_engine_by_path_is_refused_before_it_starts(worker):
    result = worker.run("true", services=served("echo", "/opt/bin/podman", "run"))
    assert (result["outcome"], "would outlive a killed job" in result["detail"]) == ("blocked", True)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["$DOCKER run --rm {run} server {serve}", "docker compose up"])
def test_a_script_that_starts_a_service_past_the_wrapper_is_refused_and_leaves_nothing(worker, podman, docker, start):
    # Python as a container's first process ignores SIGTERM unless it asks for it.
    serve = f"sh -c 'trap exit TERM; python3 -m http.server --bind 127.0.0.1 {PORT} & wait'"
    script = start.format(run=DOCKER_OPTIONS, serve=serve)
    result = worker.run("true", services=served("sh", "-c", script), environ=docker)
    assert (result["outcome"], "would outlive a killed job" in result["detail"]) == ("blocked", True)
    assert podman.ask("ps --quiet") == []


@pytest.mark.slow
def test_containers_of_docker_compose_its_sdk_and_sudo_end_with_their_row(worker, podman, docker):
    service = {"image": "server", "network_mode": "host", "volumes": ["/usr:/usr:ro"], "command": "sleep 300"}
    (worker.folder / "compose.yaml").write_text(json.dumps({"services": {"server": service}}))
    options = "detach=True, network_mode='host', volumes=['/usr:/usr:ro'], labels={'own': 'kept'}"
    starts = [
        f"docker run --detach {DOCKER_OPTIONS} server sleep 300",
        "docker compose run --detach server",
        f"{sys.executable} -c \"import docker; docker.from_env().containers.run('server', 'sleep 300', {options})\"",
        f"sudo -n {podman.remote} run --detach {podman.image} sleep 300",
    ]
    worker.run(*(f"{start} >&2 && podman ps --quiet | wc -l" for start in starts), environ=docker)
    assert [worker.text("stdout.log", f"r{n}") for n in range(4)] == ["1\n"] * 4
    assert podman.ask("ps --quiet") == []


@pytest.mark.slow
def test_the_next_job_removes_a_container_whose_guard_was_killed_too(worker, podman, tmp_path_factory):
    worker.prepare(f"{podman.remote} run --detach {podman.image} sleep 300; touch up; sleep 300")
    process = worker.start(**podman.environ)
    wait_until((worker.folder / "up").exists)
    (folder,) = podman.folder.glob("evalshard-*/*")
    guards = [each for each in psutil.process_iter(["cmdline"]) if str(folder) in (each.info["cmdline"] or ())]
    following = type(worker)(tmp_path_factory.mktemp("beside"))
    following.run("podman ps --quiet | wc -l", environ=podman.environ)
    assert following.text("stdout.log") == "1\n"
    supervisor = psutil.Process(process.pid)
    doomed = [*guards, supervisor, *supervisor.children()]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for each in doomed:
            act(each)
    process.wait()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in doomed))
    assert len(podman.ask("ps --quiet")) == 1
    following = type(worker)(tmp_path_factory.mktemp("next"))
    following.run("podman ps --quiet | wc -l", environ=podman.environ)
    assert following.text("stdout.log") == "0\n" and not folder.exists()
