"""Waits for free units, then runs a task's imageCommand with nothing of the submitter's environment.

Without root there are no mounts. Each mountPath in the command is replaced by a folder of the pod's: a link to the
volume if it is writable, or else a copy, and a task that changes a copy fails. The rest of the machine stays visible.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time

from .state import read

GRACE_S, TICK_S = 10, 0.05
# What a task that was ordered to end shows afterwards.
ENDINGS = {
    "kill": ("stopped", "Stopping container pytorch"),
    "preempt": ("stopped", "Preempted"),
    "requeue": ("enqueued", "Preempted"),
    "vanish": ("exception", "NodeNotReady"),
}


def detach(state, task_id, spec):
    sys.stdout.flush()
    if os.fork():
        return
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        while state.task(task_id)["state"] == "enqueued":
            Pod(state, task_id, spec).live()
    except Exception as error:
        state.update(task_id, f"the stand-in failed: {error!r}", state="exception")
    finally:
        os._exit(0)


def fingerprint(folder):
    paths = [os.path.join(parent, name) for parent, folders, names in os.walk(folder) for name in folders + names]
    return {path: os.lstat(path).st_mtime_ns for path in paths}


class Pod:
    def __init__(self, state, task_id, spec):
        self.state, self.id, self.spec, self.folder = state, task_id, spec, state.folder(task_id)
        self.copies = {}

    def ordered(self):
        with contextlib.suppress(FileNotFoundError):
            return read(f"{self.folder}/order")
        return ""

    def live(self):
        exit_code = self.run() if self.await_units() else None
        ending, event = ENDINGS.get(self.ordered(), ("succeed" if exit_code == 0 else "failed", ""))
        if any(fingerprint(copy) != before for copy, before in self.copies.items()):
            ending, event = "failed", "a read-only mount was written to"
        if ending == "enqueued":
            os.unlink(f"{self.folder}/order")
        self.state.update(self.id, event, state=ending, exit_code=exit_code, ended=time.time())

    def await_units(self):
        task, told = self.state.task(self.id), False
        while not self.ordered():
            with self.state.locked():
                free = self.state.free(task["resource"])
                if free >= task["units"]:
                    self.state.update(self.id, "Scheduled", state="deploying")
                    return True
            if not told:
                told, left = True, f"left {free}, request {task['units']}"
                self.state.update(self.id, f"FailedQueueScheduling: insufficient resource, {left}")
            time.sleep(2 * TICK_S)
        return False

    def mount(self):
        """The place of each mountPath."""
        places, root = {}, f"{self.folder}/pod-{time.time_ns()}"
        for mount in self.spec["juiceFsMountConfigs"]:
            source = self.state.on_volume(mount["subPath"], mount["juiceFsCluster"], mount["volume"])
            places[mount["mountPath"]] = place = root + mount["mountPath"]
            os.makedirs(os.path.dirname(place), exist_ok=True)
            if mount["readOnly"]:
                shutil.copytree(source, place, ignore=shutil.ignore_patterns("*.partial"))
                self.copies[place] = fingerprint(place)
            else:
                os.symlink(source, place)
        return places

    def run(self):
        places, name = self.mount(), f"tj-1-{self.id}-master-0"

        def moved(text):
            for path, place in places.items():
                text = text.replace(path, place)
            return text

        environ = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}", "HOME": self.folder, "HOSTNAME": name}
        environ |= {each["key"]: moved(each["value"]) for each in self.spec.get("envConfigs", ())}
        argv = ["bash", "-c", moved(self.spec["imageConfig"]["imageCommand"])]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0, "start_new_session": True}
        with (
            open(f"{self.folder}/log", "wb", buffering=0) as log,
            subprocess.Popen(argv, env=environ, cwd=self.folder, **options) as process,
        ):
            self.state.update(self.id, state="running", pod=name, pid=process.pid, exit_code=None)
            self.follow(process, log)
            end_session(process.pid)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def follow(self, process, log):
        deadline, line_begins = float("inf"), True
        while time.monotonic() < deadline:
            if select.select([process.stdout], [], [], TICK_S)[0]:
                data = process.stdout.read(1 << 16)
                if not data:
                    process.wait()
                    return
                for line in data.splitlines(keepends=True):
                    log.write(stamp() * line_begins + line)
                    line_begins = line.endswith(b"\n")
            elif process.poll() is not None:
                deadline = min(deadline, time.monotonic() + GRACE_S)
            if deadline == float("inf") and (order := self.ordered()):
                self.state.update(self.id, state="stopping")
                deadline = time.monotonic() + GRACE_S * (order != "vanish")
                process.send_signal(signal.SIGKILL if order == "vanish" else signal.SIGTERM)


def stamp():
    seconds, nanoseconds = divmod(time.time_ns() + 8 * 3600 * 10**9, 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09d}+08:00 ".encode()


def end_session(session):
    """A container takes all its processes with it."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(name)) == session:
                os.kill(int(name), signal.SIGKILL)
