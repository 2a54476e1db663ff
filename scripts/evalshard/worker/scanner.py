"""Searches a file, and the archives inside it, for every spelling of some credentials."""

from __future__ import annotations

import contextlib
import io
import os
import re
import struct
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import IO, Any

from .credentials import spellings

# Asking for more makes each read of a small file map and unmap memory.
CHUNK = 1 << 16
MAX_DEPTH = 8
# An archive may unpack to this many times its size, or to the floor if that is more.
MAX_RATIO, UNPACKED_FLOOR = 200, 4 << 30
MAX_NESTED_ZIP_BYTES = 1 << 30
ZSTD, _ZIP = b"\x28\xb5\x2f\xfd", b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<6xHH16xHH")
# Stored, Deflate, Deflate64, bzip2, LZMA and Zstandard. With any other, what looks like a header is taken for data.
_ZIP_METHODS = (0, 8, 9, 12, 14, 93)
# A flag of a zip file's member. Such a member gives nothing away, so it is not searched.
_ENCRYPTED = 1


class Unsearchable(Exception):
    """Part of a file cannot be searched."""


class TooLarge(Unsearchable):
    """An archive is past the limits."""


class Scanner:
    """Needs only the standard library, and threads may share one. The driver's subclass also reads Zstandard."""

    streams: dict[bytes, str] = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", ZSTD: "compression.zstd"}
    zip_module = "zipfile"

    def __init__(self, secrets: Mapping[str, str]) -> None:
        pairs = [(text, name) for name, value in sorted(secrets.items()) for text in spellings(value)]
        self._pairs = pairs
        self.overlap = max((len(text) for text, _ in pairs), default=1)

    def in_bytes(self, data: bytes) -> set[str]:
        return {name for text, name in self._pairs if text in data}

    def in_file(self, path: str) -> set[str]:
        """The credentials that a file holds. Raises `Unsearchable` if it shows none but was not wholly searched."""
        fd = os.open(path, os.O_RDONLY)
        try:
            found, tail = set(), b""
            head = chunk = os.read(fd, CHUNK)
            while chunk:
                found |= self.in_bytes(data := tail + chunk)
                tail, chunk = data[-self.overlap :], os.read(fd, CHUNK)
            if head and _is_archive(head):
                self._in_archive(head, fd, found)
        finally:
            os.close(fd)
        return found

    def _in_archive(self, head: bytes, fd: int, found: set[str]) -> None:
        unpacking = _Unpacking(found, os.fstat(fd).st_size)
        os.lseek(fd, 0, os.SEEK_SET)
        with open(fd, "rb", closefd=False) as file:
            try:
                self._unpack(head, file, unpacking, 1)
            except Unsearchable:
                if not found:
                    raise

    def _unpack(self, head: bytes, stream: IO[bytes], unpacking: _Unpacking, depth: int) -> None:
        """Search an archive as far as it can be read, since a truncated one may still hold a credential."""
        if depth > MAX_DEPTH:
            raise TooLarge(f"holds archives nested more than {MAX_DEPTH} deep")
        with _as_far_as_readable():
            for open_member in self._members(head, stream):
                with _as_far_as_readable():
                    tapped = io.BufferedReader(_Tap(open_member(), self, unpacking), CHUNK)
                    inner = tapped.peek(512)
                    if _is_archive(inner):
                        self._unpack(inner, tapped, unpacking, depth + 1)
                    while tapped.read1(CHUNK):
                        pass

    def _members(self, head: bytes, stream: IO[bytes]) -> Iterator[Callable[[], Any]]:
        if head.startswith(_ZIP):
            if not stream.seekable():
                stream = io.BytesIO(stream.read(MAX_NESTED_ZIP_BYTES + 1))
                if len(stream.getbuffer()) > MAX_NESTED_ZIP_BYTES:
                    raise TooLarge(f"holds a zip file of over {MAX_NESTED_ZIP_BYTES >> 30} GiB")
            yield from _zip_members(import_module(self.zip_module), stream)
        elif module := next((module for magic, module in self.streams.items() if head.startswith(magic)), None):
            yield partial(import_module(module).open, stream)
        else:
            with import_module("tarfile").open(fileobj=stream, mode="r|") as tar:
                yield from (partial(tar.extractfile, info) for info in tar if info.isfile())


class _Unpacking:
    """What has been found in one file, and how much more of it may be unpacked."""

    def __init__(self, found: set[str], file_size: int) -> None:
        self.found, self._budget = found, max(UNPACKED_FLOOR, MAX_RATIO * file_size)

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise TooLarge(f"unpacks to over {UNPACKED_FLOOR >> 30} GiB and {MAX_RATIO} times its size")


class _Tap(io.RawIOBase):
    """Searches all that is read through it."""

    def __init__(self, source: Any, scanner: Scanner, unpacking: _Unpacking) -> None:
        self._source, self._scanner, self._unpacking, self._tail = source, scanner, unpacking, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Read in small steps, so that an error near the end of a damaged stream does not hide what came before it.
        chunk = self._source.read1(len(buffer))
        self._unpacking.spend(len(chunk))
        self._unpacking.found |= self._scanner.in_bytes(self._tail + chunk)
        self._tail = (self._tail + chunk)[-self._scanner.overlap :]
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _zip_members(zipfile: Any, stream: IO[bytes]) -> Iterator[Callable[[], Any]]:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        yield from _members_by_headers(zipfile, stream)
        return
    with archive:
        yield from (partial(archive.open, info) for info in archive.infolist() if not info.flag_bits & _ENCRYPTED)


def _members_by_headers(zipfile: Any, stream: IO[bytes]) -> Iterator[Callable[[], Any]]:
    """The members of a zip file without a directory. That is written last, so a killed writer leaves none."""
    starts, size, tail = [], stream.seek(0), b""
    while chunk := stream.read(CHUNK):
        starts += [size - len(tail) + match.start() for match in re.finditer(_ZIP, tail + chunk)]
        size, tail = size + len(chunk), chunk[1 - len(_ZIP) :]
    for index, start in enumerate(starts):
        stream.seek(start)
        flags, method, name_bytes, extra_bytes = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        if method in _ZIP_METHODS and not flags & _ENCRYPTED:
            # The header may lack the member's size. Compressed data marks its own end, and stored data does not.
            end = starts[index + 1] if method == zipfile.ZIP_STORED and index + 1 < len(starts) else size
            info = zipfile.ZipInfo()
            info.compress_type, info.file_size = method, sys.maxsize
            info.compress_size = end - stream.seek(name_bytes + extra_bytes, io.SEEK_CUR)
            yield partial(zipfile.ZipExtFile, stream, "r", info)


def _is_archive(head: bytes) -> bool:
    return head.startswith((_ZIP, *Scanner.streams)) or head[257:262] == b"ustar"


@contextlib.contextmanager
def _as_far_as_readable() -> Iterator[None]:
    try:
        yield
    except (Unsearchable, MemoryError):
        raise
    except (ImportError, NotImplementedError):
        raise Unsearchable("is compressed in a way that cannot be read here") from None
    except Exception:
        pass  # The archive is damaged from here on. Each library has errors of its own for that.


def walk(folder: str, skip: Container[str] = (), each: Callable[..., Iterable[Any]] = map) -> list[os.DirEntry[str]]:
    """List the files under a folder, and the folders that cannot be listed. It may change meanwhile.

    `each` applies a function to a list, which the driver does with overlapping calls.
    """
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except (FileNotFoundError, NotADirectoryError):
        return []

    def below(entry: os.DirEntry[str]) -> list[os.DirEntry[str]]:
        return walk(entry.path, skip, each) if os.access(entry.path, os.R_OK | os.X_OK) else [entry]

    folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False) and entry.path not in skip]
    found = [entry for entry in entries if entry.is_file(follow_symlinks=False)]
    return found + [entry for listed in each(below, folders) for entry in listed]
