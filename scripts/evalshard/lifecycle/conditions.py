"""Looks at the variables, services and inputs that rows depend on, and records them in the ledger."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from evalshard.backends.pool import Pool
from evalshard.manifest.rows import Row
from evalshard.model import assets, named_paths
from evalshard.model.config import Config
from evalshard.model.identity import Conditions, service_digest, variable_digests
from evalshard.model.named_paths import Project
from evalshard.model.plan import Plan
from evalshard.model.receipts import Looked
from evalshard.model.snapshot import Listing
from evalshard.model.versions import MOST_NAMED, Fingerprint, Fingerprints, Version, full_name
from evalshard.placement.planner import choose, chooser
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.worker import evidence, fingerprints

T = TypeVar("T")


def declared_variables(row: Row, settings: Plan | Config, pool: Pool) -> dict[str, str]:
    """The values in this environment of the variables that are declared for the row."""
    names = (name for name in (*settings.secrets, *row.env_names) if name not in pool.own_secrets)
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def services(needs: Iterable[str], pool: Pool) -> dict[str, str]:
    used = {need: pool.sidecars[need] for need in needs if need in pool.sidecars}
    return {name: service_digest(each.command, each.env, each.health_url) for name, each in used.items()}


def today(row: Row, settings: Plan | Config, pool: Pool) -> Conditions:
    """The variables and services that the row would get on this pool now."""
    values = declared_variables(row, settings, pool)
    return Conditions(
        variables=variable_digests(values, (*settings.secrets, *row.secrets, *row.service_secrets), settings.not_secret)
        if values
        else {},
        services=services(row.needs, pool),
    )


def service_words(row: Row, pool: Pool) -> list[str]:
    """What may be a path in the command or variables of the row's services, and their `inputs`."""
    used = [pool.sidecars[need] for need in row.needs if need in pool.sidecars]
    words = [word for each in used for word in named_paths.candidates([*each.command, *each.env.values()])]
    for service in row.services:
        words += named_paths.candidates(service.argv) if service.argv else []
        words += [*(piece for _, value in service.env for piece in named_paths.pieces(value)), *service.reads]
    return words


def row_words(row: Row, settings: Plan | Config, pool: Pool) -> list[str]:
    """What may be a path in the row's command, variables or `inputs`."""
    words = named_paths.candidates(row.argv)
    if row.env or settings.secrets or row.env_names:
        values = declared_variables(row, settings, pool)
        plain = [
            values[name]
            for name in variable_digests(
                values, (*settings.secrets, *row.secrets, *row.service_secrets), settings.not_secret
            )
        ]
        words += [piece for value in (*plain, *row.env.values()) for piece in named_paths.pieces(value)]
    # A match is an input even if the command names it only by its step.
    unnamed = [path for path in row.matched if not any(word.startswith(path) for word in words)] if row.matched else ()
    return [*words, *row.reads, *unnamed]


def project_of(run: Run, code: Listing | None = None) -> Project:
    plan = run.plan
    listing = code or _listing(run.layout.code_listing.absolute(), plan.code.listing_sha256)
    paths = [asset.path for asset in plan.assets.values()]
    return Project(Path(plan.code.workdir), run.layout.root, listing, paths)


@lru_cache(maxsize=4)
def _listing(path: Path, _sha256: str) -> Listing:
    """Cached by its digest, since each job needs it, and that of a large repository is slow to read."""
    return files.read(path, Listing)


def readers(
    project: Project,
    rows: Iterable[Row],
    settings: Plan | Config,
    pools: Mapping[str, Pool],
    *,
    absent_too: bool = False,
    on_this_disk: bool = False,
) -> dict[str, list[Row]]:
    """The inputs on this machine that the rows name, each with those rows.

    `absent_too` adds paths that may appear. `on_this_disk` leaves out rows whose jobs have their own file system.
    """
    found, names, choice_for = defaultdict(list), dict[str, str](), chooser(pools)
    for row in rows:
        if (pool := pools.get(choice_for(row)[0])) is None:
            continue
        if on_this_disk and not (
            pool.SHARES_DISK or any(pools[each].SHARES_DISK for each in pool.overflow if each in pools)
        ):
            continue
        for word in row_words(row, settings, pool) + (service_words(row, pool) if row.needs or row.services else []):
            if word not in names:
                may_exist = project.may_exist(word)
                name = project.name(word) if word and (absent_too or may_exist) else ""
                absent = absent_too and not (may_exist and os.path.exists(os.path.join(project.workdir, name)))
                names[word] = name if name and (absent or project.is_input(name)) else ""
            if (name := names[word]) and not (row.ignored_inputs and fingerprints.is_ignored(name, row.ignored_inputs)):
                found[name].append(row)
    return found


def ignored_by(rows: Iterable[Row]) -> tuple[str, ...]:
    """The caches that these rows name. One row's word is enough, since rows that share a path share its versions."""
    return tuple(sorted({glob for row in rows for glob in row.ignored_inputs}))


def look_at(project: Project, base: Path, path: str, rows: Iterable[Row]) -> Fingerprint | None:
    """The path's fingerprint as rows that start in `base` would find it."""
    found = fingerprints.look(os.path.join(base, path), ignored_by(rows), {})
    return found and without_code(project, path, found)


def without_code(project: Project, path: str, found: Fingerprint) -> Fingerprint:
    kept = {name: each for name, each in found["files"].items() if not project.is_code(full_name(path, name))}
    return found | {"files": kept}


class Recorder:
    """Gathers what one look has found, and appends what is news to the ledger. Hold the ledger's lock meanwhile."""

    def __init__(self, run: Run) -> None:
        self.run, self.current, self.store = run, run.history.current, Fingerprints(run.layout.inputs)
        self._inputs: dict[str, str] = {}
        self._versions: dict[str, list[Version]] = defaultdict(list)
        self._added: dict[str, tuple[str, ...]] = {}

    def see(self, path: str, found: Fingerprint) -> str:
        """Take the fingerprint as the path's present state, and return its version."""
        known = [*self.current.versions.get(path, ()), *self._versions[path]]
        version = self.store.version_of(path, found, known)
        if version not in known:
            self._versions[path].append(version)
        self._inputs[path] = version.id
        self.note_added(path, found["files"].keys() - self.store[version.id]["files"].keys())
        return version.id

    def note_added(self, path: str, names: set[str]) -> None:
        if added := sorted(names - {""}):
            self._added[path] = tuple(full_name(path, evidence.printable(name)) for name in added[:MOST_NAMED])

    def commit(self, variables: Mapping[str, str] = {}, by_pool: Mapping[str, dict[str, str]] = {}) -> None:
        run, current = self.run, self.current
        versions = tuple(each for versions in self._versions.values() for each in versions)
        receipt = Looked(
            variables=_news(variables, current.variables),
            services={
                pool: new for pool, now in by_pool.items() if (new := _news(now, current.services.get(pool, {})))
            },
            inputs=_news(self._inputs, current.inputs),
            added=_news(self._added, current.added),
            versions=versions,
            files={run.layout.relative(self.store.path(each.id)): self.store.save(each.id) for each in versions},
        )
        if receipt != Looked():
            run.ledger.append(receipt, durable=True)


def _news(now: Mapping[str, T], before: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in now.items() if before.get(name) != value}


def look(run: Run, pools: Mapping[str, Pool], *, starting: bool) -> None:
    """Record how the variables, services and inputs are now. One that is unset or gone keeps its last state.

    When work is `starting`, the paths that exist become inputs. What appears later may be a row's output.
    """
    settings = run.plan
    current, variables, by_pool = run.history.current, dict[str, str](), dict[str, dict[str, str]]()
    is_watched = current.variables or current.services or current.inputs or settings.assets
    if not (starting or is_watched) or not run.has_listing:
        return
    for attempt in run.history.all_attempts():
        given = (
            [attempt.opened.conditions, *(each.conditions for each in attempt.closed.conditions)]
            if attempt.closed
            else []
        )
        if any(was and (was.variables or was.services) for was in given):
            row, name = run.representative_row(run.shards[attempt.shard_id]), attempt.opened.pool
            if pool := pools.get(name) or pools.get(choose(row, pools)[0]):
                now = today(row, settings, pool)
                variables |= now.variables
                by_pool.setdefault(name, {}).update(now.services)
    rows = run.rows.values() if starting or current.inputs else ()
    look_at_inputs(run, pools, rows, starting=starting, variables=variables, by_pool=by_pool)


def look_at_inputs(
    run: Run,
    pools: Mapping[str, Pool],
    of_rows: Iterable[Row],
    *,
    starting: bool = False,
    variables: Mapping[str, str] = {},
    by_pool: Mapping[str, dict[str, str]] = {},
) -> None:
    """Record how these rows' inputs are now, together with the variables and services given."""
    project, current, found, of_rows = project_of(run), run.history.current, {}, list(of_rows)
    named = readers(project, of_rows, run.plan, pools, on_this_disk=True)
    # This machine has found a match, so it sees that one also where a job has it on a volume.
    for path, rows in readers(project, [row for row in of_rows if row.matched], run.plan, pools).items():
        full = os.path.join(project.workdir, path)
        if path not in named and any(full.startswith(each) for each in rows[0].matched):
            named[path] = rows
            if full in current.inputs:
                named[full] = named.pop(path)
    for path, rows in named.items():
        if path in current.inputs or (starting and not _may_be_output(run, path, rows)):
            # A path in an ignored folder may not be linked into the snapshot yet.
            base = run.workdir if (run.workdir / path).exists() else Path(project.workdir)
            found[path] = look_at(project, base, path, rows)
    in_assets = {
        asset.path: assets.members(Path(project.workdir, os.path.expanduser(asset.path))).keys() - asset.files.keys()
        for asset in run.plan.assets.values()
        if asset.files
    }
    with run.ledger.lock:
        recorder = Recorder(run)
        for path, names in in_assets.items():
            recorder.note_added(path, names)
        for path, fingerprint in found.items():
            if fingerprint:
                recorder.see(path, fingerprint)
        recorder.commit(variables, by_pool)


def _may_be_output(run: Run, path: str, rows: Iterable[Row]) -> bool:
    """Whether a path that was not there at first may have been made by one of the rows that name it."""
    sent = {each for row in rows for each in run.history.attempts_of.get(row.id, ()) if each.opened.state != "reused"}
    made = os.stat(os.path.join(run.plan.code.workdir, path)).st_ctime if sent else 0
    return any(not each.closed or made <= files.seconds(each.closed.at) for each in sent)
