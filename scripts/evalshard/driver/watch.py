"""`watch`: adds the rows of each new match of a `glob` axis while the run goes on, and redoes overwritten ones."""

import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from evalshard.driver import growth, matches, quiet, reopen, revise
from evalshard.driver.request import Request
from evalshard.evidence.identities import conditions_of
from evalshard.evidence.shard_results import publish_shard
from evalshard.lifecycle import conditions
from evalshard.lifecycle.inputs import DELETED
from evalshard.lifecycle.lifecycle import Lifecycle
from evalshard.manifest.globs import Glob, Match, is_ready, ready_matches
from evalshard.manifest.rows import Manifest, Row
from evalshard.manifest_kinds import read_manifest
from evalshard.model.identity import EITHER
from evalshard.model.plan import Shard
from evalshard.model.versions import Fingerprints
from evalshard.state.run import Run
from evalshard.support.errors import UserError, abbreviate

LEAST_PAUSE_S, MOST_PAUSE_S = 0.25, 2.0
STAMPS_PER_LOOK = 25
# Looking at many matches is slow, so looks are spaced out to take at most this share of the time.
SHARE_OF_TIME = 0.1
# A newer match goes before an older one, however long the rows of either are.
PRIORITY_STEP = 1e7
# A row whose input changes each time that it runs is probably writing to it, and is then left out of date.
MOST_CHANGES_UNDER_A_ROW = 2
Found = dict[str, tuple[Glob, Match]]


class Watcher:
    def __init__(
        self,
        run: Run,
        request: Request,
        lifecycle: Lifecycle,
        tell: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        assert request.config.watch
        self.run, self.request, self.lifecycle, self.tell, self.clock = run, request, lifecycle, tell, clock
        self.settings = request.config.watch
        self.manifest = matches.read(request, Path(request.config.manifest), run.manifest_data, run.plan.matches)
        self.ended = threading.Event()
        self._settling, self._news_at, self._look_s = quiet.Settling(clock), clock(), 0.0
        # By path: the ready matches that wait to be quiet, and those that the run has.
        self._waiting: Found = {}
        self._known = {each.path: (axis, each) for axis, own in self.manifest.outside.matches.items() for each in own}
        # By the path of a match: its rows, and its last stamp.
        self._rows: dict[str, list[str]] = defaultdict(list)
        self._stamps: dict[str, Hashable] = {}
        self._stamp_turns: deque[str] = deque()
        # The matches that may have changed since their rows ran, and those among them that have.
        self._suspects: set[str] = set()
        self._overwritten: set[str] = set()
        self._changes_under: Counter[str] = Counter()
        self._unpublished: set[str] = set()
        self._priority = max((shard.priority for shard in run.plan.shards), default=0)
        # Set by the last look: the paths that it found.
        self._last: set[str] | None = None
        self._has_added_the_rest = False
        self._note_rows(run.rows)

    def watch(self) -> None:
        """Take steps until the watch has ended and all of its rows have."""
        self.tell(f"watching {', '.join(axis.pattern for axis in self.manifest.outside.matches)}")
        while not self.step():
            time.sleep(min(MOST_PAUSE_S, max(LEAST_PAUSE_S, self._look_s / SHARE_OF_TIME)))
        self.ended.set()

    def step(self) -> bool:
        """Look once. Returns whether all is done."""
        if self._has_added_the_rest:
            return not self._unpublished
        # Ask before the look, so that the last look finds all that was ready when the watch was told to end.
        is_last, began = self._last is None and self._should_end(), self.clock()
        new = self._new_matches()
        if is_last:
            self._last = {*new, *filter(self._is_ready, self._rows)}
            self._suspects.update(self._rows)
        self._note_stamps()
        fresh, overwritten = self._quiet_new_matches(new), self._quiet_overwritten_rows()
        self._look_s = self.clock() - began
        if fresh or overwritten:
            self._known |= fresh
            self._revise({**{path: self._known[path] for path in overwritten}, **fresh}, overwritten)
        elif self._last is not None and not (self._waiting or self._suspects):
            self._add_the_rest()
        return False

    def publish_what_is_left(self) -> None:
        """Publish again the finished shards that an overwritten match's rows have left."""
        for shard_id in self.run.shards.keys() - self.run.history.published.keys():
            publish_shard(self.run, shard_id)

    def _should_end(self) -> bool:
        until, idle_s = self.settings.until, self.settings.idle_s
        is_idle = idle_s is not None and not self._waiting and self.clock() - self._news_at >= idle_s
        return is_idle or (bool(until) and (self.request.workdir / Path(until).expanduser()).exists())

    def _new_matches(self) -> Found:
        """The ready matches that the run does not have yet. After the last look, only those which that found."""
        known, workdir = self.run.plan.matches, self.request.workdir
        return {
            match.path: (axis, match)
            for axis in self.manifest.outside.matches
            for match in ready_matches(axis, workdir, known.get(axis.pattern, ()))
            if self._last is None or match.path in self._last
        }

    def _is_ready(self, path: str) -> bool:
        return path in self._known and is_ready(path, self._known[path][0].ready)

    def _note_rows(self, row_ids: Iterable[str]) -> None:
        for row_id in row_ids:
            for path in self.run.rows[row_id].matched:
                if path not in self._rows:
                    self._stamp_turns.appendleft(path)
                self._rows[path].append(row_id)
                self._suspects.add(path)

    def _note_stamps(self) -> None:
        """Look at the next few matches that have rows, so that a look costs the same however many there are."""
        for _ in range(min(STAMPS_PER_LOOK, len(self._stamp_turns))):
            path = self._stamp_turns[0]
            self._stamp_turns.rotate(-1)
            now = (quiet.stamp(path), self._is_ready(path))
            if self._stamps.get(path) != now and (self._last is None or path in self._last):
                self._suspects.add(path)
            self._stamps[path] = now

    def _quiet_new_matches(self, new: Found) -> Found:
        for path in self._waiting.keys() - new.keys():
            self._settling.forget(path)
            if not os.path.exists(path):
                self.tell(f"{path} was deleted before its turn, so it has no score")
        if new:
            self._news_at = self.clock()
        fresh = {path: found for path, found in new.items() if self._settling.is_quiet(path, found[0])}
        self._waiting = {path: found for path, found in new.items() if path not in fresh}
        return fresh

    def _quiet_overwritten_rows(self) -> dict[str, list[str]]:
        """By path, the rows that ran on an earlier version of a match. A match's rows must all have ended first."""
        found = {}
        for path in sorted(self._suspects):
            if not self.lifecycle.releaser.has_finished(self._rows[path]):
                continue
            if self._is_ready(path) and (path in self._overwritten or self._outdated_rows(path)):
                self._overwritten.add(path)
                self._news_at = self.clock()
                if not self._settling.is_quiet(path, self._known[path][0]):
                    continue
                if row_ids := self._outdated_rows(path):
                    found[path] = row_ids
                    self._changes_under.update(filter(self._changed_under, row_ids))
            self._suspects.discard(path)
            self._overwritten.discard(path)
        return found

    def _outdated_rows(self, path: str) -> list[str]:
        """The match's rows whose identity has another version of it than is there now, and their consumers in it."""
        run, row_ids = self.run, self._rows[path]
        conditions.look_at_inputs(run, self.request.site.pools, [run.rows[each] for each in row_ids])
        found = {each for each in row_ids if self._saw_another_version(each, path) or self._missed_its_turn(each)}
        while more := {each for each in row_ids if not found.isdisjoint(run.rows[each].depends_on)} - found:
            found |= more
        return [each for each in row_ids if each in found]

    def _saw_another_version(self, row_id: str, path: str) -> bool:
        was, current = conditions_of(self.run, row_id), self.run.history.current.inputs
        if not was or self._changes_under[row_id] >= MOST_CHANGES_UNDER_A_ROW:
            return False
        store, workdir = Fingerprints(self.run.layout.inputs), self.run.plan.code.workdir
        for name, seen in was.inputs.items():
            differs = seen != current[name] and Path(workdir, name).is_relative_to(path)
            changed = store.changes(name, seen, [store[current[name]]]) if differs else ()
            # Files that are only gone, such as an optimizer's state, leave nothing new to evaluate.
            if any(Path(workdir, each).exists() for each in changed):
                return True
        return False

    def _changed_under(self, row_id: str) -> bool:
        was = conditions_of(self.run, row_id)
        return was is not None and any(EITHER in seen for seen in was.inputs.values())

    def _missed_its_turn(self, row_id: str) -> bool:
        override = self.run.history.overrides.get(row_id)
        return override is not None and override.detail.startswith(DELETED) and _exist(self.run.rows[row_id].matched)

    def _read(self, known: matches.Matches, *, may_be_empty: bool) -> Manifest:
        first = self.manifest
        outside = matches.Remembered(
            self.request.workdir, first.outside.files, known=known, looks=False, may_be_empty=may_be_empty
        )
        return read_manifest(first.path, first.data, self.request.config.providers, outside)

    def _with_rows_of(self, found: Found) -> Manifest:
        """The manifest with at least the rows of these matches. Leaving the others out keeps each revision cheap."""
        only: dict[str, dict[str, Match]] = defaultdict(dict)
        for axis, match in found.values():
            only[axis.pattern][match.name] = match
        if len(self.manifest.outside.matches) == 1:
            try:
                return self._read(only, may_be_empty=True)
            except UserError:
                pass  # A row may depend on another match's row, so read all matches.
        known = self.run.plan.matches
        return self._read({each: {**known.get(each, {}), **only[each]} for each in {*known, *only}}, may_be_empty=True)

    def _revise(self, found: Found, overwritten: Mapping[str, Sequence[str]]) -> None:
        run = self.run
        manifest = matches.without(self._with_rows_of(found), set(self.manifest.postponed))
        rows = revise.in_scope(run, manifest, self.request.config.only)
        again = {row_id for row_ids in overwritten.values() for row_id in row_ids}
        changes = self._additions(rows)
        changes.rows |= {row.id: row for row in rows if row.id in again}
        changes.restarted = {row.id: "its match was overwritten" for row in rows if row.id in again}
        rank = {path: at for at, path in enumerate(sorted(found, key=lambda path: found[path][1].order), 1)}
        newness = {row.id: max((rank.get(path, 0) for path in row.matched), default=0) for row in rows}
        changes.added.sort(key=lambda row_id: -newness[row_id])
        before, self._priority = self._priority, self._priority + PRIORITY_STEP * (len(rank) + 1)
        self._commit(
            changes, manifest, lambda shard: before + PRIORITY_STEP * max(map(newness.__getitem__, shard.row_ids))
        )
        if names := [match.name for path, (_, match) in found.items() if path not in overwritten]:
            self.tell(f"revision {run.plan.revision}: added the rows of {abbreviate(names)}")
        if overwritten:
            self._suspects.update(overwritten)
            names = [found[path][1].name for path in overwritten]
            self.tell(f"revision {run.plan.revision}: {abbreviate(names)} was overwritten, and is evaluated again")

    def _additions(self, rows: Sequence[Row]) -> growth.Changes:
        new = [row for row in rows if row.id not in self.run.rows]
        return growth.Comparison(self.run, self.request.site.pools).changes(new, is_whole=False)

    def _add_the_rest(self) -> None:
        """End the watch with the rows that were postponed until now."""
        run, pools = self.run, self.request.site.pools
        manifest = self._read(run.plan.matches, may_be_empty=False)
        rows = [row for row in revise.in_scope(run, manifest, self.request.config.only) if not row.matched]
        # One that the run had already must end first. It is then compared like any row that was edited.
        had = [row for row in rows if row.id in self.manifest.postponed and row.id in run.rows]
        if not self.lifecycle.releaser.has_finished([row.id for row in had]):
            return
        new = [row for row in manifest.rows if row.matched and row.id not in run.all_rows] + [
            row for row in rows if row.id not in run.rows
        ]
        changes = growth.Comparison(run, pools).changes([*had, *new], is_whole=False)
        if changes.alters_rows or changes.out_of_date or run.plan.awaits_rows:
            self._commit(changes, manifest, lambda _: 0)
        self._has_added_the_rest = True

    def _commit(self, changes: growth.Changes, manifest: Manifest, boost: Callable[[Shard], float]) -> None:
        run, pools = self.run, self.request.site.pools
        with run.ledger.lock:
            revision, receipt = growth.draft_revision(run, changes, pools)
            revision = replace(
                revision,
                shards=tuple(replace(each, priority=each.priority + boost(each)) for each in revision.shards),
                matches=matches.news(manifest, run.plan.matches),
                awaits_rows=manifest.outside.may_be_empty,
            )
            revise.commit(run, self.request, revise.Proposal(changes, revision, receipt))
        placed = [run.rows[row_id] for shard in revision.shards for row_id in shard.row_ids]
        conditions.look_at_inputs(run, pools, placed, starting=True)
        if revision.blocked is not None or run.plan.blocked:
            reopen.publish_unplaced(run)
        self._note_rows([*changes.added, *changes.returned])
        self._unpublished.update(shard.shard_id for shard in revision.shards)
        self.lifecycle.add(revision.shards, self._unpublished.discard)
        if revision.returning:
            self.lifecycle.want(revision.returning.values())


def _exist(paths: Iterable[str]) -> bool:
    return all(map(os.path.exists, paths))
