"""Inputs that are frozen by digest."""

import os
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from evalshard.model.config import Asset
from evalshard.model.plan import FrozenAsset
from evalshard.support import files
from evalshard.support.errors import abbreviate
from evalshard.support.glob_index import GlobIndex
from evalshard.worker.evidence import file_sha256


def members(path: Path, counted: Collection[str] = ()) -> dict[str, Path]:
    """A folder's files by relative path, following links. A single file gets the name "".

    If `counted` names any files, only those are looked for.
    """
    if counted:
        return {name: path / name for name in counted if (path / name).is_file()}
    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    paths = (Path(parent, name) for parent, _, names in os.walk(path, followlinks=True) for name in names)
    return {str(each.relative_to(path)): each for each in sorted(paths) if each.is_file()}


def first_change(path: Path, after: float, counted: Collection[str] = ()) -> float:
    """The time of the first change to the asset's files, folders or links since `after`; `after` if there is none."""
    found = [path / name for name in counted] or list(members(path).values())
    parts = {path, *found, *(folder for each in found for folder in each.parents if folder.is_relative_to(path))}
    times = [stat.st_ctime for each in parts if each.exists() for stat in (each.stat(), each.lstat())]
    return min((each for each in times if each > after), default=after)


def unmeasured(asset: Asset | FrozenAsset) -> FrozenAsset:
    return FrozenAsset(path=asset.path, sha256=asset.sha256, rows=asset.rows, mounts=asset.mounts)


def measure(
    asset: Asset | FrozenAsset, workdir: Path, earlier: FrozenAsset | None = None, *, counted: Collection[str] = ()
) -> FrozenAsset:
    """The asset as it is now. Its digest is "" if it is missing; a folder's covers its files' names and digests.

    If `counted` names any files, others that were added since are left out.
    """
    found = members(workdir / Path(asset.path).expanduser(), counted)
    stats = {name: path.stat() for name, path in found.items()}
    stamp = files.digest({name: (each.st_ino, each.st_size, each.st_ctime_ns) for name, each in stats.items()})
    if earlier and earlier.stamp == stamp and earlier.files:
        digests = earlier.files
    else:
        digests = {name: file_sha256(path) for name, path in found.items()}
    sha256 = digests.get("") or (files.digest(digests) if digests else "")
    return replace(unmeasured(asset), sha256=sha256, stamp=stamp, files=digests)


def changed_files(old: Asset | FrozenAsset, new: FrozenAsset) -> list[str] | None:
    """The files of `old` that differ in `new`, or are gone. None if `old` does not list its files."""
    if not isinstance(old, FrozenAsset) or not old.files:
        return None
    return [os.path.join(old.path, name).rstrip("/") for name in old.files if old.files[name] != new.files.get(name)]


def fault(asset: Asset | FrozenAsset, now: FrozenAsset) -> str:
    if not now.sha256:
        return f"asset {asset.path} is missing or empty"
    if asset.sha256 and now.sha256 != asset.sha256:
        names = changed_files(asset, now)
        return f"asset {asset.path} has the digest {now.sha256}, not {asset.sha256}" + (
            f": {abbreviate(names)} changed" if names else ""
        )
    return ""


def freeze(
    wanted: Mapping[str, Asset | FrozenAsset], workdir: Path, earlier: Mapping[str, FrozenAsset]
) -> dict[str, FrozenAsset]:
    """Return the assets for the plan. A known digest is never replaced."""
    frozen = {}
    for name, asset in wanted.items():
        before = earlier.get(name)
        # An asset that is wanted with the digest that it had keeps the files that it had.
        counted = before.files if before and before.sha256 == asset.sha256 else {}
        frozen[name] = now = measure(asset, workdir, before, counted=counted)
        if fault(asset, now):
            frozen[name] = replace(unmeasured(asset), files=dict(counted))
    return frozen


class _Users:
    """Finds a row's assets in a time that does not grow with the number of globs."""

    def __init__(self, assets: Mapping[str, FrozenAsset]) -> None:
        self.assets = assets
        self._by_glob: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for place, (name, asset) in enumerate(assets.items()):
            for glob in asset.rows:
                self._by_glob[glob].append((place, name))
        self._index = GlobIndex(self._by_glob)

    def names(self, row_id: str) -> list[str]:
        found = {each for glob in self._index.matching(row_id) for each in self._by_glob[glob]}
        return [name for _, name in sorted(found)]


# A command sees the assets of few plans. They are recognised by identity, since comparing them would read every glob.
_recent: deque[_Users] = deque(maxlen=8)


def used_by(row_id: str, assets: Mapping[str, FrozenAsset]) -> dict[str, str]:
    """The digests of the row's assets. `assets` must not be changed after a call."""
    users = next((each for each in _recent.copy() if each.assets is assets), None)
    if users is None:
        _recent.appendleft(users := _Users(assets))
    return {name: assets[name].sha256 for name in users.names(row_id)}
