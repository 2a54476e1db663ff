"""The worker's first process: starts lanes, keeps the heartbeat and writes the marker last.

Lanes are separate processes, so whichever of the two is killed, the other ends the running row.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import time
from typing import Any

from . import evidence
from .lane import Lane
from .launch import Stopped
from .processes import STOP_SIGNALS, Keeper

ALREADY_STARTED = 75
LANES_CHECK_S = 0.05


def main(spec_path: str) -> None:
    """Exit 0 once every row has a result, whether it passed or not."""
    with open(spec_path, "rb") as file:
        raw = file.read()
    spec = json.loads(raw)
    out = spec["out"]
    os.makedirs(f"{out}/rows", exist_ok=True)
    try:
        journal = os.open(f"{out}/{evidence.JOURNAL}", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    except FileExistsError:
        # A requeued or doubled task must not run a row again.
        print(f"evalshard: {spec['task']} was started before, so this copy does nothing", file=sys.stderr)
        sys.exit(ALREADY_STARTED)
    enter(spec)
    ending = supervise(spec, journal)
    os.close(journal)
    with open(f"{out}/{evidence.JOURNAL}", "rb") as file:
        identity = {**spec["identity"], "spec_sha256": evidence.sha256(raw)}
        evidence.write_atomic(f"{out}/{evidence.MARKER}", evidence.marker(identity, file.read(), "worker", ending))
    os._exit(0 if ending == "finished" else 1)


def enter(spec: dict[str, Any]) -> None:
    for name in spec["withheld"]:
        os.environ.pop(name, None)
    # Buffered output would look like a stall, and is lost in a kill.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ.update(spec["environ"], PWD=spec["cwd"], EVALSHARD_TASK=spec["task"])
    if spec["python_path"]:
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        ours = [os.path.normpath(os.path.join(spec["cwd"], path)) for path in spec["python_path"]]
        os.environ["PYTHONPATH"] = os.pathsep.join([*ours, *inherited])
    os.chdir(spec["cwd"])


def supervise(spec: dict[str, Any], journal: int) -> str:
    keeper, began = Keeper(), time.monotonic()
    counter = os.open(f"{spec['out']}/{evidence.HEARTBEAT}", os.O_RDWR | os.O_CREAT, 0o666)
    lanes: list[int] = []
    ending, beat_at = "finished", began
    while not lanes or any(pid not in keeper.exits for pid in lanes):
        while ending == "finished" and len(lanes) < wanted_lanes(spec):
            lanes.append(fork_lane(spec, journal, counter, began))
        if time.monotonic() >= beat_at:
            beat_at = time.monotonic() + spec["heartbeat_s"]
            with contextlib.suppress(OSError):
                os.utime(counter)
                os.write(1, f"evalshard: alive {evidence.now()}\n".encode())
        select.select([keeper.fd], [], [], LANES_CHECK_S if spec["widens"] else spec["heartbeat_s"])
        keeper.drain()
        keeper.reap()
        if ending == "finished" and (keeper.stopping or any(keeper.exits.get(pid) for pid in lanes)):
            ending = "stopped" if keeper.stopping else "crashed"
            for pid in set(lanes) - set(keeper.exits):
                os.kill(pid, signal.SIGTERM)
    keeper.kill_all()
    return ending


def wanted_lanes(spec: dict[str, Any]) -> int:
    """The driver grants more lanes when slots would otherwise stand idle."""
    with contextlib.suppress(OSError, ValueError):
        if spec["widens"]:
            with open(f"{spec['out']}/{evidence.LANES}") as file:
                return int(file.read())
    return 1


def fork_lane(spec: dict[str, Any], journal: int, counter: int, began: float) -> int:
    supervisor = os.getpid()
    # Held back until the lane has handlers of its own.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pid = os.fork()
    if pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return pid
    code = 1
    try:
        lane = Lane(spec, journal, supervisor)
        lane.drain(counter, began)
        code = int(lane.launcher.stopping)
    except Stopped:
        pass
    except Exception as error:
        print(f"evalshard: the worker failed: {error!r}", file=sys.stderr, flush=True)
    finally:
        os._exit(code)
