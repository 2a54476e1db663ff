"""Compares today's rows with the run's, and works out the revision that brings the run up to date. Writes nothing."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace

from evalshard.backends.pool import Pool
from evalshard.evidence.identities import identity
from evalshard.evidence.verify import verify_attempt
from evalshard.lifecycle import conditions
from evalshard.lifecycle.classify import classify_result
from evalshard.lifecycle.closing import merge
from evalshard.manifest.rows import Row
from evalshard.model.identity import Conditions, RowIdentity, differences, in_words
from evalshard.model.outcomes import OutcomeOverride
from evalshard.model.receipts import Revised
from evalshard.model.revisions import Revision
from evalshard.placement import planner
from evalshard.scores.rows import RowFiles
from evalshard.state.history import Attempt
from evalshard.state.journal import Journal
from evalshard.state.run import UNPLACED, Run
from evalshard.support import files

# The fields of a row that say how its result is read and counted. They can change without a new job.
_SCORES = tuple(name for name in Row.__struct_fields__ if name.startswith("score"))
_IN_PLACE = (*_SCORES, "axes", "matched", "optional", "ignored_inputs", "retries", "expected_s")
# A change in one of these may let a row finish that did not.
_RESOURCES_AND_LIMITS = ("resources", "more_mem_mb", "timeout_s", "needs", "secrets", "services", "provider")


@dataclass
class Changes:
    """What a revision does to each row."""

    # The rows that were added or changed, as they will be stored.
    rows: dict[str, Row] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    # Removed rows that come back with the outcome that they had.
    returned: list[str] = field(default_factory=list)
    # Why each of these rows runs again, and those among them whose identity stays the same.
    restarted: dict[str, str] = field(default_factory=dict)
    same_identity: set[str] = field(default_factory=set)
    rescored: list[str] = field(default_factory=list)
    # How each passed row differs from the manifest's; "" once it no longer does.
    out_of_date: dict[str, str] = field(default_factory=dict)
    # Rows that keep their resources, because they have a result or a live job.
    kept_as_sent: list[str] = field(default_factory=list)

    @property
    def alters_rows(self) -> bool:
        return bool(self.rows or self.removed or self.restarted)


class Comparison:
    def __init__(self, run: Run, pools: Mapping[str, Pool], lost: Collection[str] = ()) -> None:
        """`lost` are the rows whose evidence is gone."""
        self.run, self.history, self.pools, self.lost = run, run.history, pools, lost
        self._journal_outcomes = cache(self._read_journal)

    def changes(self, rows: Iterable[Row], redone: Collection[str] = (), *, is_whole: bool = True) -> Changes:
        """`redone` rows run again whatever their outcome. If `rows` is the whole manifest, the others are removed."""
        run, found, seen = self.run, Changes(), set()
        for row in rows:
            seen.add(row.id)
            if row.id not in run.rows and not (row.selection == "selected" and row.id in self.history.removed):
                if row != run.all_rows.get(row.id):
                    found.rows[row.id] = row
                    found.added += [row.id] * (row.selection == "selected")
                continue
            if row.id not in run.rows:
                found.returned.append(row.id)
                found.rows[row.id] = run.rows[row.id]
            self._compare(run.rows[row.id], row, found, is_redone=row.id in redone)
        if is_whole:
            found.removed = [row_id for row_id in run.all_rows if row_id not in seen]
        self._restart_waiting_consumers(found)
        return found

    def _compare(self, old: Row, new: Row, found: Changes, *, is_redone: bool) -> None:
        row_id, why = new.id, "" if new == old else self._identity_change(old, new)
        stays_out_of_date = bool(why) and not is_redone and self._has_passed(row_id)
        reason = why if stays_out_of_date else ""
        if reason != self.history.edited.get(row_id, ""):
            found.out_of_date[row_id] = reason
        if stays_out_of_date or (new == old and not is_redone):
            return
        as_sent = replace(old, **{name: getattr(new, name) for name in _IN_PLACE})
        if is_redone or why or (as_sent != new and self._needs_new_job(old, new)):
            found.rows[row_id] = new
            found.restarted[row_id] = why or ("redo" if is_redone else "its resources or limits changed")
            found.same_identity.update([] if why else [row_id])
            return
        if as_sent != old:
            found.rows[row_id] = as_sent
        if as_sent != new:
            found.kept_as_sent.append(row_id)
        if any(getattr(old, name) != getattr(new, name) for name in _SCORES) and self._result_of(row_id)[0]:
            found.rescored.append(row_id)

    def _identity_change(self, old: Row, new: Row) -> str:
        return in_words(differences(self._identity(old), self._identity(new)))

    def _identity(self, row: Row) -> RowIdentity:
        """The row's identity if it ran now, less the versions of its code, inputs and producers."""
        pool = self.pools.get(planner.choose(row, self.pools)[0]) or next(iter(self.pools.values()), None)
        now = conditions.today(row, self.run.plan, pool) if pool else Conditions()
        plan = replace(self.run.plan, command_sha256={row.id: files.digest(row.command)})
        return identity(plan, row, replace(now, inputs=dict.fromkeys(row.reads, "")), "", {})

    def _result_of(self, row_id: str) -> tuple[Attempt | None, OutcomeOverride | None]:
        if removed := self.history.removed.get(row_id):
            return removed.attempt, removed.override
        return self.history.accepted_attempt.get(row_id), self.history.overrides.get(row_id)

    def _has_passed(self, row_id: str) -> bool:
        attempt, override = self._result_of(row_id)
        if attempt or override:
            return not override and row_id not in self.lost
        live = self.history.live_attempt_of(row_id)
        return live is not None and self._journal_outcomes(live).get(row_id) == "passed"

    def _read_journal(self, attempt: Attempt) -> Mapping[str, str]:
        return Journal(self.run.layout.attempt(*attempt.key)).refresh().outcomes

    def _needs_new_job(self, old: Row, new: Row) -> bool:
        """Whether a row whose identity is the same should be sent with its new resources and limits."""
        attempt, override = self._result_of(old.id)
        if not (attempt or override) or old.id in self.lost:
            return not self.history.live_attempt_of(old.id)
        if override and override.outcome in ("blocked", "skipped"):
            return True
        measured_nothing = override and override.outcome == "failed" and override.failure_class != "agent_behavior"
        return bool(measured_nothing) and any(
            getattr(old, name) != getattr(new, name) for name in _RESOURCES_AND_LIMITS
        )

    def _restart_waiting_consumers(self, found: Changes) -> None:
        """A row that still waits for a restarted one gets a new shard too, so that no shard waits for a later one."""
        run, history, waiting = self.run, self.history, list(found.restarted)
        removed = set(found.removed)
        while waiting:
            producer = waiting.pop()
            for row_id in run.consumers.get(producer, ()):
                is_waiting = history.outcome(row_id) in (None, "blocked") and not history.live_attempt_of(row_id)
                if is_waiting and row_id not in found.restarted and row_id not in removed:
                    found.restarted[row_id] = f"it waits for {producer}"
                    waiting.append(row_id)


def draft_revision(
    run: Run, found: Changes, pools: Mapping[str, Pool], codes: Mapping[str, int] = {}
) -> tuple[Revision, Revised]:
    """The revision and its receipt. `codes` names the code of each row that does not keep the code that it had."""
    history, number = run.history, run.plan.revision + 1
    returning = {each: history.removed[each].shard_id for each in found.returned if each not in found.restarted}
    leaving = tuple(each for each in (*found.removed, *found.restarted) if each in run.shard_of)
    rows = run.rows | {row_id: row for row_id, row in found.rows.items() if row.selection == "selected"}
    for row_id in found.removed:
        rows.pop(row_id, None)
    unplaced = [row_id for row_id in (*found.added, *found.restarted, *run.members(UNPLACED)) if row_id in rows]
    had = {each: run.shards[run.shard_of[each]].code for each in found.restarted if each in run.shard_of}
    codes = run.plan.unplaced_code | had | {**codes}
    shards, blocked = planner.place_rows(run.plan, [rows[each] for each in dict.fromkeys(unplaced)], rows, pools, codes)
    revision = Revision(
        schema="evalshard_revision_v1",
        number=number,
        only=run.plan.only,
        awaits_rows=run.plan.awaits_rows,
        rereads_manifest=run.plan.rereads_manifest,
        rows=tuple(found.rows.values()),
        removed=tuple(found.removed),
        leaving=leaving,
        returning=returning,
        shards=tuple(replace(shard, revision=number) for shard in shards),
        unplaced_code={each: codes[each] for part in blocked for each in part.row_ids if codes.get(each)},
        blocked=None if blocked == run.plan.blocked else blocked,
    )
    # A row that was blocked for want of a pool, and now has one, starts afresh too.
    placed = [each for shard in shards for each in shard.row_ids if each in history.overrides]
    affected = run.by_shard(each for each in (*found.removed, *found.restarted, *found.rescored) if each in run.rows)
    receipt = Revised(
        number=number,
        added=len(found.added),
        shard_ids=tuple(dict.fromkeys([*affected, *returning.values()])),
        removed={each: run.shard_of.get(each, "") for each in found.removed if each in run.rows},
        returned=tuple(found.returned),
        restarted=tuple(dict.fromkeys([*found.restarted, *placed])),
        retried=tuple(each for each in found.restarted if each in found.same_identity),
        edited=found.out_of_date,
    )
    return revision, receipt


def with_scores_read_again(receipt: Revised, before: Run, after: Run, row_ids: Sequence[str]) -> Revised:
    """Add the outcomes that change when these rows' files are read by their new `scores`."""
    history, changed, overrides = before.history, [], []
    attempts = {each: history.accepted_attempt.get(each) or history.removed[each].attempt for each in row_ids}
    results = cache(
        lambda attempt: verify_attempt(before, attempt, attempt.closed.files, attempt.closed.accepted).results
    )
    for row_id, attempt in attempts.items():
        if not attempt or not (verified := results(attempt).get(row_id)):
            continue
        folder = f"{before.layout.attempt_rows(*attempt.key)}/{row_id}"
        was, now = (classify_result(RowFiles(run, verified.result, folder, samples=False)) for run in (before, after))
        recorded = history.removed[row_id].override if row_id in history.removed else history.overrides.get(row_id)
        # An outcome that the row got for another reason, such as a changed asset, stays.
        if was != now and _kind(was) == _kind(recorded):
            changed.append(row_id)
            overrides += [now] if now else []
    return replace(receipt, rescored=tuple(changed), overrides=merge(overrides))


def _kind(override: OutcomeOverride | None) -> tuple[str, str]:
    return (override.outcome, override.failure_class) if override else ("passed", "")
