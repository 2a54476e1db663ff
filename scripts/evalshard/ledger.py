"""The append-only ledger. Each line's digest covers the line before it, so an edit anywhere shows."""

import fcntl
import os
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from evalshard.files import encode
from evalshard.records import Receipt
from evalshard.worker.evidence import now, sha256, write_all

# What follows a line's content: the 64 digits of its chain, then `"}`.
_CHAIN_END = 66
_decode = msgspec.json.Decoder(Receipt).decode


class Ledger:
    """Threads and processes may append to one ledger; each sees the others' lines before it adds its own."""

    def __init__(self, path: Path, listener: Callable[[Receipt], None]) -> None:
        self.path = path
        self.chain = ""
        self.chains: set[str] = set()
        self.broken_lines: list[int] = []
        self.lock = threading.RLock()
        self._listener = listener
        self._offset = self._line = 0
        self._torn = False

    def refresh(self) -> None:
        """Take in what has been appended since the last look."""
        with self.lock:
            try:
                if self.path.stat().st_size > self._offset:
                    with self.path.open("rb") as file:
                        self._read(file.fileno())
            except FileNotFoundError:
                pass

    def append(self, *receipts: Receipt, durable: bool = False) -> None:
        """With `durable`, the receipts are on the disk before anyone acts on them."""
        with self.lock:
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX)
                self._read(fd)
                if self._torn:
                    write_all(fd, b"\n")
                    self._read(fd)
                chain, at, lines = self.chain, now(), []
                for receipt in receipts:
                    content = encode(replace(receipt, at=at, chain=""))[:-2]
                    chain = sha256(chain.encode() + content)
                    lines.append(content + chain.encode() + b'"}\n')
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
            self._offset += len(line) + 1
            self._line += 1
            try:
                receipt = _decode(line)
            except (msgspec.DecodeError, UnicodeError):
                continue  # A write that was cut short. Had it been whole, the next line's chain would miss it.
            if receipt.chain != sha256(self.chain.encode() + line[:-_CHAIN_END]):
                self.broken_lines.append(self._line)
            self.chain = receipt.chain
            self.chains.add(receipt.chain)
            if not self.broken_lines:
                self._listener(receipt)
