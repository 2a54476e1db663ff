"""Watches what rows read outside the snapshot: assets, and code too large to copy."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from evalshard.backends.base import Blocked
from evalshard.manifest.rows import Row
from evalshard.model import assets
from evalshard.model.outcomes import RowResult
from evalshard.model.plan import FrozenAsset
from evalshard.model.snapshot import Listing
from evalshard.state.run import Run
from evalshard.support import files

# Assets are checked after each job that used one, and otherwise for at most this share of the time.
SHARE_OF_TIME = 0.05
# If a check takes less than this, it follows every job, since any row may have changed an asset.
CHEAP_S = 0.002
DELETED = "deleted before its turn"


def deleted_match(row: Row) -> str:
    """Says so if the row's match on a `glob` axis is gone."""
    return next((f"{DELETED}: {path}" for path in row.matched if not os.path.exists(path)), "")


class InputGuard:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._frozen = dict(run.plan.assets)
        if run.plan.code.snapshot_sha256:
            listing = files.read(run.layout.code_listing, Listing)
            large = [name for name in listing.linked if name in listing.code]
            self._frozen |= {f"./{name}": FrozenAsset(path=name, sha256=listing.code[name]) for name in large}
        self._seen = dict(self._frozen)
        # When each input is to be looked at again.
        self._due: dict[str, float] = {}
        self._cheap: set[str] = set()
        self._lock = threading.Lock()

    def _faults(self, row_id: str) -> list[tuple[str, FrozenAsset]]:
        """For each of the row's inputs that is missing or changed: a message, and the input as it is now."""
        if not (self._frozen and (used := assets.used_by(row_id, self._frozen))):
            return []
        with self._lock:
            seen = {name: self._look_at(name, SHARE_OF_TIME / len(used)) for name in used}
        return [(text, now) for name, now in seen.items() if (text := assets.fault(self._frozen[name], now))]

    def _look_at(self, name: str, share_of_time: float) -> FrozenAsset:
        """The input as it is now, or as it was a moment ago if looking at it is slow."""
        began, before, frozen = time.monotonic(), self._seen[name], self._frozen[name]
        if began >= self._due.get(name, 0):
            self._seen[name] = assets.measure(frozen, Path(self.run.plan.code.workdir), before, counted=frozen.files)
            # Space out checks only by the cost of one that found no change, since hashing a change is paid once.
            if self._seen[name] == before:
                cost_s = time.monotonic() - began
                self._due[name] = began + cost_s / share_of_time
                self._cheap.update([name] * (cost_s < CHEAP_S))
        return self._seen[name]

    def obstacle(self, row: Row, _pool: str) -> Blocked | None:
        if row.matched and (deleted := deleted_match(row)):
            return Blocked(deleted)
        faults = self._faults(row.id)
        return Blocked(faults[0][0]) if faults else None

    def reason_to_withdraw(self, row_ids: Sequence[str]) -> str:
        """Why a queued job of these rows is of no use; empty if it is."""
        rows = self.run.rows
        return deleted_match(rows[row_ids[0]]) if row_ids and all(deleted_match(rows[each]) for each in row_ids) else ""

    def input_changes(self, results: Sequence[RowResult]) -> dict[str, str]:
        """Why each of these rows may not have read what was frozen. An earlier look cannot vouch for a result."""
        used = {name for each in results if self._frozen for name in assets.used_by(each.row_id, self._frozen)}
        with self._lock:
            self._due.update(dict.fromkeys(self._cheap.union(used), 0))
            self._cheap.clear()
        return {result.row_id: why for result in results if (why := self.input_change_reason(result))}

    def input_change_reason(self, result: RowResult) -> str:
        """Why the row may not have read what was frozen; empty if it did."""
        if not result.finished_at:
            return ""
        for text, asset in self._faults(result.row_id):
            path = self.run.plan.code.workdir / Path(asset.path).expanduser()
            since = assets.first_change(path, files.seconds(self.run.plan.created_at), asset.files)
            # If the asset is now missing but the row passed, it must still have been there when the row read it.
            if since <= files.seconds(result.finished_at) and (asset.sha256 or result.outcome != "passed"):
                return f"{text}; it changed before the row ended"
        return ""
