"""What a run's rows measured: the scores in their verified files, or the exit code with `scores: exit_code`."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from evalshard.manifest.forms import EXIT_CODE
from evalshard.manifest_kinds import kind_named
from evalshard.model.outcomes import OutcomeOverride, RowResult
from evalshard.scores.cells import table_of
from evalshard.scores.model import Score, Unreadable, value_of
from evalshard.scores.reading import Reading, read_files
from evalshard.state.run import Run
from evalshard.worker import evidence

_NOTHING = Reading()


class RowFiles:
    """The files of a row that has ended. They are read when first needed, and only once."""

    __slots__ = ("_found", "_samples", "folder", "result", "run")

    def __init__(self, run: Run, result: RowResult, folder: str, *, samples: bool | None = None) -> None:
        """`samples` asks for each sample's value too. By default they are read if the run's table needs them."""
        self.run, self.result, self.folder, self._samples = run, result, folder, samples
        self._found: Reading | Unreadable | None = None

    def read(self) -> Reading | Unreadable:
        """What the files hold, whether or not it counts, or else why they cannot be read."""
        if self._found is None:
            samples = needs_samples(self.run) if self._samples is None else self._samples
            self._found = self._read(self.result.artifacts, samples)
        return self._found

    def measured(self, override: OutcomeOverride | None = None) -> Reading:
        """What the row adds to the table, given the outcome that `override` gave it."""
        result = overridden(self.result, override)
        if not scores_count(result):
            return _NOTHING
        if self.run.rows[result.row_id].scores == EXIT_CODE:
            value = float(result.outcome == "passed")
            return Reading(scores=[Score(task="", metric="success", value=value, n=1, range=(0, 1), is_rate=True)])
        return found if isinstance(found := self.read(), Reading) else _NOTHING

    def names_with_scores(self) -> list[str]:
        alone = {name: self._read({name: digest}, False) for name, digest in self.result.artifacts.items()}
        return [name for name, found in alone.items() if isinstance(found, Reading) and found.scores]

    def _read(self, digests: Mapping[str, str], samples: bool) -> Reading | Unreadable:
        plan, row = self.run.plan, self.run.rows[self.result.row_id]
        if row.scores == EXIT_CODE or not (row.scores or len(self.result.artifacts) > len(evidence.LOGS)):
            return _NOTHING
        names = [name for name, digest in digests.items() if evidence.is_file_digest(digest)]
        names, declared = kind_named(plan.manifest_kind).score_files(row, names), row.score_mapping or row.scores
        try:
            found = read_files(self.folder, names, declared, samples=samples, format_1=plan.format == 1)
        except Unreadable as error:
            # Try again without samples, so that a damaged samples file loses only the paired test.
            return self._read(digests, False) if samples else error.with_traceback(None)
        # Drop a number that only repeats an axis and its value, such as a seed that a script wrote beside its scores.
        axes = row.axes
        scores = [each for each in found.scores if each.metric not in axes or each.value != value_of(axes[each.metric])]
        return replace(found, scores=scores, left_out=[key for key in found.left_out if key not in axes])


class Measured(Struct):
    """By row ID: the scores, and the keys and files that gave none. A row that has neither is in neither."""

    scores: dict[str, list[Score]] = {}
    left_out: dict[str, list[str]] = {}

    def add(self, row_id: str, reading: Reading) -> None:
        if reading.scores:
            self.scores[row_id] = reading.scores
        if reading.left_out:
            self.left_out[row_id] = reading.left_out


def measure(rows: Iterable[RowFiles], overrides: Mapping[str, OutcomeOverride] = {}) -> Measured:
    found = Measured()
    for row in rows:
        found.add(row.result.row_id, row.measured(overrides.get(row.result.row_id)))
    return found


def measure_results(run: Run, results: Mapping[str, RowResult], *, samples: bool = False) -> Measured:
    """Measure the rows of an audit, whose results already have their final outcome."""
    folders = {each: str(run.layout.attempt_rows(*each.key)) for each in run.history.all_attempts()}
    accepted = run.history.accepted_attempt
    return measure(
        RowFiles(run, result, f"{folders[accepted[row_id]]}/{row_id}", samples=samples)
        for row_id, result in results.items()
        if row_id in accepted
    )


def scores_by_row(run: Run, results: Mapping[str, RowResult], *, samples: bool = False) -> dict[str, list[Score]]:
    return measure_results(run, results, samples=samples).scores


def needs_samples(run: Run) -> bool:
    """Whether the table needs scores that were read with their samples. It checks splits by their sample IDs."""
    return bool(table_of(run.plan).splits)


def scores_count(result: RowResult) -> bool:
    """Whether the row's scores go into the table.

    Those of a row that failed by itself do: a test suite exits 1 when a test fails, and leaving it out would inflate
    the score.
    """
    return result.outcome == "passed" or (result.outcome == "failed" and result.failure_class == "agent_behavior")


def overridden(result: RowResult, override: OutcomeOverride | None) -> RowResult:
    return replace(result, outcome=override.outcome, failure_class=override.failure_class) if override else result
