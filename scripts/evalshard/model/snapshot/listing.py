"""Lists and digests the code, and says how two such lists differ."""

import os
import re
import stat
from collections.abc import Collection
from functools import partial
from pathlib import Path

from msgspec import Struct

from evalshard.model.snapshot import names
from evalshard.model.snapshot.names import CACHES, LARGE_BYTES, named
from evalshard.support import files, git
from evalshard.worker import evidence
from evalshard.worker.redirect import IGNORES_PYTHONPATH

_SHELL_SCRIPT = re.compile(r"(^|/)([^./]+|[^/]+\.(sh|bash|zsh|sbatch|slurm|mk))$")
_REPLACES_PYTHONPATH = re.compile(r"\bPYTHONPATH *:?=(?!.*\$[{(]?PYTHONPATH)")
_COMMENT = re.compile(r"^\s*#(?!!).*", re.MULTILINE)


class Listing(Struct, frozen=True, kw_only=True):
    """ops/source/code.json: the files of the project and its repository when the run was frozen."""

    in_git: bool
    # Where the project is in its repository. Empty at the top, and if only the project's folder was listed.
    subfolder: str = ""
    code: dict[str, str]
    # Manifests, the config and profiles, which are copied but are not code.
    settings: dict[str, str] = {}
    # Ignored paths, key files, and code too large to copy.
    linked: tuple[str, ...] = ()
    # Folders that git does not know, and that may be empty.
    folders: tuple[str, ...] = ()
    # For each link to a folder outside the repository, a digest of its scripts, which are not copied.
    outside: dict[str, str] = {}
    # The digest of each of those scripts.
    outside_scripts: dict[str, str] = {}
    # Shell scripts that may lead a row past the snapshot, to the live files.
    bypassing: tuple[str, ...] = ()


def _link_digest(path: Path, top: Path) -> str:
    """A link's target, made relative if it is inside the repository.

    A link to a file outside counts as that file, unless it is large.
    """
    target = Path(os.path.realpath(path))
    if target.is_relative_to(top):
        return evidence.LINK + os.path.relpath(target, path.parent)
    if not target.is_file() or target.stat().st_size > LARGE_BYTES:
        return evidence.LINK + str(target)
    return evidence.file_sha256(path)


def _bypasses_snapshot(path: Path, top: Path) -> bool:
    """Whether a shell script names the live repository, or starts a Python that does not get our PYTHONPATH."""
    with path.open("rb") as file:
        text = _COMMENT.sub("", os.fsdecode(file.read(1 << 16)))
    if "\0" in text:
        return False
    return str(top) in text or bool(IGNORES_PYTHONPATH.search(text) or _REPLACES_PYTHONPATH.search(text))


def survey(workdir: Path, root: Path, settings: Collection[Path], frozen: Listing | None = None) -> Listing:
    """List and digest the code. Given a `frozen` listing, cover what that did, and keep its digests of large files."""
    root = root.resolve()
    prefix = git.ask(workdir, "rev-parse", "--show-prefix")
    in_git = prefix is not None and git.ask(workdir, "check-ignore", "-q", ".") is None
    subfolder = prefix.rstrip("/") if prefix and in_git and (frozen is None or frozen.subfolder) else ""
    top = names.top_of(workdir, subfolder)
    not_code = {os.path.relpath(path, workdir) for path in settings}
    code, other, linked = {}, {}, set()
    found = names.in_git(workdir, top, root) if in_git else ((path, False) for path in names.scripts(workdir))
    inside, consoles = f"{workdir}/", names.consoles()
    for path, stays in found:
        text = str(path)
        name = text.removeprefix(inside) if text.startswith(inside) else os.path.relpath(text, workdir)
        if named(name, CACHES) or f"{text}/".startswith(f"{root}/"):
            continue
        if stays:
            linked.add(name)
            continue
        status = os.lstat(text)
        is_link = stat.S_ISLNK(status.st_mode)
        digest = partial(_link_digest, path, top) if is_link else partial(evidence.file_sha256, text)
        if keys := names.key_file(name, path if is_link else None):
            linked.add(keys)
        elif name in not_code or name.startswith("profiles/") or names.is_console(name, status, consoles):
            other[name] = digest()
        elif status.st_size > LARGE_BYTES:
            known = frozen.code.get(name) if frozen and name in frozen.linked else None
            code[name] = known or digest()
            linked.add(name)
        else:
            (other if names.is_manifest(path) else code)[name] = digest()
    outside = {
        name: {
            str(each.relative_to(workdir / name)): evidence.file_sha256(each) for each in names.scripts(workdir / name)
        }
        for name, digest in code.items()
        if digest.startswith(f"{evidence.LINK}/")
    }
    untracked = git.ls(workdir, "--others", "--directory") if in_git else []
    folders = [name for name in untracked if (workdir / name).is_dir() and name not in code and not named(name, CACHES)]
    outermost = [name for name in sorted(linked) if not linked.intersection(map(str, Path(name).parents))]
    code = dict(sorted(code.items()))
    shell_scripts = [name for name in filter(_SHELL_SCRIPT.search, code) if not code[name].startswith(evidence.LINK)]
    return Listing(
        in_git=in_git,
        subfolder=subfolder,
        code=code,
        settings=other,
        linked=tuple(outermost),
        folders=tuple(name for name in folders if name not in linked),
        outside={name: files.digest(dict(sorted(scripts.items()))) for name, scripts in outside.items()},
        outside_scripts={f"{name}/{each}": digest for name in outside for each, digest in outside[name].items()},
        bypassing=tuple(name for name in shell_scripts if _bypasses_snapshot(workdir / name, top)),
    )


def differences(old: Listing, new: Listing) -> list[str]:
    listed = (old.code.keys() | new.code.keys()) - old.settings.keys() - new.settings.keys()
    return sorted(
        name
        for name in listed
        if (old.code.get(name), old.outside.get(name)) != (new.code.get(name), new.outside.get(name))
        and not names.holds_keys(name)
    )


def uncommitted(workdir: Path, listing: Listing) -> list[str]:
    top = names.top_of(workdir, listing.subfolder)
    changed = git.ask(top, "diff", "HEAD", "--name-only", "--relative", "-z")
    if changed is None:
        return list(listing.code)
    found = [*filter(None, changed.split("\0")), *git.ls(top, "--others")]
    linked = set(listing.linked) - listing.code.keys()
    return [
        name
        for name in dict.fromkeys(os.path.relpath(top / each, workdir) for each in found)
        if name not in listing.settings
        and not named(name, CACHES)
        and linked.isdisjoint((name, *map(str, Path(name).parents)))
    ]
