"""Reads the results of a job that is still running."""

from msgspec.structs import replace

from evalshard.evidence.verify import readable_results
from evalshard.lifecycle.classify import classify_result
from evalshard.model.outcomes import RowResult
from evalshard.scores.rows import Measured, RowFiles, overridden
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.worker import evidence


class OpenAttempt:
    """The rows that have ended in an attempt that is not yet closed, and so not yet verified."""

    def __init__(self, run: Run, attempt: Attempt) -> None:
        self.run, self.attempt = run, attempt
        self.results: dict[str, RowResult] = {}
        self.measured = Measured()
        self._row_ids = set(attempt.row_ids)
        self._offset = 0

    def refresh(self) -> list[str]:
        """Read what the journal has gained, and return the IDs of the rows that have ended since the last call."""
        run, ended = self.run, []
        folder = str(run.layout.attempt_rows(*self.attempt.key))
        gained = evidence.whole_lines(str(run.layout.attempt(*self.attempt.key) / evidence.JOURNAL), self._offset)
        self._offset += len(gained)
        for result, _ in readable_results(gained):
            row_id = result.row_id
            # A row that was killed may run again, which is decided when its attempt is closed.
            if row_id in self._row_ids and result.failure_class != "infrastructure":
                row = RowFiles(run, result, f"{folder}/{row_id}")
                override = classify_result(row)
                result = replace(overridden(result, override), detail=override.detail) if override else result
                self.results[row_id] = result
                self.measured.add(row_id, row.measured(override))
                ended.append(row_id)
        return ended
