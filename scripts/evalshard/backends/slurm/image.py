"""The digest of a SLURM pool's container image: a file, such as a .sif or a .sqsh, or a tag in a registry."""

import contextlib
import os
import time
from functools import cache
from pathlib import Path

from evalshard.backends import images
from evalshard.backends.base import Unreachable
from evalshard.support.errors import UserError
from evalshard.worker import evidence

# Login nodes often cannot reach a registry, and a run must not wait long to find that out.
TIMEOUT_S = 5.0


class ImageWatch:
    """Nothing pins the image of a SLURM job, so this looks at it before the first job and after each."""

    def __init__(self, name: str) -> None:
        self._name, self._reference = name, _reference(name)
        # The tag's digest at the last look that was answered, and when that began.
        self._seen, self._looked_at = "", 0.0
        self._has_asked = False

    def now(self) -> str:
        """The image's digest; empty if it cannot be known."""
        if not self._reference:
            return _of_file(self._name)
        began, self._has_asked = time.time(), True
        with contextlib.suppress(UserError, Unreachable):
            self._seen = images.parse(self._reference).digest or images.lookup(self._reference, TIMEOUT_S)
            self._looked_at = began
            return self._seen
        return ""

    def after_job(self, journal: Path) -> str:
        """The digest once a job has last written to its journal. Empty if that cannot be known."""
        if not self._reference:
            return _of_file_at_end(self._name, journal)
        # A registry that has never answered is not asked again.
        if not journal.exists() or (self._has_asked and not self._seen):
            return ""
        return self._seen if journal.stat().st_mtime < self._looked_at else self.now()


def _reference(name: str) -> str:
    """The image as Docker would name it; empty if it is in no such registry. Pyxis writes `registry#image`."""
    is_remote = name.startswith("docker://") or ("#" in name and not os.path.exists(name))
    return name.removeprefix("docker://").replace("#", "/") if is_remote else ""


def _of_file(path: str) -> str:
    """Empty if the image is no file. An untouched file is read only once."""
    if not os.path.isfile(path):
        return ""
    found = os.stat(path)
    return _digest(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@cache
def _digest(path: str, _stamp: tuple[int, ...]) -> str:
    return f"sha256:{evidence.file_sha256(path)}"


def _of_file_at_end(path: str, journal: Path) -> str:
    """The file's digest when a job last wrote to its journal. Empty if the file has changed since, or is gone."""
    if not os.path.isfile(path):
        return ""
    links = [each for each in (Path(path), *Path(path).parents) if each.is_symlink()]
    changed_at = max(os.lstat(each).st_ctime for each in (Path(path).resolve(), *links))
    return "" if journal.exists() and journal.stat().st_mtime < changed_at else _of_file(path)
