"""Reads a manifest for a run, whose `glob` axes keep the matches that it has seen although they are gone."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from evalshard.driver import installers
from evalshard.driver.request import Request
from evalshard.manifest import graph
from evalshard.manifest.globs import Glob, Match, ready_matches
from evalshard.manifest.outside import Outside
from evalshard.manifest.rows import Manifest, Row, narrow
from evalshard.manifest_kinds import read_manifest
from evalshard.support.errors import UserError

# By a glob's pattern, and then by name.
Matches = Mapping[str, Mapping[str, Match]]


@dataclass
class Remembered(Outside):
    known: Matches = field(default_factory=dict)
    # Whether the matches that are ready on the disk count too. In a watch, they count once they are quiet.
    looks: bool = True

    def matches_of(self, axis: Glob) -> Sequence[Match]:
        if axis not in self.matches:
            found = {name: each for name, each in self.known.get(axis.pattern, {}).items() if _is_kept(each, axis)}
            found |= {each.name: each for each in ready_matches(axis, self.workdir)} if self.looks else {}
            self.matches[axis] = sorted(found.values(), key=lambda match: match.order)
        return self.matches[axis]


class _Imagined(Outside):
    """Gives each glob one match, to show which rows would wait for its rows."""

    def matches_of(self, axis: Glob) -> Sequence[Match]:
        step = axis.every or 1
        return [Match(name=re.sub(r"[*?]+|\[.*?]", str(step), Path(axis.pattern).name), path=axis.pattern, step=step)]


def _is_kept(match: Match, axis: Glob) -> bool:
    return not axis.every or (match.step is not None and not match.step % axis.every)


def read(request: Request, path: Path, data: bytes, known: Mapping[str, Mapping[str, Match]] = {}) -> Manifest:
    """The manifest at the start of a command. A watch leaves out the rows that must wait for its end."""
    config = request.config
    looks = not config.watch or request.is_preview
    outside = Remembered(request.workdir, known=known, looks=looks, may_be_empty=bool(config.watch))
    manifest = read_manifest(path, data, config.providers, outside)
    if not config.watch:
        return manifest
    if not outside.matches:
        raise UserError(f"`watch` needs an axis such as {{glob: 'checkpoints/step-*'}}, and {path} has none")
    expected: list[Row] = []
    # Ignore errors here, since only the imagined match can have caused them.
    with contextlib.suppress(UserError):
        imagined = _Imagined(request.workdir, outside.files, may_be_empty=True)
        expected = read_manifest(path, data, config.providers, imagined).rows
    installers.refuse(request, expected)
    return without(manifest, _summing_up(expected))


def _summing_up(rows: Sequence[Row]) -> set[str]:
    """The rows that belong to no match, and wait for rows that do."""
    matched = {row.id for row in rows if row.matched}
    return {row.id for row in rows if not row.matched and not matched.isdisjoint(row.depends_on)}


def without(manifest: Manifest, postponed: set[str]) -> Manifest:
    """Postpone these rows, those that sum up the matches' rows, and all that wait for either."""
    by_id, postponed = {row.id: row for row in manifest.rows}, postponed | _summing_up(manifest.rows)
    for row_id in graph.producers_first(manifest.rows) if postponed else ():
        if not postponed.isdisjoint(by_id[row_id].depends_on):
            postponed.add(row_id)
    return replace(manifest, rows=[row for row in manifest.rows if row.id not in postponed], postponed=postponed)


def scoped(manifest: Manifest, only: Sequence[str]) -> list[Row]:
    """The manifest's rows under `only`. During a watch, a pattern may have no row yet."""
    if not only:
        return manifest.rows
    if manifest.outside.may_be_empty:
        selected = {row.id for row in manifest.rows if row.selection == "selected"}
        only = [pattern for pattern in only if graph.matching(selected, pattern)]
    return graph.scope(manifest.rows, only, manifest.path) if only else narrow(manifest.rows, set())


def news(manifest: Manifest, known: Mapping[str, Mapping[str, Match]] = {}) -> dict[str, dict[str, Match]]:
    """The manifest's matches that are not known."""
    found: dict[str, dict[str, Match]] = {}
    for axis, matches in manifest.outside.matches.items():
        for match in matches:
            if known.get(axis.pattern, {}).get(match.name) != match:
                found.setdefault(axis.pattern, {})[match.name] = match
    return found
