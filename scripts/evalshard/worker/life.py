"""Follows the health of one start of a service, and says when that start has failed."""

from __future__ import annotations

import os
import select
import threading
import time
from collections.abc import Callable

from . import evidence, health
from .services import Service

# The pauses between health checks: while it loads, once it serves, and for a server that we did not start.
LOADING_S, SERVING_S, REMOTE_S = 0.05, 1.0, 5.0
# During a long load, the pause grows to this share of the time taken so far.
LOADING_SHARE = 0.01
# How long it may answer with errors.
BROKEN_S = 5.0
# How long it may be silent: while it is idle, unless it sets `silence_s`; while it works, unless `timeout_s` is longer.
SILENCE_S, WORKING_S = 30.0, 600.0
# It works if it uses this share of a core.
WORKING_SHARE = 0.02
PORT_TAKEN = "found its port taken by another program"
UNGUARDED = (
    "starts a container that would outlive a killed job, such as by the engine's full path; "
    "use a plain `docker run`, `podman run` or `nerdctl run`, or start it yourself and give its `url`"
)


class Life:
    """One start of a service. A thread checks its health, since a reply may be slow."""

    def __init__(self, service: Service, number: int, note: Callable[[str], None], has_ended: Callable[[], bool]):
        self.service, self.number, self._note, self._has_ended = service, number, note, has_ended
        self.silence_s = service.settings.get("silence_s", SILENCE_S)
        self.was_ready = False
        self._lock = threading.Lock()
        self._is_over, self._fault = False, ""
        self._began = self._worked_at = time.monotonic()
        # Since when no check has found it healthy, and since when each has met an error; infinite if not so.
        self._unanswered_at = self._broken_at = float("inf")
        self._cpu_s: float | None = None
        self._own_sockets: set[str] = set()

    def begin(self) -> None:
        threading.Thread(target=self._check, daemon=True).start()

    def end(self) -> None:
        """From now on, no answer counts."""
        with self._lock:
            self._is_over = True

    def _check(self) -> None:
        service, timeout_s = self.service, self.silence_s
        url, statuses = service.fill(service.health_url, {}), service.settings.get("health_status", ())
        while not (self._is_over or self._fault):
            asked_ns = time.monotonic_ns()
            self._unanswered_at = min(self._unanswered_at, time.monotonic())
            answer = health.ask(url, statuses, timeout_s, is_remote=bool(service.url))
            with self._lock:
                if self._is_over or self._has_ended():
                    return
                self._take(answer, asked_ns)
            if answer == health.SILENT:
                timeout_s *= 2
            if answer != health.HEALTHY:
                loading_s = max(LOADING_S, LOADING_SHARE * (time.monotonic() - self._began))
                time.sleep(SERVING_S / 2 if service.url or self.was_ready else min(loading_s, SERVING_S))
                continue
            is_asked = select.select([service.asked], [], [], REMOTE_S if service.url else SERVING_S)[0]
            if is_asked and not self._is_over:
                os.read(service.asked, 1 << 16)

    def _take(self, answer: str, asked_ns: int) -> None:
        service = self.service
        self._broken_at = min(self._broken_at, time.monotonic()) if answer == health.BROKEN else float("inf")
        if answer == health.REFUSED and self.was_ready:
            self._fault = "stopped listening"
        elif answer == health.HEALTHY and not (self.was_ready or service.url) and health.has_unguarded_client():
            self._fault = UNGUARDED
        elif answer == health.HEALTHY and self._may_be_anothers():
            self._fault = PORT_TAKEN
        elif answer == health.HEALTHY:
            self._unanswered_at = float("inf")
            service.note_healthy(asked_ns)
            if not self.was_ready:
                self.was_ready = True
                self._note(evidence.SERVICE_READY)
                service.note_life(self.number)

    def _may_be_anothers(self) -> bool:
        """Whether another program listens on the port, and so may have given the answer."""
        service = self.service
        if service.url or (self.was_ready and service.has_own_port):
            return False
        # A fixed port is looked at every time, because vLLM lets a second server listen on the port of the first.
        sockets, known = health.listeners(service.port), self._own_sockets
        self._own_sockets = sockets
        return not sockets <= known and health.is_anothers(service.port)

    def fault(self) -> str:
        """Why this start has failed; empty if it has not."""
        now, timeout_s = time.monotonic(), self.service.settings["timeout_s"]
        if self._fault:
            return self._fault
        if not self.was_ready:
            return f"was not healthy within {timeout_s:g} s" if now - self._began > timeout_s else ""
        if now - self._broken_at > BROKEN_S:
            return f"failed its health checks for {BROKEN_S:g} s"
        silent_s = now - self._unanswered_at
        if silent_s < min(SERVING_S, self.silence_s / 2):
            self._worked_at, self._cpu_s = now, None
            return ""
        used = health.cpu_seconds()
        if used is None or self._cpu_s is None or used - self._cpu_s > WORKING_SHARE * self.silence_s:
            self._worked_at, self._cpu_s = now, used
        if now - self._worked_at > self.silence_s or silent_s > max(WORKING_S, timeout_s, self.silence_s):
            return f"did not answer for {silent_s:.0f} s"
        return ""
