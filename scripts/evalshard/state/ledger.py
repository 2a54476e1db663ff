"""The append-only ledger. Each line's digest covers the line before it, so an edit anywhere shows."""

import fcntl
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from evalshard.model.receipts import EVENTS, AnyReceipt, Receipt
from evalshard.support import locks
from evalshard.support.errors import UserError
from evalshard.support.files import encode
from evalshard.worker.evidence import now, sha256, write_all

# A line ends with the 64 digits of its chain, then `"}`. The chain digests all that comes before them.
_CHAIN_END = 66


class _Link(msgspec.Struct, gc=False):
    """The keys of a line that every release can read, whatever its event."""

    event: str
    # A line without one is whole, so it counts as changed and not as cut short.
    chain: str = ""


_decode_link = msgspec.json.Decoder(_Link).decode
_decode_receipt = msgspec.json.Decoder(AnyReceipt).decode


class Ledger:
    """Threads, processes and hosts may append to one ledger; each sees the others' lines before it adds its own."""

    def __init__(self, path: Path, listener: Callable[[Receipt, str], None]) -> None:
        """`listener` is given each receipt and its chain digest, in order, up to the first broken line."""
        self.path = path
        self.run_id = ""
        self.chain = ""
        self.chains: set[str] = set()
        self.broken_lines: list[int] = []
        self.lock = threading.RLock()
        self._listener = listener
        self._offset = self._line = 0
        self._torn = False

    def refresh(self) -> None:
        """Read the lines that have been appended since the last call."""
        with self.lock:
            try:
                if self.path.stat().st_size > self._offset:
                    with self.path.open("rb") as file:
                        self._read(file.fileno())
            except FileNotFoundError:
                pass

    def append(self, *receipts: Receipt, durable: bool = False, check: Callable[[], None] | None = None) -> None:
        """With `durable`, the receipts are on the disk before anyone acts on them.

        `check` may raise to refuse them. It runs once all earlier lines are read, and before anyone can add another.
        """
        with self.lock, locks.mutex(self.path.with_suffix(".lock")) as ours:
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                # This also keeps out a container on this host, whose processes the mutex cannot see.
                locks.flock(fd, fcntl.LOCK_EX)
                locks.Lease.require_still_ours(self.path.parent)
                self._read(fd)
                if check:
                    check()
                if self._torn:
                    write_all(fd, b"\n")
                    self._read(fd)
                chain, at, lines = self.chain, now(), []
                for receipt in receipts:
                    content = encode(replace(receipt, at=at, run_id=self.run_id))[:-1] + b',"chain":"'
                    chain = sha256(chain.encode() + content)
                    lines.append(content + chain.encode() + b'"}\n')
                if not ours.exists():
                    raise UserError(f"this process was suspended while it wrote to {self.path}; run the command again")
                write_all(fd, b"".join(lines))
                if durable:
                    os.fsync(fd)
                self._read(fd)
            except OSError as error:
                error.filename = str(self.path)
                raise
            finally:
                os.close(fd)

    def _read(self, fd: int) -> None:
        *lines, rest = os.pread(fd, max(0, os.fstat(fd).st_size - self._offset), self._offset).split(b"\n")
        self._torn = bool(rest)
        for line in lines:
            self._take(line)
            self._offset += len(line) + 1
            self._line += 1

    def _take(self, line: bytes) -> None:
        try:
            link = _decode_link(line)
        except (msgspec.DecodeError, UnicodeError):
            # Skip a line whose write was cut short. If a whole line was damaged, the next line's chain shows that.
            return
        digest = hashlib.sha256(self.chain.encode())
        digest.update(memoryview(line)[:-_CHAIN_END])  # A line can have megabytes, so it is not copied.
        if link.chain != digest.hexdigest():
            self.broken_lines.append(self._line + 1)
        # An event of a later release keeps its place in the chain, and is otherwise skipped.
        receipt = self._receipt(line) if link.event in EVENTS and not self.broken_lines else None
        self.chain = link.chain
        self.chains.add(link.chain)
        if receipt:
            self._listener(receipt, link.chain)

    def _receipt(self, line: bytes) -> Receipt:
        try:
            receipt: Receipt = _decode_receipt(line)
        except msgspec.ValidationError as error:
            raise UserError(
                f"{self.path}: line {self._line + 1} was written by a newer evalshard ({error}); upgrade to open it"
            ) from None
        return receipt
