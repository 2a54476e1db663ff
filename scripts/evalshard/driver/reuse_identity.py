"""Compares the identity of an earlier run's row with the one that it would have today, and carries it over."""

import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from evalshard.backends.base import Unreachable
from evalshard.backends.pool import Pool
from evalshard.evidence.identities import ASSET, conditions_of, identity, image_of
from evalshard.lifecycle import conditions
from evalshard.manifest.rows import Row
from evalshard.model import assets
from evalshard.model.identity import EITHER, Conditions, Difference, differences, service_digest
from evalshard.model.receipts import RowConditions
from evalshard.model.snapshot import Listing
from evalshard.model.spec import Spec
from evalshard.model.versions import EMPTY, Fingerprint, Fingerprints, full_name
from evalshard.placement.planner import choose
from evalshard.placement.site import Site
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.errors import UserError
from evalshard.worker.fingerprints import is_ignored

TODAY = "today"


def _digest_if_known(pool: Pool) -> str:
    with contextlib.suppress(UserError, Unreachable):
        return pool.image_digest()
    return ""


class Today:
    """The variables, services, inputs and images that the rows of the draft `new` would get now."""

    def __init__(self, old: Run, new: Run, site: Site, code: Listing, *, has_reason: bool) -> None:
        self.old, self.new, self.site, self.has_reason = old, new, site, has_reason
        self.project, self.store = conditions.project_of(new, code), Fingerprints(old.layout.inputs)
        self.readers = conditions.readers(self.project, new.rows.values(), new.plan, site.pools)
        self._named = defaultdict(list)
        for path, rows in self.readers.items():
            for row in rows:
                self._named[row.id].append(path)
        # By row ID, the inputs that its job saw on a volume and that this machine does not have.
        self.unseen: dict[str, list[str]] = defaultdict(list)
        # Rows whose image has the same name as today's, while one of the two digests is unknown.
        self.unknown_image: set[str] = set()
        # By row ID, today's pool and the digest of its image, where that was compared.
        self.images: dict[str, tuple[str, str]] = {}
        self._image_digest = cache(lambda name: _digest_if_known(site.pools[name]))
        # Rows of release 0.2.0 whose variables or inputs could not be compared in full.
        self.unrecorded: set[str] = set()
        # Their inputs that were written since. A time proves no change, so `reuse_reason` can excuse these.
        self.excused: list[str] = []
        self._look, self._changes, self._services = cache(self._look_at), cache(self._changed), cache(self._services_of)

    def differences(self, row: Row) -> list[Difference]:
        """How the row differs from the earlier run's. Code is left out, since a reason can excuse its change."""
        old, new, attempt = self.old, self.new, self.old.history.accepted_attempt.get(row.id)
        pool_name = choose(row, self.site.pools)[0]
        if (pool := self.site.pools.get(pool_name)) is None:
            return [Difference("image", "no pool can take it")]
        old_pool = old.plan.pools[attempt.opened.pool if attempt else old.shards[old.shard_of[row.id]].pool]
        now = conditions.today(row, new.plan, pool)
        was = conditions_of(old, row.id) or self._unrecorded(row, attempt, now)
        was = replace(was, inputs=self._comparable_inputs(row, was.inputs, has_volumes=not pool.SHARES_DISK))
        # A variable that is declared but not set here is unknown, and has not changed.
        unset = {name: was.variables[name] for name in (*new.plan.secrets, *row.env_names) if name in was.variables}
        named = self._named[row.id] if pool.SHARES_DISK else was.inputs
        # A path that the old row lacks did not exist when it ran, unless it has only now been declared.
        declared = set(map(self.project.name, row.all_reads)) - set(map(self.project.name, old.rows[row.id].all_reads))
        inputs = {path: TODAY for path in named if path in was.inputs or path in declared}
        now = replace(now, variables=unset | now.variables, inputs=inputs)
        old_image, new_image = self._images(row.id, old_pool.image, pool_name)
        found = differences(
            identity(old.plan, old.rows[row.id], was, old_image, {}),
            identity(new.plan, row, now, new_image, {}),
            self._changes,
        )
        return [each for each in found if each.part != "code"]

    def _images(self, row_id: str, old_name: str, pool_name: str) -> tuple[str, str]:
        """The row's image then and now: by digest if both are known, and otherwise by name."""
        pool = self.site.pools[pool_name]
        if (ran := image_of(self.old, row_id)) and (now := self._image_digest(pool_name)):
            self.images[row_id] = (pool_name, now)
            return ran, now
        if pool.has_image:
            self.unknown_image.add(row_id)
        return old_name, pool.image_name

    def _comparable_inputs(self, row: Row, seen: Mapping[str, str], *, has_volumes: bool) -> dict[str, str]:
        kept = {}
        for path, version_id in seen.items():
            if is_ignored(path, row.ignored_inputs) or self.project.is_asset(path) or self.project.is_code(path):
                continue
            if self._look(path):
                kept[path] = version_id
            elif self._changes(path, version_id, TODAY):
                # The path has files and is not here. That is a change, unless only the cluster ever had it.
                if has_volumes and version_id == self.old.history.current.inputs[path]:
                    self.unseen[row.id].append(path)
                else:
                    kept[path] = version_id
        return kept

    def _look_at(self, path: str) -> Fingerprint | None:
        return conditions.look_at(self.project, Path(self.project.workdir), path, self.readers.get(path, ()))

    def _changed(self, path: str, version_id: str, _today: str) -> list[str] | None:
        if path.startswith(ASSET):
            name = path.removeprefix(ASSET)
            return assets.changed_files(self.old.plan.assets[name], self.new.plan.assets[name])
        now, ignore = self._look(path) or EMPTY, conditions.ignored_by(self.readers.get(path, ()))
        if version_id:
            return self.store.changes(path, version_id, [now], ignore)
        # No version was recorded, so all that can be known is whether a file was written after the run's last job.
        ended = self._ended_at
        written = [full_name(path, name) for name, (_, time_ns, _) in now["files"].items() if time_ns > ended * 1e9]
        if self.has_reason:
            self.excused += written
            return []
        return written

    @cached_property
    def _ended_at(self) -> float:
        return max(files.seconds(each.closed.at) for each in self.old.history.all_attempts() if each.closed)

    def _unrecorded(self, row: Row, attempt: Attempt | None, now: Conditions) -> Conditions:
        """What can still be found out about a row whose conditions were not recorded."""
        if attempt is None:
            return now
        if now.variables or self._named[row.id]:
            self.unrecorded.add(row.id)
        services = self._services(attempt) if row.needs and attempt.opened.state != "reused" else now.services
        return replace(now, services=services, inputs=dict.fromkeys(self._named[row.id], ""))

    def _services_of(self, attempt: Attempt) -> dict[str, str]:
        path = self.old.layout.spec(*attempt.key)
        sidecars = files.read(path, Spec).services if path.exists() else ()
        return {each.name: service_digest(each.command, each.env, each.health_url) for each in sidecars}


def carry_over(old: Run, run: Run, row_ids: Iterable[str]) -> tuple[RowConditions, ...]:
    """Give the run the versions that these rows saw, and return the conditions to record for them."""
    alike, store, groups = defaultdict(list), Fingerprints(old.layout.inputs), []
    for row_id in row_ids:
        if was := conditions_of(old, row_id):
            alike[files.encode(was), image_of(old, row_id), run.rows[row_id].ignored_inputs].append(row_id)
    with run.ledger.lock:
        recorder, versions = conditions.Recorder(run), ChainMap[str, str]({}, run.history.current.inputs)
        for (_, image, ignore), members in alike.items():
            was = conditions_of(old, members[0])
            assert was
            # Every version that a reused row saw matches today's files, so here they all count as one.
            paths = [path for path in was.inputs if not is_ignored(path, ignore)]
            for path in (each for each in paths if each not in versions):
                found = store[was.inputs[path].partition(EITHER)[0]]
                kept = {
                    name: each for name, each in found["files"].items() if not is_ignored(full_name(path, name), ignore)
                }
                versions[path] = recorder.see(path, found | {"files": kept})
            code = was.code or old.plan.code.snapshot_sha256
            inputs = {each: versions[each] for each in paths}
            groups.append(RowConditions(tuple(members), replace(was, inputs=inputs, code=code, image=image)))
        recorder.commit()
    return tuple(groups)
