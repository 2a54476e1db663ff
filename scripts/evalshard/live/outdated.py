"""Follows which results of a run are out of date, and looks at all rows only when that may have changed."""

from evalshard.evidence.identities import changed_conditions, current_images, out_of_date
from evalshard.model import receipts
from evalshard.state.run import Run


class OutdatedRows:
    def __init__(self, run: Run) -> None:
        self.reasons = out_of_date(run)
        # Whether `reasons` may no longer hold.
        self.is_in_doubt = False
        self._images, self._changes = current_images(run), run.history.current.changes
        self._receipts_read = len(run.history.receipts)

    def follow(self, run: Run) -> None:
        """Read the new receipts. This costs only as much as they hold."""
        added = run.history.receipts[self._receipts_read :]
        self._receipts_read += len(added)
        has_changed = run.history.current.changes != self._changes
        self.is_in_doubt = self.is_in_doubt or has_changed or any(self._casts_doubt(run, each) for each in added)

    def _casts_doubt(self, run: Run, receipt: receipts.Receipt) -> bool:
        if isinstance(receipt, receipts.RowsReopened):
            return not self.reasons.keys().isdisjoint(receipt.row_ids)
        if not (isinstance(receipt, receipts.AttemptClosed) and receipt.accepted):
            return False
        history, row_ids = run.history, receipt.accepted
        producers = {each for row_id in row_ids for each in run.rows[row_id].depends_on}
        return (
            receipt.image_digest != self._images.get(receipt.pool, "")
            or any(
                each in self.reasons or each in history.restarted_in or each in history.rescored_in
                for each in producers
            )
            or bool(changed_conditions(run, row_ids))
        )
