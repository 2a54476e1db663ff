"""A bundle is a file or folder that is staged whole, under the digest of its content."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evalshard.support import files
from evalshard.worker import archives, evidence, store
from evalshard.worker.archives import Item


class Link(NamedTuple):
    target: str


Source = Path | bytes | Link


def source_of(path: Path | os.DirEntry[str]) -> Source:
    return Link(os.readlink(path)) if path.is_symlink() else Path(path)


def source_digest(source: Source) -> str:
    if isinstance(source, Link):
        return evidence.LINK + evidence.printable(source.target)
    return evidence.sha256(source) if isinstance(source, bytes) else evidence.file_sha256(source)


@dataclass(frozen=True, eq=False)
class Bundle:
    kind: str
    digest: str
    # By relative name. A single file has the name "".
    members: Mapping[str, Source]

    @classmethod
    def of(cls, kind: str, members: Mapping[str, Source], known: Mapping[str, str] = {}) -> "Bundle":
        """Make a bundle. Members with a `known` digest are not read here; the job verifies them against it."""
        digests = {evidence.printable(name): source for name, source in members.items()}
        listing = {name: known.get(name) or source_digest(source) for name, source in digests.items()}
        return cls(kind, archives.listing_digest(listing), members)

    @cached_property
    def key(self) -> str:
        """The bundle's path in the store. It also depends on which files are executable, since the digest does not."""
        runnable = sorted(
            evidence.printable(name)
            for name, source in self.members.items()
            if isinstance(source, Path) and os.access(source, os.X_OK)
        )
        return f"{self.kind}/by-sha256/{self.digest}" + (f"-{files.digest(runnable)[:8]}" if runnable else "")

    def items(self) -> Iterator[Item]:
        if "" not in self.members:
            yield Item(store.DATA)
        for member, source in sorted(self.members.items()):
            name = f"{store.DATA}/{member}".rstrip("/")
            if isinstance(source, Link):
                yield Item(name, target=source.target)
            elif isinstance(source, bytes):
                yield Item(name, io.BytesIO(source), len(source))
            else:
                with source.open("rb") as file:
                    yield archives.file_item(name, file)

    def write_archive(self, folder: Path) -> None:
        """Write the archive and then its marker, after making sure that no file has changed since it was digested."""
        if Bundle.of(self.kind, self.members).digest != self.digest:
            raise archives.BadArchive("their digest no longer matches")
        partial = folder / f"{store.ARCHIVE}.{os.urandom(6).hex()}.partial"
        with partial.open("wb") as file:
            archives.pack(self.items(), file)
        store.share(str(partial), 0o444)
        digest = evidence.file_sha256(partial)
        partial.replace(folder / store.ARCHIVE)
        files.write(folder / store.ARCHIVE_MARKER, f"{digest}  {store.ARCHIVE}\n".encode())
