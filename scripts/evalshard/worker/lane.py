"""Takes the shard's rows one after another, and records a result for each."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from . import evidence, gathering, hints, memory, slots, state_dir
from .brake import Brake
from .code_guard import CodeGuard
from .credentials import Mask
from .fingerprints import InputWatch
from .launch import TIMED_OUT, Launcher
from .outcomes import CANCELLED, CANCELS, KILLED, classify, ended
from .processes import find_program
from .ranks import Peers
from .result_files import SLOW_S, ResultFiles
from .row_folder import inventory
from .search import Search
from .turns import Spoiled, Turns
from .variables import RowVariables
from .views import Views

if TYPE_CHECKING:
    from .services import Service

_MAY_BE_ANOTHERS = "a process of its job ran out of memory"


class Shared(NamedTuple):
    """What the lanes of one job have in common."""

    journal: int
    inputs: InputWatch
    guard: CodeGuard | None
    services: Sequence[Service]
    turns: Turns | None
    search: Search


class Lane:
    def __init__(self, spec: dict[str, Any], supervisor: int, block_reason: str, shared: Shared) -> None:
        """If `block_reason` is set, every row is blocked with it."""
        self.spec, self.block_reason = spec, block_reason
        self.journal, self.inputs, self.guard, self.turns = shared.journal, shared.inputs, shared.guard, shared.turns
        self.services = None
        if shared.services:
            from .services import Services, mask_for  # Imported here, so that other jobs start faster.

            self.services = Services(spec, shared.services, lambda: self.launcher.stopping)
        self.launcher: Launcher = Launcher(
            mask_for(spec) if self.services else Mask(shared.search.within_reach), supervisor
        )
        # Whether the job's container has lost a process to memory during the row that ran last, and not its command.
        self.saw_other_kill = False
        self.search = shared.search
        self.result_files = ResultFiles()
        self.host = os.uname().nodename
        self.longest_s = 0.0
        self.brake = Brake(spec["repeat_limit"])
        self.group = memory.own_group()
        self.group_kills = memory.oom_kills(self.group)
        self.peers = Peers(spec, lambda: self.launcher.stopping) if spec["nodes"] > 1 else None
        self.views = Views(self.peers.rank if self.peers else None)
        self.preemption = None
        if spec["asks_slurm"]:
            from .slurm import PreemptionCheck  # Imported here, so that other jobs start faster.

            self.preemption = PreemptionCheck(spec["out"])
        self.variables = RowVariables(spec, self.peers)

    def drain(self, counter: int, began: float) -> None:
        """Run rows until none is left or time runs out.

        The shared file offset of `counter` gives each lane its next row.
        """
        try:
            self._take_rows(counter, began)
        finally:
            self.views.finish()
            self.result_files.finish()

    def _take_rows(self, counter: int, began: float) -> None:
        rows, wall_s = self.spec["rows"], self.spec["wall_s"]
        # Rows that are left go to a new job, which gets a fresh copy of spoiled code.
        while not (self.launcher.stopping or (self.guard and self.guard.is_spoiled)):
            if self.services:
                # Until they are up, the next row stays free to move to another job.
                self.services.await_up(partial(self.has_none_left, counter))
            index = os.lseek(counter, 1, os.SEEK_CUR) - 1
            if index >= len(rows):
                return
            need_s = rows[index]["timeout_s"] or self.longest_s
            if index and wall_s and time.monotonic() - began + need_s > wall_s:
                return
            if not self.brake.leaves_out(rows[index]):
                self.run(rows[index])

    def has_none_left(self, counter: int) -> bool:
        """Whether each row has been taken by a lane, or moved to another job."""
        left = self.spec["rows"][os.lseek(counter, 0, os.SEEK_CUR) :]
        may_move = self.spec["gives_up_rows"]
        return all(may_move and os.path.exists(f"{self.spec['out']}/rows/{row['id']}") for row in left)

    def note(self, event: str, row_id: str) -> None:
        evidence.write_all(self.journal, evidence.line({"event": event, "row_id": row_id, "at": evidence.now()}))

    def run(self, row: dict[str, Any]) -> None:
        folder = f"{self.spec['out']}/rows/{row['id']}"
        began = time.monotonic()
        try:
            os.mkdir(folder)
        except FileExistsError:
            # Either the driver has moved the row to another job, or another rank was first.
            if self.spec["gives_up_rows"]:
                return
        self.result_files.disk_is_slow = time.monotonic() - began > SLOW_S
        if not self.turns:
            self.try_row(row, folder, True, "")
            return
        from . import reruns  # Imported here, so that other jobs start faster.

        make_try = partial(self.try_row, row, folder)
        reruns.run(self.spec, row["id"], self.journal, self.turns, lambda: self.launcher.stopping, make_try)

    def try_row(self, row: dict[str, Any], folder: str, alone: bool, block_reason: str) -> Spoiled | None:
        """Run the row once, and record its result unless the try does not count."""
        values = {slots.ROW_DIR: folder, **self.spec["inputs"]}
        block_reason = block_reason or self.block_reason or (self.services.await_up() if self.services else "")
        paths = row.get("paths", ())
        if self.services:
            values.update(self.services.addresses())
            if self.services.were_restarted:
                paths = (*paths, *self.spec["service_paths"])  # They have been loaded again.
        if self.turns:
            self.group_kills = memory.oom_kills(self.group)
        rank = self.peers.rank if self.peers else 0
        if row["id"] in self.spec["state_dirs"]:
            values[slots.STATE_DIR] = state_dir.prepare(self.spec, row["id"], rank, self.inputs.fingerprints(paths))
        if "views" in row:
            block_reason = block_reason or self.views.make(row["views"], values)
        redirected = self.guard.before_row(row) if self.guard else row
        if self.services:
            redirected = {**redirected, "env": {**self.services.env(), **redirected.get("env", {})}}
        if "gathered" in row:
            words, fault = gathering.prepare(row, redirected["argv"], values, rank)
            redirected, block_reason = {**redirected, "argv": words}, block_reason or fault
        self.variables.prepare(redirected, folder, values)
        argv = [slots.fill(argument, values) for argument in redirected["argv"]]
        self.note("started", row["id"])
        names = [name.replace(".", f".rank{rank}.") if rank else name for name in evidence.LOGS]
        logs = [os.open(f"{folder}/{name}", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666) for name in names]
        if self.peers:
            self.peers.await_master()
        inputs_before = self.inputs.keys(paths)
        started_at, began = evidence.now(), time.monotonic()
        execute = partial(self.execute, block_reason)
        if "harness_rows" in row:
            from .roboclaws import run_row  # Imported here, so that other jobs start faster.

            ending = run_row(self.spec, row, argv, folder, logs, self.launcher.mask, execute)
        else:
            ending = execute(row, argv, folder, logs)
        if self.preemption:
            self.preemption.after_row(argv)
        duration_s, finished_at = time.monotonic() - began, evidence.now()
        if "views" in row and not self.peers:
            self.views.remove(row["views"])
        if self.turns and not block_reason and (spoiled := self.spoiled(alone)):
            inventory(folder, logs)
            return spoiled
        if (
            ending["outcome"] == "failed"
            and ending["detail"] != CANCELLED
            and (hint := hints.from_log(logs[1], folder))
        ):
            # A shell also exits with 127 for a script that exists, so "not found" would be wrong.
            said = "cannot start it" if ending["exit_code"] == 127 else ending["detail"]
            ending = {**ending, "detail": f"{said}: {hint}"}
        if self.peers:
            for fd in logs:
                os.fsync(fd)  # Rank 0 digests these from another node.
            ending = self.peers.join(ending)
            # Only rank 0 knows when all ranks have ended.
            if "views" in row and not rank:
                self.views.remove(row["views"])
            duration_s, finished_at = time.monotonic() - began, evidence.now()
        self.inputs.note(row["id"], inputs_before)
        if self.guard:
            self.guard.after_row()
        self.longest_s = max(self.longest_s, duration_s)
        artifacts = {} if rank else inventory(folder, logs)
        self.search.in_row(folder, artifacts)
        result = evidence.line(
            {
                "row_id": row["id"],
                "shard_id": self.spec["identity"]["shard_id"],
                "attempt": evidence.attempt_of(self.spec, row),
                **ending,
                "command": [slots.fill(argument) for argument in row["argv"]],
                "resolved_command": argv,
                "started_at": started_at,
                "finished_at": finished_at,
                "duration_s": round(duration_s, 6),
                "host": self.host,
                "artifacts": artifacts,
            }
        )
        # The row counts as finished once this line is appended. row_result.json can be restored from it.
        evidence.write_all(self.journal, result)
        if not rank:
            self.result_files.write(folder, result)
        if ending["detail"] != CANCELLED:
            self.brake.note(row, ending, folder, artifacts)
        return None

    def spoiled(self, alone: bool) -> Spoiled | None:
        """Why the try that has just ended does not count, even if it exited 0."""
        if self.services and (loss := self.services.confirm()):
            return Spoiled(loss, by_lost_service=True)
        return Spoiled(_MAY_BE_ANOTHERS, by_lost_service=False) if self.saw_other_kill and not alone else None

    def was_killed_for_memory(self, status: int) -> bool:
        """Outside a container other processes share our control group, so only a row that got SIGKILL is blamed."""
        if status not in KILLED:
            return False
        before, self.group_kills = self.group_kills, memory.oom_kills(self.group)
        return self.group_kills > before

    def execute(
        self, block_reason: str, row: dict[str, Any], argv: list[str], folder: str, logs: list[int]
    ) -> dict[str, Any]:
        self.saw_other_kill = False
        if block_reason:
            return ended("blocked", "", None, block_reason)
        if row["targets"] and self.spec["target"] not in row["targets"]:
            return ended("blocked", "", None, f"its provider may not be called from {self.spec['target']}")
        environ = self.variables.environ
        stalled = False

        def watch(silent_s: float) -> str:
            nonlocal stalled
            if stalled != (silent_s > self.spec["stall_s"]):
                stalled = not stalled
                self.note("stalled" if stalled else "spoke", row["id"])
            if self.spec["gives_up_rows"] and os.path.exists(f"{self.spec['out']}/{CANCELS}/{row['id']}"):
                return CANCELLED
            return (self.services.loss() if self.services else "") or (self.peers.watch() if self.peers else "")

        kills = memory.oom_kills() if self.spec["contained"] else None
        try:
            encoded = [argument.encode() for argument in argv]
            status, reason = self.launcher.run(encoded, environ, logs, row["timeout_s"], watch)
        except OSError as error:
            if error.filename is None:
                raise
            code = 127 if error.errno == errno.ENOENT else 126
            program = find_program(encoded[0], environ) if code == 127 else b""
            why = hints.script_problem(os.fsdecode(program)) or error.strerror
            return ended("failed", "harness", code, f"cannot start {argv[0]}: {why}")
        if reason == CANCELLED:
            return ended("failed", "infrastructure", None, CANCELLED)
        if reason == TIMED_OUT:
            return ended("failed", "timeout", 124, f"still running at its timeout of {row['timeout_s']:g} s")
        if (kills is not None and memory.oom_kills() > kills) or self.was_killed_for_memory(status):
            self.saw_other_kill = status not in KILLED
            # A process ran out of memory, so the result is invalid even if the command exited 0.
            detail = "OOMKilled: one of its processes ran out of memory; raise `mem_mb`"
            return ended("failed", "infrastructure", classify(status)["exit_code"], detail)
        return ended("failed", "agent_behavior", None, reason) if reason else classify(status)
