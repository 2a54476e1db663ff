"""What a task does around the worker when it shares no disk with the run: get and verify inputs, return outputs."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO, Any

from . import archives, evidence, store, supervisor
from .processes import STOP_SIGNALS

# Exit codes. Trying again cannot help with the first.
BAD_INPUT, NOT_RETURNED = 78, 74
TRIES, TIMEOUT_S = 5, 60


def main(order: dict[str, Any]) -> None:
    """The keys of `order` are those of evalshard.transport.staging.Order."""
    for number in STOP_SIGNALS:
        # A container's first process ignores every signal that it has no handler for.
        signal.signal(number, lambda number, _: os._exit(128 + number))
    config = f"{order['root']}/{order['config']}/{store.DATA}"
    obtain(order, order["config"])
    for key in [order["worker"], *read_json(f"{config}/{store.KEYS}")]:
        obtain(order, key)
    for path, target in order["links"].items():
        if os.path.realpath(path) != os.path.realpath(target):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
    spec = f"{config}/{store.SPEC}"
    if order["run"] and order["send"]:
        sys.exit(run_and_send(order, spec))
    if order["run"]:
        supervisor.main(spec)
    if order["guard"]:
        sys.exit(rescue(order, spec))


def read_json(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)


def obtain(order: dict[str, Any], key: str) -> None:
    def fill(folder: str) -> None:
        with open_archive(order, key) as stream:
            archives.unpack(stream, folder)

    try:
        if order["source"]:
            os.makedirs(order["root"], exist_ok=True)
            patiently(lambda: store.install(order["root"], key, fill))
        elif order["verify"]:
            store.verify(f"{order['root']}/{key}", key)
    except archives.BadArchive as error:
        say(f"the staged copy {key} is damaged: {error}. Delete that folder from the storage, and run again")
        sys.exit(BAD_INPUT)
    except OSError as error:
        say(f"cannot get {key}: {error}")
        sys.exit(1)


def open_archive(order: dict[str, Any], key: str) -> IO[bytes]:
    if os.path.isdir(order["source"]):
        return open(f"{order['source']}/{key}/{store.ARCHIVE}", "rb")
    from urllib.request import urlopen

    response: IO[bytes] = urlopen(read_json(order["source"])[key], timeout=TIMEOUT_S)
    return response


def patiently(action: Callable[[], None]) -> None:
    for pause_s in [2**number for number in range(TRIES - 1)]:
        with contextlib.suppress(OSError):
            return action()
        time.sleep(pause_s)
    return action()


def run_and_send(order: dict[str, Any], spec_path: str) -> int:
    """Whatever the worker left is returned, also after a signal to stop."""
    spec = read_json(spec_path)
    guard = hold(order["guard"]) if order["guard"] else None
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pid = os.fork()
    if not pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        supervisor.main(spec_path)

    def forward(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    status = os.waitpid(pid, 0)[1]
    if not returned(order, spec["out"]):
        return NOT_RETURNED
    if guard is not None:
        os.write(guard, b"sent")
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def hold(path: str) -> int:
    """The file appears only once it is locked."""
    fd = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT, 0o666)
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.rename(f"{path}.new", path)
    return fd


def rescue(order: dict[str, Any], spec_path: str) -> int:
    """Runs in a container beside the worker's, because running out of memory can kill a whole container at once."""
    deadline = time.monotonic() + 2 * TIMEOUT_S
    while not os.path.exists(order["guard"]):
        if time.monotonic() > deadline:
            return 0
        time.sleep(0.1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    out = read_json(spec_path)["out"]
    with open(order["guard"], "rb") as guard:
        fcntl.flock(guard, fcntl.LOCK_SH)
        return 0 if guard.read() or not os.path.isdir(out) or returned(order, out) else NOT_RETURNED


def returned(order: dict[str, Any], out: str) -> bool:
    try:
        patiently(lambda: send(order, out))
    except OSError as error:
        say(f"cannot return the results: {error}")
        return False
    return True


def send(order: dict[str, Any], out: str) -> None:
    if os.path.isdir(order["send"]):
        path = f"{order['send']}/{store.OUTPUT}"
        if os.path.exists(path):
            return say("an earlier copy of this task has returned its results, and they stand")
        with open(f"{path}.partial", "wb") as file:
            archives.pack(archives.walk(out), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.partial", path)
        return evidence.write_atomic(f"{path}.sha256", f"{evidence.file_sha256(path)}\n".encode())
    from urllib.request import Request, urlopen

    with tempfile.TemporaryFile(dir=os.path.dirname(out)) as packed:
        archives.pack(archives.walk(out), packed)
        headers = {"Content-Length": str(packed.tell()), "Content-Type": "application/x-tar"}
        packed.seek(0)
        # Read only now, since the driver renews the addresses while the rows run.
        request = Request(read_json(order["send"])[store.OUTPUT], packed, headers, method="PUT")
        urlopen(request, timeout=TIMEOUT_S).close()
    return None


def say(text: str) -> None:
    print(f"evalshard: {text}", file=sys.stderr, flush=True)
