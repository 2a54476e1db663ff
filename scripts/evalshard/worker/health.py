"""Asks a service whether it is healthy, and finds out whose server answered."""

from __future__ import annotations

import contextlib
import http.client
import os
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Collection
from urllib.parse import urlsplit

from .daemon_guard import CLIENTS, ENGINES, NOTES
from .processes import descendants
from .services import port_of

# The answers of `ask`. BUSY is a reply that says "later", and SILENT is none in time.
HEALTHY, BUSY, SILENT, REFUSED, BROKEN = "healthy", "busy", "silent", "refused", "broken"
# A quick 503 is an error: vLLM and `transformers serve` give it when their engine is dead, llama.cpp while it loads.
# One that took this long only says "later": SGLang gives it after waiting in vain for a token, as under a long prompt.
SLOW_S = 5.0
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_LISTENING = "0A"


def ask(url: str, statuses: Collection[int], timeout_s: float, *, is_remote: bool = False) -> str:
    """`statuses` count as healthy, beside success. Only a remote server is asked through the environment's proxy."""
    parts, began = urlsplit(url), time.monotonic()
    try:
        if parts.scheme == "tcp":
            socket.create_connection((parts.hostname, port_of(url)), timeout_s).close()
        else:
            proxies = urllib.request.ProxyHandler(None if is_remote and parts.hostname not in _LOOPBACK else {})
            with urllib.request.build_opener(proxies).open(url, timeout=timeout_s) as reply:
                reply.read1(1 << 16)
    except urllib.error.HTTPError as error:
        if error.code in statuses:
            return HEALTHY
        is_busy = error.code == 429 or (error.code == 503 and time.monotonic() - began > SLOW_S)
        return BUSY if is_busy else BROKEN
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ConnectionRefusedError):
            return REFUSED
        return SILENT if isinstance(cause, socket.timeout) else BROKEN
    return HEALTHY


def listeners(port: int) -> set[str]:
    """The sockets that listen on this machine's port, named as in /proc/PID/fd."""
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING and fields[1].endswith(f":{port:04X}"):
                    found.add(f"socket:[{fields[9]}]")
    return found


def _living() -> dict[int, tuple[str, float]]:
    """The name and the CPU seconds of each process below this one."""
    found = {}
    for pid in descendants():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", errors="replace") as stat:
            name, _, rest = stat.read().partition("(")[2].rpartition(")")
            fields = rest.split()
            if fields and fields[0] != "Z":
                found[pid] = (name, sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"))
    return found


def _has_called_daemon() -> bool:
    return os.path.exists(os.environ.get(NOTES, ""))


def has_unguarded_client() -> bool:
    """Whether a process below this one runs a container that did not get our label."""
    for pid, (name, _) in _living().items() if NOTES in os.environ and not _has_called_daemon() else ():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            program, *words = file.read().split(b"\0")
            # A wrapper has its engine's name too, but is run by a shell.
            is_client = name in (*ENGINES, "docker-compose") and os.path.basename(program) == name.encode()
            if is_client and (b"run" in words or b"up" in words):
                return not _has_called_daemon()
    return False


def cpu_seconds() -> float | None:
    """What the processes below this one have used; None if the server is not among them."""
    processes = _living().values()
    if not processes or _has_called_daemon() or any(name in CLIENTS for name, _ in processes):
        return None
    return sum(seconds for _, seconds in processes)


def is_anothers(port: int) -> bool:
    """Whether a process that is surely not below this one listens on the port."""
    strangers, processes = listeners(port), _living()
    if _has_called_daemon() or any(name in CLIENTS for name, _ in processes.values()):
        return False  # A daemon has started the server, so its sockets cannot be told from a stranger's.
    for pid in processes:
        try:
            numbers = os.listdir(f"/proc/{pid}/fd")
        except PermissionError:
            return False
        except OSError:
            continue
        for number in numbers:
            with contextlib.suppress(OSError):
                strangers.discard(os.readlink(f"/proc/{pid}/fd/{number}"))
    # A socket that closed while we looked was ours.
    return bool(strangers and strangers & listeners(port))
