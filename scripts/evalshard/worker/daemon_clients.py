"""How to label, find and end what `docker`, `podman`, `nerdctl` and `srun` start. daemon_guard.py says when."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from .daemon_guard import ENGINES, IN_SERVICE, NOTES, SUFFIX, remove_folder
from .processes import find_program

PATIENCE_S, LOOK_S = 60.0, 0.1
# The variables that choose which daemon a client talks to.
_CHOOSES_DAEMON = re.compile(
    r"DOCKER_(HOST|CONTEXT|CONFIG|CERT_PATH|TLS_VERIFY)|CONTAINER_(HOST|CONNECTION)|CONTAINERS_\w*CONF\w*"
    r"|CONTAINERD_(ADDRESS|NAMESPACE)|XDG_(RUNTIME_DIR|CONFIG_HOME|DATA_HOME)|HOME|PATH|SLURM_(CONF|JOB_ID)"
)
# The options of the engines themselves, and of Compose, that take no value.
_SWITCHES: tuple[str, ...] = ("-D", "--debug", "--debug-full", "--tls", "--tlsverify", "-r", "--remote", "--syslog")
_SWITCHES += ("--all-resources", "--compatibility", "--dry-run", "--verbose", "--no-ansi")
# Without this, `compose run` also starts the services under `depends_on`, which get no label.
_ALONE = "--no-deps"
_SUDO_TAKES_NEXT = re.compile(r"-[A-Za-z]*[CDghpRrTtUu]|--(close-from|chdir|group|host|prompt|chroot|user|role|type)")


class Call(NamedTuple):
    """What is needed to reach the daemon of one call again."""

    # The client, with the options that stood before its verb.
    client: list[str]
    variables: dict[str, str]
    # For `srun` within a SLURM job, its process ID. A step cannot be given a label, but SLURM records this.
    pid: int = 0


def _label(notes: str) -> str:
    return "evalshard=" + "-".join(notes[: -len(SUFFIX)].split("/")[-2:])


def wrap(folder: str, name: str, libraries: str, *arguments: str) -> None:
    """Become the real client, after noting the call if it starts something. `libraries` is its LD_LIBRARY_PATH."""
    os.environ["LD_LIBRARY_PATH"] = libraries
    if not libraries:
        del os.environ["LD_LIBRARY_PATH"]
    os.environ["PATH"] = _path_without(folder)
    if not (program := os.fsdecode(find_program(name.encode(), os.environb))):
        print(f"{name}: command not found", file=sys.stderr)
        sys.exit(127)
    argv = [name, *arguments]
    if name == "srun" and "SLURM_JOB_ID" in os.environ:
        _note(folder, [name], os.getpid())
    elif name == "srun":
        argv.insert(1, f"--comment={_note(folder, [name])}")
    elif (first := _command_of_sudo(argv) if name == "sudo" else 0) < len(argv):
        argv[first:] = _labelled(folder, [program, *argv[1:first]] if first else [], argv[first:])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the client would inherit that.
    os.execv(program, argv)


def _note(folder: str, client: list[str], pid: int = 0) -> str:
    """Note a call, and return the label for what it starts."""
    notes = os.environ.get(NOTES) or f"{folder}/job{SUFFIX}"
    variables = {key: value for key, value in os.environ.items() if _CHOOSES_DAEMON.fullmatch(key)}
    variables["PATH"] = _path_without(folder)
    with open(notes, "ab", buffering=0) as file:
        file.write(json.dumps(Call(client, variables, pid)).encode() + b"\n")
    return _label(notes)


def _path_without(folder: str) -> str:
    return ":".join(each for each in os.environ.get("PATH", os.defpath).split(":") if each != folder)


def print_label(folder: str, address: str) -> None:
    """For a program that is about to create a container through Docker's API. An empty `address` is the usual one."""
    print(_note(folder, ["docker", *([f"--host={address}"] if address else [])]))


def _labelled(folder: str, sudo: list[str], argv: list[str]) -> list[str]:
    """The command with our label, if it is an engine's that makes a container. `sudo` is what stands before it."""
    name = os.path.basename(argv[0])
    if name not in (*ENGINES, "docker-compose"):
        return argv
    first = verb = _next_word(argv, 0)
    client = ["docker"] if name == "docker-compose" else argv[:first]
    is_compose = name == "docker-compose" or argv[first : first + 1] == ["compose"]
    if name != "docker-compose" and argv[first : first + 1] in (["container"], ["compose"]):
        verb = _next_word(argv, first)
    action = "".join(argv[verb : verb + 1])
    starts_others = action in ("up", "start") or (action == "run" and _ALONE not in argv)
    if is_compose and starts_others and IN_SERVICE in os.environ:
        sys.exit(f"Compose's containers would outlive a killed job; use `compose run {_ALONE} --service-ports`")
    if action == "run" or (action == "create" and not is_compose):
        return [*argv[: verb + 1], f"--label={_note(folder, sudo + client)}", *argv[verb + 1 :]]
    return argv


def _next_word(argv: Sequence[str], after: int) -> int:
    """The position of the next word that is neither an option nor an option's value."""
    at = after + 1
    while at < len(argv) and argv[at].startswith("-"):
        takes_next = "=" not in argv[at] and argv[at] not in _SWITCHES and (argv[at][:2] == "--" or len(argv[at]) == 2)
        at += 2 if takes_next else 1
    return at


def _command_of_sudo(argv: Sequence[str]) -> int:
    """The position of the program that `sudo` is to run."""
    at = 1
    while at < len(argv) and (argv[at].startswith("-") or "=" in argv[at]):
        at += 2 if _SUDO_TAKES_NEXT.fullmatch(argv[at]) else 1
    return at


def end_job(folder: str) -> None:
    """End what any call of the job has left running, and remove the wrappers."""
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.endswith(SUFFIX):
                end_noted(f"{folder}/{name}")
        remove_folder(folder)


def end_noted(notes: str) -> None:
    """End what the calls in this file have left running, and wait until that is gone."""
    with open(notes, "rb") as file:
        calls = [Call(*json.loads(line)) for line in set(file) if line.endswith(b"\n")]
    pids = {call.pid for call in calls}
    # Ask each daemon once, however often it was called.
    for call in {repr((call.client, call.variables)): call for call in calls}.values():
        deadline = time.monotonic() + PATIENCE_S
        try:
            while _end_running(call, _label(notes), pids):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it is still there after {PATIENCE_S:g} s")
                time.sleep(LOOK_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(f"evalshard: cannot end what {call.client[0]} may have started: {error}", file=sys.stderr, flush=True)


def _end_running(call: Call, label: str, pids: set[int]) -> bool:
    """Tell the daemon to end what is running under the label. Returns whether there was any."""
    if call.client != ["srun"]:
        # A container that has exited is left alone, since its user may want its files.
        found = _ask(call, *call.client, "ps", "--quiet", f"--filter=label={label}").split()
        # Podman's `rm --force` alone would first wait ten seconds for a SIGTERM to work.
        endings = [[*call.client, "kill"], [*call.client, "rm", "--force"]]
    elif call.pid:
        steps = _ask(call, "scontrol", "--oneliner", "show", "step", call.variables["SLURM_JOB_ID"])
        started_by = re.findall(r"^StepId=(\S+) .* State=(?:RUNNING|SUSPENDED) .* SrunHost:Pid=\S*:(\d+)", steps, re.M)
        found, endings = [step for step, pid in started_by if int(pid) in pids], [["scancel", "--signal=KILL"]]
    else:
        jobs = _ask(call, "squeue", "--me", "--all", "--noheader", "--states=PD,CF,R,S", "--format=%i %k")
        found, endings = re.findall(rf"^(\d+) {re.escape(label)}$", jobs, re.M), [["scancel"]]
    for argv in endings if found else ():
        with contextlib.suppress(ChildProcessError):  # It may have just ended by itself. The next look tells.
            _ask(call, *argv, *found)
    return bool(found)


def _ask(call: Call, *argv: str) -> str:
    # Leave out the user's defaults for squeue and scancel, which would hide jobs or ask for confirmation.
    inherited = (name for name in os.environ if not name.startswith(("SQUEUE_", "SCANCEL_")))
    environ = {name: os.environ[name] for name in inherited if not _CHOOSES_DAEMON.fullmatch(name)}
    environ.update(call.variables)
    done = subprocess.run(argv, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_S)
    if done.returncode:
        raise ChildProcessError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.stdout.decode(errors="replace")
