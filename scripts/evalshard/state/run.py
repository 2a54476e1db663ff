"""An open run folder: its plan, its rows and its ledger, as of its latest revision."""

import copy
import os
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from evalshard.manifest.rows import ProviderUse, Row
from evalshard.model.layout import Layout
from evalshard.model.plan import FORMAT, Plan, Shard
from evalshard.model.receipts import PlanSaved, Receipt, Revised
from evalshard.model.revisions import Revision, edited
from evalshard.model.spec import AttemptIdentity
from evalshard.state.history import History
from evalshard.state.ledger import Ledger
from evalshard.state.revisions import WithFormer, revised_plan, revised_rows
from evalshard.support import files
from evalshard.support.documents import decode_stored
from evalshard.support.errors import UserError, suggest
from evalshard.support.locks import Lease
from evalshard.worker.credentials import Mask, credentials, endpoints, key_files_of, searchable, suspects
from evalshard.worker.evidence import sha256

# The name under which rows that no pool can take are published.
UNPLACED = "unplaced"
_PLANNED = PlanSaved()


class Damaged(UserError):
    """The plan, the rows or the ledger are not as they were written, so nothing else can be trusted."""

    def __str__(self) -> str:
        return f"{super().__str__()}; {files.RESTORE}"


class Run:
    def __init__(self, root: Path, plan: Plan, rows: Iterable[Row]) -> None:
        self.layout = Layout(root)
        self._use_rows(WithFormer({row.id: row for row in rows}, {}))
        self.history = History()
        self.ledger = Ledger(self.layout.ledger, self._take_receipt)
        self.revisions: list[Revision] = []
        # For each row that revisions have changed: their numbers, each with the row as it was before.
        self._earlier_forms: dict[str, tuple[tuple[int, Row], ...]] = {}
        # Set while the run is being opened, which applies all of its revisions in one go.
        self._is_opening = False
        self._halts_before = 0
        self.use(plan)

    @classmethod
    def open(cls, root: Path) -> "Run":
        layout = Layout(root)
        if not layout.plan.exists():
            if layout.attempts.exists():
                raise Damaged(f"{layout.plan} is missing")
            raise UserError(_no_run(root))
        plan_data, rows_data = layout.plan.read_bytes(), files.read_if_there(layout.frozen_rows) or b""
        try:
            version = msgspec.json.decode(plan_data, type=_Versioned).format
            if version > FORMAT:
                raise UserError(f"{root} was written in format {version}, by a newer evalshard; upgrade to open it")
            plan = decode_stored(plan_data, Plan)
            plan = replace(plan, format=plan.first_format or plan.format)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Damaged(f"{layout.plan} is damaged ({error})") from None
        digest, intact = sha256(plan_data), sha256(rows_data) == plan.rows_sha256
        run = cls(root, plan, decode_stored(rows_data, list[Row]) if intact else ())
        del plan_data, rows_data  # Reading the ledger then reuses their memory, which is quicker than asking for more.
        run._is_opening = True
        run.ledger.refresh()
        run._is_opening = False
        run._halts_before = len(run.history.halts)
        if run.ledger.broken_lines:
            raise Damaged(f"{layout.ledger} was changed at or before line {run.ledger.broken_lines[0]}")
        if not run.history.planned:
            raise Damaged(f"{layout.ledger} is missing")
        # Accept any recorded plan. A receipt is written before its plan, so a kill can leave an earlier one on disk.
        if not any(digest in receipt.files.values() for receipt in run.history.planned):
            raise Damaged(f"{layout.plan} is not the plan that {layout.ledger} records")
        if not intact:
            raise Damaged(f"{layout.frozen_rows} is missing or was changed")
        run._apply([run._read_revision(receipt) for receipt in run.history.revisions])
        return run

    def _take_receipt(self, receipt: Receipt, digest: str) -> None:
        if isinstance(receipt, Revised) and not self._is_opening:
            self._apply([self._read_revision(receipt)])
        self.history.apply(receipt, digest)

    def _read_revision(self, receipt: Revised) -> Revision:
        path = self.layout.revision(receipt.number)
        data = files.read_if_there(path) or b""
        if sha256(data) not in receipt.files.values():
            raise Damaged(f"{path} is missing or was changed")
        return decode_stored(data, Revision)

    def _apply(self, revisions: Sequence[Revision]) -> None:
        if not revisions:
            return
        self.revisions = [*self.revisions, *revisions]
        self._keep_earlier_forms(revisions)
        self._use_rows(revised_rows(self.all_rows, revisions))
        later = [each for each in revisions if each.number > self.plan.revision]
        self.use(revised_plan(self.plan, self.rows, self.all_rows, later) if later else self.plan)
        vars(self).pop("consumers", None)
        if any(each.manifest for each in revisions):
            vars(self).pop("manifest_data", None)

    def _keep_earlier_forms(self, revisions: Sequence[Revision]) -> None:
        forms, latest = dict(self._earlier_forms), dict[str, Row]()
        for revision in revisions:
            for row in revision.rows:
                if before := latest.get(row.id) or self.all_rows.get(row.id) or self.all_rows.former.get(row.id):
                    forms[row.id] = (*forms.get(row.id, ()), (revision.number, before))
                latest[row.id] = row
        self._earlier_forms = forms

    def row_as_of(self, row_id: str, revision: int) -> Row:
        """The row as it was in that revision."""
        earlier = (row for changed_in, row in self._earlier_forms.get(row_id, ()) if revision < changed_in)
        return next(earlier, self.rows[row_id])

    def only_appends(self, receipt: Revised) -> bool:
        """Whether a revision only puts new rows after all others, as a watch does for a new checkpoint."""
        revision = self.revisions[receipt.number - 1]
        moves_rows = revision.manifest or revision.removed or revision.follows
        changes_outcomes = receipt.restarted or receipt.returned or receipt.rescored or receipt.edited
        earlier = (number for row in revision.rows for number, _ in self._earlier_forms.get(row.id, ()))
        return not (moves_rows or changes_outcomes or revision.number in earlier)

    def revised(self, revision: Revision) -> "Run":
        """A copy with the rows and plan of a revision that is not recorded. It shares this run's history."""
        after = copy.copy(self)
        after._apply([revision])
        return after

    def _use_rows(self, rows: WithFormer[Row]) -> None:
        self.all_rows = rows
        selected = {row_id: row for row_id, row in rows.items() if row.selection == "selected"}
        self.rows = WithFormer(selected, ChainMap(rows.former, rows))

    def use(self, plan: Plan) -> None:
        self.plan = plan
        self.ledger.run_id = plan.run_id
        self.shards = WithFormer(
            *({each.shard_id: each for each in part} for part in (plan.shards, plan.former_shards))
        )
        self.shard_of = {row_id: shard.shard_id for shard in plan.shards for row_id in shard.row_ids}
        if plan.provider_uses:
            self._update_providers(plan.provider_uses)
        # Drop the values that were cached from the previous plan.
        for name in ("env_names", "key_files", "suspects", "_suspects", "mask"):
            vars(self).pop(name, None)

    def _update_providers(self, uses: Mapping[str, ProviderUse]) -> None:
        """Replace the rows' frozen provider variables and limits with the current ones."""
        for row in list(self.all_rows.values()):
            if row.provider and (use := uses.get(row.provider.name)):
                provider = replace(row.provider, env=use.env, max_active=use.max_active)
                self.all_rows[row.id] = replace(row, provider=provider)
                if row.id in self.rows:
                    self.rows[row.id] = self.all_rows[row.id]

    def save(self, plan: Plan, receipt: PlanSaved = _PLANNED) -> None:
        """Record the plan's digest, then write the plan. A truncated ledger then shows, as it lacks that digest."""
        # Release 0.2.0 would misread a run that has revisions, so it must not take one for its own.
        is_outgrown = plan.revision and plan.format == 1
        data = files.pretty(replace(plan, format=FORMAT, first_format=1) if is_outgrown else plan)
        digests = receipt.files | {self.layout.relative(self.layout.plan): sha256(data)}
        self.ledger.append(replace(receipt, state=plan.state, files=digests), durable=True)
        files.write(self.layout.plan, data, durable=True)
        self.use(plan)

    def with_code(self, revision: int) -> "Run":
        """A read-only view of the run with the code that this revision froze."""
        if not revision:
            return self
        view = copy.copy(self)
        view.layout = self.layout.of_code(revision)
        # A dry run has neither frozen that code nor recorded when.
        code = self.plan.later_code.get(revision, self.plan.code)
        times = [each.at for each in self.history.revisions[revision - 1 : revision] if each.at]
        view.plan = replace(self.plan, code=code, created_at=times[0] if times else self.plan.created_at)
        return view

    def with_code_of(self, shard_id: str) -> "Run":
        return self.with_code(self.shards[shard_id].code) if self.plan.later_code and shard_id != UNPLACED else self

    def by_code(self) -> dict[int, "Run"]:
        return {revision: self.with_code(revision) for revision in (0, *self.plan.later_code)}

    def rows_by_code(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = defaultdict(list)
        for shard in self.plan.shards:
            found[shard.code] += shard.row_ids
        return dict(sorted(found.items()))

    @property
    def has_listing(self) -> bool:
        """Whether the code's listing is intact. If it is not, the audit says so."""
        return sha256(files.read_if_there(self.layout.code_listing) or b"") == self.plan.code.listing_sha256

    @property
    def has_scores(self) -> bool:
        """Whether scores.csv holds more than its header. Ask only once the reports are written."""
        with self.layout.scores.open("rb") as sheet:
            return bool(sheet.readline() and sheet.readline())

    @property
    def workdir(self) -> Path:
        code = self.plan.code
        return self.layout.snapshot.absolute() / code.subfolder if code.snapshot_sha256 else Path(code.workdir)

    @property
    def watches_code(self) -> bool:
        """Whether rows are led to the snapshot, and checked for changed code. In format 1 they were not."""
        return self.plan.format > 1

    @cached_property
    def manifest_data(self) -> bytes:
        """The manifest of the latest revision."""
        name = self.plan.first_manifest[0] if self.plan.first_manifest else self.plan.manifest_name
        first, edits = self.layout.manifest(name).read_bytes(), [each.manifest for each in self.revisions]
        return edited(first, (each.pieces for each in edits if each)) if any(edits) else first

    @property
    def manifest_path(self) -> Path:
        place = self.layout.latest_manifest if self.plan.first_manifest else self.layout.manifest
        return place(self.plan.manifest_name)

    @cached_property
    def env_names(self) -> tuple[str, ...]:
        """The variables declared for any row of the manifest, in scope or not."""
        rows = chain(self.all_rows.values(), self.all_rows.former.values())
        declared = {row.env_names for row in rows if row.secrets or row.provider or row.services}
        return tuple(sorted({name for names in declared for name in names}.union(self.plan.secrets)))

    @cached_property
    def mask(self) -> Mask:
        """Masks credentials and endpoints in whole reports. Short values and words stay, since a score could match."""
        return Mask(endpoints(os.environ) | searchable(credentials(os.environ, self.env_names, self.not_secret)))

    def masked(self, text: str) -> str:
        """Mask a message. Unlike a report it holds no scores, so values that only look like credentials go too."""
        data = self.mask.whole(text.encode(errors="backslashreplace"))
        return self._suspects.whole(data).decode(errors="replace")

    @cached_property
    def _suspects(self) -> Mask:
        return Mask(self.suspects)

    @cached_property
    def suspects(self) -> dict[str, str]:
        """The passwords in the environment's URLs, and the values in the project's key files."""
        return suspects(os.environ, self.key_files, self.not_secret)

    @cached_property
    def key_files(self) -> dict[str, str]:
        workdir = self.plan.code.workdir
        if self.plan.format == 1:
            return {name: os.path.join(workdir, name) for name in (".env", ".env.local")}
        return key_files_of(workdir, self.plan.key_files)

    @property
    def not_secret(self) -> tuple[str, ...]:
        return (*self.plan.not_secret, *self.plan.example_keys)

    @property
    def is_asked_to_stop(self) -> bool:
        """Whether another command has asked the driver to end since the run was opened."""
        return len(self.history.halts) > self._halts_before

    @property
    def is_asked_to_hand_over(self) -> bool:
        """Whether all who asked want the jobs left running."""
        return self.is_asked_to_stop and all(each.handover for each in self.history.halts[self._halts_before :])

    @property
    def live_shards(self) -> list[Shard]:
        shards = (*self.plan.shards, *self.plan.former_shards)
        return [shard for shard in shards if self.history.live_attempts(shard.shard_id)]

    @property
    def retried(self) -> set[str]:
        """Rows that got another chance after the thing under test had failed."""
        found = self.history.retried_after_failure.union(self.plan.reuse.retried if self.plan.reuse else ())
        return found - self.history.removed.keys()

    @property
    def unmeasured_retries(self) -> Counter[str]:
        """How often each row went again after a failure that measured nothing, in a run that it reuses too."""
        return sum(map(Counter, self.unmeasured_retry_counters), Counter())

    @property
    def unmeasured_retry_counters(self) -> list[Mapping[str, int]]:
        """The parts of `unmeasured_retries` that are not empty. Looking up a few rows in them needs no copy."""
        reused = self.plan.reuse.unmeasured_retries if self.plan.reuse else {}
        return [each for each in (self.history.unmeasured_retries, reused) if each]

    def members(self, shard_id: str) -> tuple[str, ...]:
        if shard_id == UNPLACED:
            return tuple(row_id for override in self.plan.blocked for row_id in override.row_ids)
        return self.shards[shard_id].row_ids if shard_id in self.shards else ()

    def by_shard(self, row_ids: Iterable[str]) -> dict[str, tuple[str, ...]]:
        grouped = defaultdict(list)
        for row_id in row_ids:
            grouped[self.shard_of.get(row_id, UNPLACED)].append(row_id)
        return {shard_id: tuple(members) for shard_id, members in grouped.items()}

    def open_rows(self, shard_id: str) -> list[str]:
        accepted, overrides = self.history.accepted_attempt, self.history.overrides
        return [row_id for row_id in self.members(shard_id) if row_id not in accepted and row_id not in overrides]

    def representative_row(self, shard: Shard) -> Row:
        """The shard's first row. All of its rows have the same resources, needs, secrets and services."""
        row = self.rows[shard.row_ids[0]]
        return row.at_memory_step(self.history.memory_steps[row.id])

    def time_limit_s(self, shard: Shard) -> float:
        """The sum of the timeouts of its rows and their services; 0 if any row has none."""
        limits = [self.rows[row_id].timeout_s for row_id in shard.row_ids]
        loading_s = sum(each.timeout_s for each in self.rows[shard.row_ids[0]].started_services)
        return loading_s + sum(limits) if all(limits) else 0

    def producers(self, shard: Shard) -> list[str]:
        """The other shards whose rows its rows depend on."""
        row_ids = {
            each for depends_on in {self.rows[row_id].depends_on for row_id in shard.row_ids} for each in depends_on
        }
        others = {self.shard_of[each] for each in row_ids if each in self.shard_of} - {shard.shard_id}
        # A producer that a later revision restarted has left behind only consumers that were finished or sent.
        return sorted(each for each in others if self.shards[each].revision <= shard.revision)

    @cached_property
    def consumers(self) -> dict[str, tuple[str, ...]]:
        """For each producer, the rows that depend on it."""
        found = defaultdict(list)
        for row in self.rows.values():
            for producer in row.depends_on:
                found[producer].append(row.id)
        return {producer: tuple(row_ids) for producer, row_ids in found.items()}

    def row_dir(self, row_id: str) -> Path | None:
        """The folder of the row's accepted attempt, or else of the last one that started it."""
        accepted = self.history.accepted_attempt.get(row_id)
        attempts = [accepted] if accepted else self.history.attempts_of.get(row_id, [])
        for attempt in reversed(attempts):
            folder = self.layout.attempt_rows(*attempt.key) / row_id
            if folder.is_dir():
                return folder
        return None

    def attempt_identity(self, shard_id: str, attempt: int, row_ids: Iterable[str], pool: str) -> AttemptIdentity:
        plan = self.with_code_of(shard_id).plan
        assets = {name: asset.sha256 for name, asset in sorted(plan.assets.items())}
        image = plan.pools[pool].image if pool in plan.pools else ""
        return AttemptIdentity(
            run_uid=plan.run_uid,
            shard_id=shard_id,
            attempt=attempt,
            row_ids=tuple(row_ids),
            worker_pool=pool,
            code_commit=plan.code.commit,
            snapshot_sha256=plan.code.snapshot_sha256,
            source_manifest_sha256=plan.source_manifest_sha256,
            asset_manifest_sha256=files.digest(assets) if assets else "",
            expected_image_digest=plan.preflight.get(pool, {}).get("image_digest") or image.partition("@")[2],
        )


class _Versioned(msgspec.Struct):
    format: int


def _no_run(root: Path) -> str:
    what = "is not a run folder: it has no ops/plan.json" if root.exists() else "does not exist"
    plan = Layout(Path("*")).plan
    nearby = {str(path.parents[1]) for folder in (root, root.parent, Path("runs")) for path in folder.glob(str(plan))}
    return f"{root} {what}" + (f"; {suggest(str(root), sorted(nearby))}" if nearby else "")


def take_lock(layout: Layout) -> None:
    """Become the run's only driver, on any host."""
    lease = Lease(layout.lock)
    if not lease.take():
        raise UserError(
            f"another driver is already running on {layout.root} ({lease.holder}); "
            f"follow it with `evalshard status {layout.root} --watch`, "
            f"or end it with `evalshard stop {layout.root}`"
        )
