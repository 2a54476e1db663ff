"""The process that keeps one service running: starts it, watches its health, and starts it again after a loss."""

from __future__ import annotations

import contextlib
import os
import re
import select
from collections.abc import Iterator, Sequence
from typing import Any

from . import evidence, health
from .colours import without_colours
from .daemon_guard import IN_SERVICE
from .launch import Launcher, Stopped
from .life import PORT_TAKEN, UNGUARDED, Life
from .outcomes import classify
from .reservations import Port, reserve
from .services import GIVEN_UP, LOADING, Service, Services, mask_for, port_of
from .variables import python_path, thread_limits

# A service is given up after this many losses with no row finished between them.
MOST_LOSSES = 4
MOST_PORTS = 3
TAIL_LINES, TAIL_BYTES = 5, 800
# An engine that is named by its path gets past the wrappers of daemon_guard.py, unless `sudo` calls it.
_UNGUARDED = re.compile(
    r"(\bsudo( +-\S+)* +)?\S*/(docker|podman|nerdctl)(( +container)? +run|[ -]compose\b[^;&|\n]* (up|run|start))\b"
)


class Keeper:
    def __init__(
        self,
        spec: dict[str, Any],
        service: Service,
        earlier: Sequence[Service],
        gpu_variables: dict[str, str],
        home: str,
        journal: int,
    ) -> None:
        """`earlier` are the services that must be up first, and whose variables this one gets."""
        self.spec, self.service, self.journal = spec, service, journal
        self._earlier, self._gpu_variables = earlier, gpu_variables
        self._log_path = f"{home}/{evidence.service_log(service.name, service.is_sidecar)}"
        self._own_port = Port() if service.has_own_port else None

    def run(self, supervisor: int) -> int:
        """Keep the service until this process is told to stop. Call this in a forked child."""
        self.launcher = Launcher(mask_for(self.spec), supervisor)
        self.earlier = Services(self.spec, self._earlier, lambda: self.launcher.stopping)
        self.log = os.open(self._log_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._note(evidence.SERVICE_STARTED)
        try:
            with self._fixed_port():
                reason = self._keep()
        finally:
            self._note(evidence.SERVICE_ENDED)
        if reason:
            self.service.note_life(GIVEN_UP, reason)
        return 0 if reason else 1

    def _note(self, event: str) -> None:
        line = evidence.line({"event": event, "service": self.service.name, "at": evidence.now()})
        evidence.write_all(self.journal, line)

    def _pause(self, seconds: float) -> None:
        select.select([self.launcher.reaper.fd], [], [], seconds)
        self.launcher.reaper.drain()
        if self.launcher.stopping:
            raise Stopped

    @contextlib.contextmanager
    def _fixed_port(self) -> Iterator[None]:
        """Hold the port of a service that has no `{port}`. Wait while another of our jobs on this machine has it."""
        holder = None
        if not (self._own_port or self.service.url):
            self.service.note_port(port_of(self.service.health_url))
            while not (holder := reserve(f"port-{self.service.port}")):
                self._pause(0.2)
        yield
        if holder:
            holder.close()

    def _keep(self) -> str:
        """Return why the service is given up; or nothing, if the whole job must end."""
        service, number, losses, ports = self.service, 0, 0, 0
        while not (reason := self.earlier.await_up()):
            number += 1
            life = Life(service, number, self._note, self._has_ended)
            fault = self._watch(life) if service.url else self._serve(life)
            if not life.was_ready:
                if fault != PORT_TAKEN:
                    return self._with_log(f"{service.title} {fault}")
                ports += 1
                if not self._own_port or ports == MOST_PORTS:
                    return f"{service.title} {fault}" + ("" if self._own_port else f" ({service.port}); use {{port}}")
                number -= 1
                continue
            self._lose(life, fault)
            if self.spec["nodes"] > 1:
                return ""  # The other nodes would not run the row again.
            losses = 1 if service.served == number else losses + 1
            if losses == MOST_LOSSES:
                return self._with_log(f"{service.title} was lost {losses} times in a row; the last time it {fault}")
            evidence.write_all(self.log, f"evalshard: {service.title} {fault}; waiting for it again\n".encode())
        return reason

    def _has_ended(self) -> bool:
        return self.launcher.pid in self.launcher.reaper.exits

    def _lose(self, life: Life, fault: str) -> None:
        life.end()
        if self.service.life == life.number and self.spec["nodes"] == 1:
            self._note(evidence.SERVICE_LOST)
            self.service.note_life(LOADING, self._with_log(f"{self.service.title} {fault}"))

    def _watch(self, life: Life) -> str:
        """Follow a server that we did not start, and return its fault."""
        life.begin()
        while not (fault := life.fault()):
            self._pause(0.1)
        life.end()
        return fault

    def _serve(self, life: Life) -> str:
        """Run the server until it fails, and return how."""
        service, inputs = self.service, self.spec["inputs"]
        if self._own_port:
            service.note_port(int(self._own_port.free()))
        elif health.ask(f"tcp://127.0.0.1:{service.port}", (), 2) == health.HEALTHY or health.listeners(service.port):
            return PORT_TAKEN

        def watch(_silent_s: float) -> str:
            fault = life.fault() or ("lost a sidecar that it follows" if self.earlier.loss() else "")
            if fault:
                # Tell the lanes now, since ending the server may take a while.
                self._lose(life, fault)
            return fault

        argv = [service.fill(word, inputs).encode() for word in service.command]
        self.launcher.pid = 0
        try:
            status, fault = self.launcher.run(argv, self._environ(), [self.log] * 2, 0, watch, life.begin)
        except OSError as error:
            if error.filename is None:
                raise
            return f"could not be started: {os.fsdecode(argv[0])}: {error.strerror}"
        finally:
            life.end()
        if fault or life.was_ready:
            return fault or f"ended ({_how(status)})"
        if health.listeners(service.port):
            return PORT_TAKEN
        return f"ended before it was healthy ({_how(status)})" + ("" if status else "; it must stay in the foreground")

    def _environ(self) -> dict[bytes, bytes]:
        service, inputs = self.service, self.spec["inputs"]
        own = {**self.earlier.env(), **{name: service.fill(value, inputs) for name, value in service.env.items()}}
        if "PYTHONPATH" in own:
            own["PYTHONPATH"] = python_path(self.spec, own["PYTHONPATH"])
        withheld = service.settings.get("withheld", ())
        environ = {name: value for name, value in os.environ.items() if name not in withheld}
        environ.update({**own, **self._gpu_variables, IN_SERVICE: "1"})
        environ.update(thread_limits(service.settings.get("cpus", 0), environ))
        return {os.fsencode(name): os.fsencode(value) for name, value in environ.items()}

    def _with_log(self, reason: str) -> str:
        """Add the end of the service's log, which is masked already."""
        tail = os.pread(self.log, TAIL_BYTES, max(0, os.fstat(self.log).st_size - TAIL_BYTES))
        lines = [line.strip() for line in without_colours(tail.decode(errors="replace")).replace("\0", "").splitlines()]
        said = [line for line in lines if line and not line.startswith("evalshard: ")][-TAIL_LINES:]
        return f"{reason}; its log ends: {' | '.join(said)}" if said else reason


def _how(status: int) -> str:
    return str(classify(status)["detail"] or "exit code 0")


def why_unfit(services: Sequence[Service]) -> str:
    """Why a job cannot run these services; empty if it can."""
    holders: dict[int, Service] = {}
    for each in services:
        if (unguarded := _UNGUARDED.search(" ".join(each.command))) and not unguarded[1]:
            return f"{each.title} {UNGUARDED}"
        if not (each.url or each.has_own_port):
            first = holders.setdefault(port_of(each.health_url), each)
            if first is not each:
                return f"{first.title} and {each.title} have the same port; use {{port}}"
    return ""
