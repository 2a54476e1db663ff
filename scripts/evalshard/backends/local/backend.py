"""Starts each job as a detached worker, which outlives a killed driver. Its lock file shows whether it is alive."""

import contextlib
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

import psutil

from evalshard.backends.base import Backend, Context, Job, Later, Status, Submitted, worker_argv
from evalshard.backends.local import gpus
from evalshard.backends.local.fork_server import WORKER_PARENT, ForkServer
from evalshard.support import locks
from evalshard.worker import evidence
from evalshard.worker.processes import GRACE_S

LOCK = "task.lock"
MISSED_BEATS, CLOCKS_DIFFER_S = 3, 300
_MARK = "EVALSHARD_LOCAL_TASK"


class LocalBackend(Backend):
    suffix = ".sh"
    poll_s = (0.05, 0.25)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._asked_at: dict[str, float] = {}
        self._started: set[str] = set()
        # When each heartbeat of a job on another host was first seen.
        self._beats: dict[tuple[str, int], float] = {}
        self._gpus = gpus.Reservations()
        self._forks = ForkServer(str(context.layout.root.absolute()), context.wake)
        # The live jobs that have a part of a GPU. We keep such a GPU reserved, to hand it to the next that shares it.
        self._sharers: set[Job] = set()

    def reserve_gpus(self, devices: Sequence[str], in_use: Collection[str], wanted: int) -> tuple[str, ...]:
        # An attempt of a format-1 run names its GPUs by UUID.
        unused = super().reserve_gpus(devices, gpus.numbered(list(in_use)), len(devices))
        return self._gpus.take(unused, wanted)

    def release(self, job: Job) -> None:
        self._sharers.discard(job)
        self._drop_gpus(job)

    def _drop_gpus(self, job: Job) -> None:
        shared = {device for each in self._sharers for device in each.devices}
        self._gpus.drop([device for device in job.devices if device not in shared])

    def render(self, job: Job) -> str:
        """Return the command that does what the forked worker does."""
        return f"#!/bin/sh\nexec {shlex.join(worker_argv(sys.executable, WORKER_PARENT, str(job.spec_path)))}\n"

    def submit(self, jobs: Sequence[Job]) -> Iterable[tuple[Job, Submitted | Later]]:
        for job in jobs:
            # This driver holds them already, unless an earlier one recorded the job and did not start it.
            if job.devices and not self._gpus.take(job.devices, len(job.devices)):
                yield job, Later("another run is using its GPUs")
                continue
            # Take the lock before the worker starts, so that a live job always holds it. It is passed as standard
            # input, which rows do not inherit.
            lock = locks.try_flock(job.folder / LOCK)
            if lock is None:
                yield job, Later("another process is checking whether it is alive")
                continue
            try:
                # Name the host before the worker starts, in case we are killed before we can name the worker.
                _sign(lock, locks.Holder(socket.gethostname(), 0, 0))
                with self.context.layout.job_log(job.shard_id, job.attempt).open("ab") as log:
                    pid = self._forks.start_worker(
                        job.spec_path,
                        variables={_MARK: _mark(job)},
                        withheld=job.spec.withheld,
                        stdin=lock,
                        log=log.fileno(),
                        inherited=self._gpus.descriptors(job.devices),
                    )
                _sign(lock, locks.Holder.of(pid))
            finally:
                os.close(lock)
                if job.row.size.rows_per_gpu > 1:
                    self._sharers.add(job)
                self._drop_gpus(job)
            self._started.add(job.name)
            yield job, Submitted(f"{socket.gethostname()}:{pid}")

    def find(self, jobs: Sequence[Job]) -> Mapping[str, Submitted]:
        host = socket.gethostname()
        return {
            job.name: Submitted(f"{host}:{min((worker.pid for worker in _workers(job)), default=0)}")
            for job in jobs
            if self._is_alive(job) or _workers(job)
        }

    def poll(self, jobs: Sequence[Job]) -> Mapping[str, Status]:
        return {job.name: self._status(job) for job in jobs}

    def _is_alive(self, job: Job) -> bool:
        if locks.is_flocked(job.folder / LOCK):
            return True
        worker = locks.Holder.read(job.folder / LOCK)
        if not worker or (job.folder / evidence.MARKER).exists():
            return False
        if not worker.is_elsewhere:
            # The workers of a copied run folder are the original's, and hold the lock file in that folder.
            return worker.runs_here and (job.name in self._started or bool(_workers(job)))
        # An earlier driver started it on another host, where only its heartbeat can be seen.
        beat = evidence.last_beat(job.folder / evidence.HEARTBEAT) or evidence.last_beat(job.folder / LOCK) or 0
        first_seen = self._beats.setdefault((job.name, beat), time.monotonic())
        silent_s = max(time.monotonic() - first_seen, time.time() - beat / 1e9 - CLOCKS_DIFFER_S)
        return silent_s < MISSED_BEATS * job.spec.heartbeat_s

    def _status(self, job: Job) -> Status:
        if self._is_alive(job):
            return Status("running")
        if not (job.folder / evidence.MARKER).exists():
            # All the worker's own processes were killed at once, so its row may still be running.
            leftovers = _leftovers(job)
            _signal(leftovers, signal.SIGKILL)
            if leftovers:
                return Status("running", "ending the processes that its worker left running")
        return Status("ended", "the worker was killed or crashed")

    def stop(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            workers = _workers(job)
            waited_s = time.monotonic() - self._asked_at.setdefault(job.name, time.monotonic())
            _signal(workers, signal.SIGKILL if waited_s > 2 * GRACE_S else signal.SIGTERM)
            # A suspended worker handles no signal until it is continued.
            _signal(workers, signal.SIGCONT)


def _sign(lock: int, worker: locks.Holder) -> None:
    os.pwrite(lock, f"{worker.record}\n".encode(), 0)


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _mark(job: Job) -> str:
    """Return the value that marks the processes of a job's rows and services.

    It includes the folder's inode, which a move keeps and a copy does not. So stopping a copy of a run leaves the
    original's rows alone.
    """
    return f"{job.name}:{job.folder.stat().st_ino if job.folder.exists() else 0}"


def _marked(job: Job) -> list[psutil.Process]:
    """Find what a job has started by its marker variable, because process IDs are reused."""
    found, mark = [], _mark(job)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(_MARK) == mark:
                found.append(process)
    return found


def _workers(job: Job) -> list[psutil.Process]:
    """Find a job's supervisor and lanes by their standard input, which is the lock file in its folder."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            folder, name = os.path.split(os.readlink(f"/proc/{pid}/fd/0").removesuffix(" (deleted)"))
            if name == LOCK and os.path.samefile(folder, job.folder):
                found.append(psutil.Process(pid))
    return found


def _leftovers(job: Job) -> list[psutil.Process]:
    """Find what a dead worker left running: marked processes, members of its session, and their descendants."""
    found = {*_marked(job), *_workers(job)}
    host, _, pid = job.job_id.rpartition(":")
    with contextlib.suppress(OSError, ValueError):
        if host == socket.gethostname() and not psutil.pid_exists(int(pid)):
            # Session IDs are reused, so count only processes that started before the worker died, soon after its last
            # heartbeat.
            last_alive = (job.folder / evidence.HEARTBEAT).stat().st_mtime + job.spec.heartbeat_s
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError):
                    if os.getsid(process.pid) == int(pid) and process.create_time() < last_alive:
                        found.add(process)
    alive = []
    for process in found:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive += [process, *process.children(recursive=True)]
    return alive
