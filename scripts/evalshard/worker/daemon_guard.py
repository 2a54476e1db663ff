"""Ends the containers and SLURM steps that a row or service has had a daemon start, even if the worker is killed.

They are no descendants of ours, so killing a process tree misses them. Instead each client program gets a wrapper that
comes first on the PATH. It labels what it starts, and notes how to find that again (daemon_clients.py).
"""

from __future__ import annotations

import _socket  # Importing `socket` would add several milliseconds to the start of every job.
import contextlib
import fcntl
import json
import os
import stat
import sys
from collections.abc import Iterator

from . import evidence, slots
from .processes import find_program

ENGINES = ("docker", "podman", "nerdctl")
CLIENTS = (*ENGINES, "docker-compose", "srun")
# Set for a service's processes. The wrappers then refuse what they could not end again.
IN_SERVICE = "EVALSHARD_IN_SERVICE"
# The file in which the wrappers note their calls. Each lane and keeper has its own, beside the wrappers.
NOTES = "EVALSHARD_DAEMON_NOTES"
SUFFIX = ".notes"
LABELLER = "EVALSHARD_CONTAINER_LABELLER"
_NO_PROGRAMS = getattr(os, "ST_NOEXEC", 0)
_CALL = "import sys; sys.path.append(sys.argv[1]); from worker.daemon_clients import {0}; {0}(*sys.argv[2:])"
# The guard's standard input is a socket to the worker. It gets a line if the job ends in good order.
_GUARD = "trap '' TERM INT HUP USR1 USR2; read -r _ || exec \"$@\""


def _command(function: str, *arguments: str) -> list[str]:
    """The command that calls a function of daemon_clients.py."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-I", "-S", "-c", _CALL.format(function), package, *arguments]


@contextlib.contextmanager
def guarding(home: str) -> Iterator[None]:
    """Wrap the clients that are installed. Enter this before the process adopts orphans, or the guard would be one."""
    for name in (NOTES, LABELLER, IN_SERVICE):
        os.environ.pop(name, None)
    installed = [name for name in CLIENTS if find_program(name.encode(), os.environb)]
    if not installed:
        yield
        return
    if any(each in installed for each in ENGINES) and find_program(b"sudo", os.environb):
        installed.append("sudo")  # It would look for the engine on a PATH of its own.
    # The attempt's folder comes last, since it is often on a slow shared disk.
    parent = next(filter(None, map(_own_folder_in, (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp"))), "")
    if parent:
        _end_abandoned(parent)
    folder = f"{parent or home}/evalshard-{os.urandom(8).hex()}"
    os.mkdir(folder, 0o700)
    _lock(held := os.open(folder, os.O_RDONLY))
    guard = _start_guard(folder, held)
    for name in installed:
        evidence.write_atomic(f"{folder}/{name}", os.fsencode(_wrapper(folder, name)), mode=0o700)
    if "docker" in installed:
        # startup/sitecustomize.py calls this for the containers of Docker's SDK for Python.
        os.environ[LABELLER] = json.dumps(_command("print_label", folder))
    os.environ.update({NOTES: f"{folder}/job{SUFFIX}", "PATH": f"{folder}:{os.environ.get('PATH', os.defpath)}"})
    yield
    with contextlib.suppress(OSError):
        if any(name.endswith(SUFFIX) for name in os.listdir(folder)):
            guard.shutdown(_socket.SHUT_WR)  # A lane or keeper was killed, and has left the work to the guard.
        else:
            remove_folder(folder)
            guard.send(b"\n")
        guard.recv(1)  # Wait for the guard's end, because the job counts as running until then.


def _wrapper(folder: str, name: str) -> str:
    # Unlike bash, Debian's sh drops exported functions such as `module`, which the tasks of srun may need.
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    command = " ".join(slots.quote(word, slots.BARE) for word in _command("wrap", folder, name))
    # This Python may need the libraries of a module that the row has unloaded.
    libraries = slots.quote(os.environ.get("LD_LIBRARY_PATH", ""), slots.BARE)
    return f'#!{shell}\nLD_LIBRARY_PATH={libraries} exec {command} "$LD_LIBRARY_PATH" "$@"\n'


def _own_folder_in(shared: str) -> str:
    """This user's folder for this host's wrappers; empty if there can be none that holds programs and is private."""
    own = f"{shared}/evalshard-{os.geteuid()}-{os.uname().nodename}"
    with contextlib.suppress(OSError):
        if os.path.isabs(own) and shared and ":" not in own and not os.statvfs(shared).f_flag & _NO_PROGRAMS:
            with contextlib.suppress(FileExistsError):
                os.mkdir(own, 0o700)
            found = os.lstat(own)
            return own if (found.st_uid, found.st_mode & ~stat.S_ISGID) == (os.geteuid(), stat.S_IFDIR | 0o700) else ""
    return ""


def _lock(folder: int) -> bool:
    """Take a job's folder, unless its worker or its guard is alive, or the file system cannot tell."""
    with contextlib.suppress(OSError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _end_abandoned(parent: str) -> None:
    """Do the work of each guard that was killed together with its job."""
    for folder in (f"{parent}/{name}" for name in os.listdir(parent)):
        with contextlib.suppress(OSError):
            # A job locks its folder before it fills it.
            if os.listdir(folder):
                held = os.open(folder, os.O_RDONLY)
                try:
                    if _lock(held):
                        os.waitpid(os.posix_spawn(sys.executable, _command("end_job", folder), os.environ), 0)
                finally:
                    os.close(held)


def _start_guard(folder: str, held: int) -> _socket.socket:
    """Start a process outside our session and tree, which cleans up once the returned socket is closed.

    It inherits a local job's lock and GPU reservations, so no other job gets those GPUs before it is done.
    """
    ours, theirs = _socket.socketpair()
    if not (child := os.fork()):
        try:
            os.setsid()
            # The local backend finds a job's processes by their standard input, which is its lock, and by one of these
            # variables. It must not kill the guard, so that keeps the lock under another number.
            with contextlib.suppress(OSError):
                os.set_inheritable(os.dup(0), True)
            os.set_inheritable(held, True)
            environ = {name: value for name, value in os.environ.items() if not name.startswith("EVALSHARD_")}
            argv = ["sh", "-c", _GUARD, "guard", *_command("end_job", folder)]
            os.posix_spawn("/bin/sh", argv, environ, file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    theirs.close()
    return ours


def remove_folder(folder: str) -> None:
    for name in os.listdir(folder):
        os.unlink(f"{folder}/{name}")
    os.rmdir(folder)
