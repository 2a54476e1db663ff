"""A job's services as its lanes see them: whether each is up, where it is, and whether it lasted through a row.

Each service has a keeper (keeper.py), which is the only process that changes its state.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from . import slots
from .credentials import Mask, credentials, of_job
from .launch import Stopped

# Values of `Service.life`, beside the number of the start that is now serving.
LOADING, GIVEN_UP = 0, -1
_LIFE, _PORT, _HEALTHY_NS, _SERVED = range(4)
_CELLS_BYTES, _BYTES = 64, 4096


class Service:
    """One service's settings, and its state in memory that forked processes share."""

    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` has the keys of evalshard.model.spec.SpecService; format 1 has only those of a sidecar."""
        self.name, self.url = settings["name"], settings.get("url", "")
        self.is_sidecar = settings.get("is_sidecar", True)
        self.title = f"{'sidecar' if self.is_sidecar else 'service'} {self.name}"
        port = slots.slot(slots.PORT) if self.is_sidecar else slots.PORT
        self.command = [word.replace(slots.PORT, port) for word in settings["command"]]
        self.health_url = settings["health_url"].replace(slots.PORT, port)
        self.env = {name: value.replace(slots.PORT, port) for name, value in settings["env"].items()}
        self.has_own_port = slots.PORT in slots.names(self.health_url)
        self.settings = settings
        self._memory = mmap.mmap(-1, _BYTES)
        self._cells = memoryview(self._memory).cast("q")
        # A byte in this pipe asks the keeper to check the health now.
        self.asked, self._ask = os.pipe()
        os.set_blocking(self._ask, False)
        if not self.health_url:
            self.note_healthy(2**62)
            self.note_life(1)

    @property
    def life(self) -> int:
        return self._cells[_LIFE]

    @property
    def port(self) -> int:
        return self._cells[_PORT]

    @property
    def healthy_ns(self) -> int:
        """When the last check began that found it healthy, by the monotonic clock."""
        return self._cells[_HEALTHY_NS]

    @property
    def served(self) -> int:
        """The last life in which a row came to its end."""
        return self._cells[_SERVED]

    @property
    def reason(self) -> str:
        """Why it was last lost, or why it was given up."""
        return self._memory[_CELLS_BYTES:].partition(b"\0")[0].decode(errors="ignore")

    def note_port(self, port: int) -> None:
        self._cells[_PORT] = port

    def note_healthy(self, asked_ns: int) -> None:
        self._cells[_HEALTHY_NS] = asked_ns

    def note_served(self, life: int) -> None:
        self._cells[_SERVED] = life

    def note_life(self, life: int, reason: str = "") -> None:
        if reason:
            room = _BYTES - _CELLS_BYTES
            self._memory[_CELLS_BYTES:] = reason.encode(errors="replace")[:room].ljust(room, b"\0")
        self._cells[_LIFE] = life

    def ask_for_check(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._ask, b".")

    def fill(self, text: str, inputs: dict[str, str]) -> str:
        return slots.fill(text, {**inputs, slots.PORT: str(self.port)})

    def addresses(self) -> dict[str, str]:
        """The values of a row's `{NAME.url}` and `{NAME.port}`."""
        url = self.url or f"http://127.0.0.1:{self.port}"
        return dict(zip(slots.addresses(self.name), (url, str(port_of(url)))))


class Services:
    """Some services, for a process that depends on them. Each wait raises `Stopped` once `stopping` says so."""

    def __init__(self, spec: dict[str, Any], services: Sequence[Service], stopping: Callable[[], bool]) -> None:
        self._inputs, self._all, self._stopping = spec["inputs"], services, stopping
        self._lives = [LOADING] * len(services)

    def await_up(self, is_needless: Callable[[], bool] = lambda: False) -> str:
        """Wait until all are serving, or `is_needless` says so. Returns the reason if one never will serve."""
        while True:
            self._lives = [each.life for each in self._all]
            if GIVEN_UP in self._lives:
                return self._all[self._lives.index(GIVEN_UP)].reason
            if LOADING not in self._lives or is_needless():
                return ""
            self._pause(0.02)

    def _pause(self, seconds: float) -> None:
        if self._stopping():
            raise Stopped
        time.sleep(seconds)

    @property
    def were_restarted(self) -> bool:
        return any(life > 1 for life in self._lives)

    def loss(self) -> str:
        """What has happened to one of them since `await_up`; empty if nothing is known to have."""
        return next((each.reason for each, life in zip(self._all, self._lives) if each.life != life), "")

    def confirm(self) -> str:
        """As `loss`, but sure: it waits for a health check that begins after this call."""
        now, seconds = time.monotonic_ns(), 0.0005
        for each in self._all:
            each.ask_for_check()
        while any(each.healthy_ns < now for each in self._all) and not self.loss():
            self._pause(seconds)
            seconds = min(0.02, seconds * 1.5)
        if loss := self.loss():
            return loss
        for each, life in zip(self._all, self._lives):
            each.note_served(life)
        return ""

    def addresses(self) -> dict[str, str]:
        return {slot: value for each in self._all for slot, value in each.addresses().items()}

    def env(self) -> dict[str, str]:
        return {name: each.fill(value, self._inputs) for each in self._all for name, value in each.env.items()}


def port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme in ("https", "wss") else 80)


def mask_for(spec: dict[str, Any]) -> Mask:
    """Masks the job's credentials, and any that stand in a service's `env`."""
    given = {name: value for each in spec["sidecars"] for name, value in each["env"].items()}
    return Mask({**credentials(given, (), spec["not_secret"]), **of_job(spec)})
