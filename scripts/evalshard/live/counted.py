"""Follows which rows count in a run's table, and looks at all rows only when that may have changed."""

from operator import attrgetter

from evalshard.evidence.identities import changed_conditions, current_images, out_of_date
from evalshard.live.scores import LiveScores
from evalshard.model import receipts
from evalshard.scores.aggregate import left_out_as_outdated, rows_beyond_a_stop
from evalshard.state.run import Run


class CountedRows:
    def __init__(self, scores: LiveScores) -> None:
        run = scores.run
        # Why each out-of-date result is so. The table keeps them while it has no others to mix them with.
        self.outdated = out_of_date(run)
        hidden = left_out_as_outdated(run, scores.scores)
        self.shows_outdated = not (hidden or self.outdated.keys().isdisjoint(scores.scores))
        self.is_stopped_early = run.history.has_skipped_rows
        self.beyond_a_stop: set[str] = set()
        if self.is_stopped_early:
            shown = {row_id: own for row_id, own in scores.scores.items() if row_id not in hidden}
            self.beyond_a_stop = rows_beyond_a_stop(run, shown)
        # Whether the above may no longer hold.
        self.is_in_doubt = False
        self._images, self._changes = current_images(run), run.history.current.changes
        self._receipts_read = len(run.history.receipts)

    def counts(self, row_id: str) -> bool:
        """Whether the table has the row's scores, if the row has any."""
        return row_id not in self.beyond_a_stop and (self.shows_outdated or row_id not in self.outdated)

    def agrees_with(self, other: "CountedRows") -> bool:
        compared = attrgetter("outdated", "shows_outdated", "is_stopped_early", "beyond_a_stop")
        return bool(compared(self) == compared(other))

    def follow(self, run: Run) -> None:
        """Read the new receipts. This costs only as much as they hold."""
        added = run.history.receipts[self._receipts_read :]
        self._receipts_read += len(added)
        has_changed = run.history.current.changes != self._changes
        self.is_in_doubt = self.is_in_doubt or has_changed or any(self._casts_doubt(run, each) for each in added)

    def _casts_doubt(self, run: Run, receipt: receipts.Receipt) -> bool:
        # Once `decide` skips rows, any outcome may stop a further candidate.
        if self.is_stopped_early or run.history.decisions.skipping:
            return True
        if isinstance(receipt, receipts.RowsReopened):
            return not self.outdated.keys().isdisjoint(receipt.row_ids)
        if not (isinstance(receipt, receipts.AttemptClosed) and receipt.accepted):
            return False
        history, row_ids = run.history, receipt.accepted
        producers = {each for row_id in row_ids for each in run.rows[row_id].depends_on}
        return (
            receipt.image_digest != self._images.get(receipt.pool, "")
            or any(
                each in self.outdated or each in history.restarted_in or each in history.rescored_in
                for each in producers
            )
            or bool(changed_conditions(run, row_ids))
        )
