"""The worker's first process: starts services and lanes, keeps the heartbeat and writes the marker last.

A lane is a child process that runs rows one by one. If either a lane or this process is killed, the other ends the row.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from . import daemon_guard, evidence, ranks
from .code_guard import CodeGuard
from .fingerprints import InputWatch
from .gpu_shares import GpuShares
from .lane import Lane, Shared
from .launch import Stopped
from .processes import STOP_SIGNALS, USER_SIGNALS, ChildReaper, signal_listeners
from .search import Search
from .turns import Turns
from .variables import python_path

if TYPE_CHECKING:
    from .services import Service

ALREADY_STARTED = 75
# Set where the worker runs in a SLURM step. SLURM then signals the row's processes itself.
IN_STEP = "EVALSHARD_IN_STEP"
# The keys that a spec of release 0.2.0 lacks. A resume starts the jobs which that release recorded and did not send.
LATER_KEYS: dict[str, Any] = {
    "asks_slurm": False,
    "gives_up_rows": False,
    "ignored_inputs": {},
    "key_files": {},
    "lanes": 1,
    "not_secret": (),
    "only_volumes": False,
    "repeat_limit": 0,
    "service_paths": (),
    "staged_state": {},
    "state_dirs": {},
    "writable_cwd": "",
}


def main(spec_path: str) -> None:
    """Exit 0 once every row has a result, whether it passed or not."""
    for number in USER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with open(spec_path, "rb") as file:
        raw = file.read()
    spec = {**LATER_KEYS, **json.loads(raw)}
    home = ranks.home(spec, ranks.own_rank(spec))
    for folder in (f"{spec['out']}/rows", home):
        os.makedirs(folder, exist_ok=True)
    try:
        journal = os.open(f"{home}/{evidence.JOURNAL}", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    except FileExistsError:
        # A requeued or doubled job must not run a row again.
        print(f"evalshard: {spec['task']} was started before, so this copy does nothing", file=sys.stderr)
        sys.exit(ALREADY_STARTED)
    enter(spec)
    search = Search(spec, journal)
    search.begin()
    with daemon_guard.guarding(home):
        if folders := python_path(spec, os.environ.get("PYTHONPATH", "")):
            os.environ["PYTHONPATH"] = folders
        ending = Supervisor(spec, home, search).run()
    if home == spec["out"]:
        search.in_the_rest()
    os.close(journal)
    with open(f"{home}/{evidence.JOURNAL}", "rb") as file:
        identity = {**spec["identity"], "spec_sha256": evidence.sha256(raw)}
        evidence.write_atomic(f"{home}/{evidence.MARKER}", evidence.marker(identity, file.read(), "worker", ending))
    os._exit(0 if ending == "finished" else 1)


def enter(spec: dict[str, Any]) -> None:
    if spec["writable_cwd"]:
        from .workdir import copy_writable  # Imported here, so that other jobs start faster.

        code = spec.get("code", {"frozen": spec["cwd"], "subfolder": ""})
        copy_writable(code["frozen"], spec["writable_cwd"])
        code["frozen"] = spec["writable_cwd"]
        spec["cwd"] = os.path.normpath(f"{code['frozen']}/{code['subfolder']}")
    for name in spec["withheld"]:
        os.environ.pop(name, None)
    # Buffered output would look like a stall, and is lost in a kill.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ.update(spec["environ"], PWD=spec["cwd"], EVALSHARD_TASK=spec["task"])
    if spec["nodes"] > 1:
        os.environ.update(ranks.rendezvous(spec))
    os.chdir(spec["cwd"])


class Supervisor:
    def __init__(self, spec: dict[str, Any], home: str, search: Search) -> None:
        self.spec, self.home, self.search = spec, home, search
        self.journal = journal = search.journal
        self.reaper = ChildReaper()
        self.began = self.beat_at = time.monotonic()
        self.heartbeat = os.open(f"{home}/{evidence.HEARTBEAT}", os.O_RDWR | os.O_CREAT, 0o666)
        self.inputs = InputWatch(spec, journal)
        self.stalls = evidence.Stalls(f"{home}/{evidence.JOURNAL}")
        self.gpus = GpuShares(spec, os.environ)
        self.block_reason = self.gpus.shortage
        self.services: list[Service] = []
        self.keepers: list[int] = []
        lanes = spec["lanes"]
        # The stored key `sidecars` holds the manifest's services too.
        # Only a row that shares a service or a container's memory can be spoiled by something else in its job.
        self.turns = Turns(lanes) if spec["sidecars"] or (spec["contained"] and lanes > 1) else None
        self.guard = CodeGuard(spec, journal) if "code" in spec else None
        if self.guard:
            self.guard.enter(f"{home}/{evidence.JOURNAL}")

    def run(self) -> str:
        """Returns how it ended: finished, stopped or crashed."""
        reaper, ending = self.reaper, "finished"
        lanes: list[int] = []
        if not os.environ.get(IN_STEP):
            for number in USER_SIGNALS:
                signal.signal(number, lambda number, _: signal_listeners(number, lanes))
        if self.spec["sidecars"]:
            self.start_services()
        if reaper.stopping:
            ending = "stopped"
        else:
            lanes.extend(fork(partial(self.drain, number)) for number in range(self.spec["lanes"]))
        while not all(pid in reaper.exits for pid in lanes):
            self.pause(self.spec["heartbeat_s"])
            # Without its keeper, nothing can tell whether a service lasted through a row.
            broken = any(reaper.exits.get(pid) for pid in lanes + self.keepers)
            if ending == "finished" and (reaper.stopping or broken):
                ending = "stopped" if reaper.stopping else "crashed"
                self.terminate(lanes)
        self.terminate(self.keepers)
        while not all(pid in reaper.exits for pid in self.keepers):
            self.pause(self.spec["heartbeat_s"])
        reaper.kill_all()
        return ending

    def drain(self, number: int, supervisor: int) -> int:
        os.environ.update(self.gpus.of_lane(number))
        shared = Shared(self.journal, self.inputs, self.guard, self.services, self.turns, self.search)
        lane = Lane(self.spec, supervisor, self.block_reason, shared)
        # The heartbeat uses only the file's time, so its offset can count the rows that lanes have taken.
        try:
            lane.drain(self.heartbeat, self.began)
        finally:
            if self.guard:
                self.guard.look()
        return int(lane.launcher.stopping)

    def pause(self, seconds: float) -> None:
        """Write a heartbeat if one is due, then wait for a signal or a child's exit."""
        if time.monotonic() >= self.beat_at:
            self.beat_at = time.monotonic() + self.spec["heartbeat_s"]
            with contextlib.suppress(OSError, ValueError):
                os.utime(self.heartbeat)
                stalled = self.stalls.note()
                os.write(1, f"{evidence.ALIVE}{evidence.now()}{stalled}\n".encode())
        select.select([self.reaper.fd], [], [], seconds)
        self.reaper.drain()
        self.reaper.reap()

    def terminate(self, children: list[int]) -> None:
        for pid in set(children) - set(self.reaper.exits):
            os.kill(pid, signal.SIGTERM)

    def start_services(self) -> None:
        # Importing urllib would double the start-up of every other job.
        from .keeper import Keeper, why_unfit
        from .services import GIVEN_UP, Service

        guard = self.guard
        services = [Service(guard.redirected(each, "command")[0] if guard else each) for each in self.spec["sidecars"]]
        self.block_reason = self.block_reason or why_unfit(services)
        self.services = services
        for number, service in enumerate(services):
            # Sidecars start one after another, and the manifest's services all at once.
            earlier = services[:number] if service.is_sidecar else []
            gpus = self.gpus.of_sidecars() if service.is_sidecar else self.gpus.of_service(number)
            if self.block_reason:
                service.note_life(GIVEN_UP, self.block_reason)
            elif service.health_url:
                self.keepers.append(fork(Keeper(self.spec, service, earlier, gpus, self.home, self.journal).run))


def fork(work: Callable[[int], int]) -> int:
    """Run `work` in a child. It gets the supervisor's process ID, and returns the exit status."""
    supervisor = os.getpid()
    # Block stop signals until the child has its own handlers.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pid = os.fork()
    if pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return pid
    code = 1
    try:
        code = work(supervisor)
    except Stopped:
        pass
    except Exception as error:
        print(f"evalshard: the worker failed: {error!r}", file=sys.stderr, flush=True)
    finally:
        os._exit(code)
