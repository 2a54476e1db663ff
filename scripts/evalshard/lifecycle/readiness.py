"""Checks that a row can be sent: its producers allow it, and its inputs, secrets, assets and pool are there."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence

from evalshard.backends.base import Blocked
from evalshard.evidence.audit import verify_shard
from evalshard.evidence.shard_results import link_recorded
from evalshard.evidence.verify import VerifiedResult
from evalshard.lifecycle.closing import ENVIRONMENT_BLOCKED, merge
from evalshard.lifecycle.outputs import Output
from evalshard.manifest.rows import Row, input_name
from evalshard.manifest_kinds import kind_named
from evalshard.model.config import Config
from evalshard.model.outcomes import OutcomeOverride, failed
from evalshard.model.plan import Shard
from evalshard.model.receipts import RowsBlocked
from evalshard.placement.planner import DEPENDENCY_BLOCKED, NO_POOL, objection
from evalshard.placement.site import Site
from evalshard.state.run import Run
from evalshard.worker import evidence

# Given a row and its pool's name, says why it may not run. Called when its shard is released, and again just before it
# is sent.
Obstacle = Callable[[Row, str], Blocked | None]


def blocked(
    run: Run, row_ids: Sequence[str], obstacle: Blocked, category: str = ENVIRONMENT_BLOCKED
) -> OutcomeOverride:
    """The override that blocks these rows because of the obstacle."""
    return OutcomeOverride(
        row_ids=tuple(row_ids),
        outcome="blocked",
        failure_class=obstacle.failure_class,
        blocker_category=obstacle.failure_class or category,
        detail=run.masked(obstacle.reason),
    )


def record_unsent(run: Run, shard_id: str, overrides: Sequence[OutcomeOverride]) -> None:
    """Give rows an outcome without sending them."""
    if overrides:
        row_ids = tuple(row_id for override in overrides for row_id in override.row_ids)
        run.ledger.append(RowsBlocked(shard_id=shard_id, row_ids=row_ids, overrides=merge(overrides)))


class Readiness:
    def __init__(self, run: Run, config: Config, site: Site, obstacles: Sequence[Obstacle]) -> None:
        self.run, self.config, self.site, self.obstacles = run, config, site, obstacles
        self.kind = kind_named(run.plan.manifest_kind)
        # The verified files of each producer; None if its evidence does not hold.
        self.outputs: dict[str, Output | None] = {}

    def note_outputs(self, results: Mapping[str, VerifiedResult]) -> None:
        """Keep the files of producers that have just been verified, so that they need not be read again."""
        for row_id in filter(self.run.consumers.__contains__, results):
            self.outputs[row_id] = Output(row_id, results[row_id].result.artifacts)

    def block_unready(self, shard: Shard, row_ids: Sequence[str]) -> bool:
        """Give an outcome to each of the rows that cannot be sent. Returns whether there were any."""
        whole, overrides = self._shard_obstacle(shard) if row_ids else None, []
        by_producers: dict[tuple[tuple[str, ...], ...], Blocked | None] = {((), ()): None}
        for row in map(self.run.rows.__getitem__, row_ids):
            if (producers := (row.depends_on, row.after)) not in by_producers:
                by_producers[producers] = self._producer_obstacle(row)
            if obstacle := by_producers[producers]:
                overrides.append(blocked(self.run, [row.id], obstacle, DEPENDENCY_BLOCKED))
            elif whole:
                overrides.append(blocked(self.run, [row.id], *whole))
            elif obstacle := next(filter(None, (check(row, shard.pool) for check in self.obstacles)), None):
                overrides.append(blocked(self.run, [row.id], obstacle))
            elif absent := next((each for each in self._files_read(row) if self._find(*each) is None), None):
                detail = f"{input_name(*absent)}: row {absent[0]} passed, but wrote no such file, or several"
                overrides.append(failed(row.id, "harness", detail))
        record_unsent(self.run, shard.shard_id, overrides)
        return bool(overrides)

    def allows_pool(self, shard: Shard) -> bool:
        """Whether nothing is known to keep rows like the shard's first off its pool."""
        row = self.run.representative_row(shard)
        return not self._shard_obstacle(shard) and not any(check(row, shard.pool) for check in self.obstacles)

    def inputs(self, row_ids: Sequence[str], reader: str) -> dict[str, str]:
        """The path of each `${ROW:FILE}` of these ready rows. `reader` names their attempt."""
        inputs, folders = {}, {}
        for producer, file in {each for row_id in row_ids for each in self._files_read(self.run.rows[row_id])}:
            if producer not in folders:
                folders[producer] = self._folder_to_read(reader, producer)
            inputs[input_name(producer, file)] = os.path.normpath(f"{folders[producer]}/{self._find(producer, file)}")
        return dict(sorted(inputs.items()))

    def _files_read(self, row: Row) -> list[tuple[str, str]]:
        """The producer and file of each `${ROW:FILE}`, and of each passed row that a `${GLOB:FILE}` matches."""
        if not row.globbed:
            return row.inputs
        return row.inputs + [each for each in row.gathered_files if self.run.history.outcome(each[0]) == "passed"]

    def _find(self, producer: str, file: str) -> str | None:
        output = self._output(producer)
        return output.find(file, last_of_several=self.kind.takes_last_match) if output else None

    def _folder_to_read(self, reader: str, producer: str) -> str:
        """The producer's folder in its attempt, so that verification notices if a consumer changes a file.

        If an earlier reader has added files there, the reader gets a folder of links to the recorded ones.
        """
        layout, output = self.run.layout, self._output(producer)
        assert output
        folder = f"{layout.attempt_rows(*self.run.history.accepted_attempt[producer].key).absolute()}/{producer}"
        recorded = {*output.artifacts, evidence.RESULT}
        if evidence.entries(folder).keys() <= recorded:
            return folder
        view = layout.views(reader).absolute() / producer
        shutil.rmtree(view, ignore_errors=True)
        view.mkdir(parents=True)
        link_recorded(folder, str(view), recorded)
        return str(view)

    def _producer_obstacle(self, row: Row) -> Blocked | None:
        after = set(row.after)
        for producer in row.depends_on:
            outcome = self.run.history.outcome(producer)
            # One without an outcome is still to run, unless the run has no job for it.
            if producer in after and outcome != "passed" and (outcome or producer not in self.run.shard_of):
                continue
            if outcome != "passed" or self._output(producer) is None:
                state = {"failed": "failed", "blocked": "is blocked"}.get(outcome or "", "has no verified output")
                return Blocked(f"depends on {producer}, which {state}")
        return None

    def _shard_obstacle(self, shard: Shard) -> tuple[Blocked, str] | None:
        """What blocks every row of the shard, and its blocker category."""
        row, name = self.run.representative_row(shard), shard.pool
        if reason := objection(self.site.pools[name], row) if name in self.site.pools else "is not in the site":
            return Blocked(f"pool {name} {reason}"), NO_POOL
        if unset := self.site.unset.get(name):
            return Blocked(f"pool {name} needs {', '.join(unset)} to be set"), ENVIRONMENT_BLOCKED
        wanted = [
            each for each in (*self.config.secrets, *row.env_names) if each not in self.site.pools[name].own_secrets
        ]
        if absent := [each for each in wanted if not os.environ.get(each)]:
            category = "missing_provider_environment" if row.provider else ENVIRONMENT_BLOCKED
            return Blocked(f"{', '.join(absent)} must be set in the environment"), category
        return None

    def _output(self, producer: str) -> Output | None:
        if producer not in self.outputs:
            self.note_outputs(verify_shard(self.run, self.run.shard_of[producer])[0])
            self.outputs.setdefault(producer, None)
        return self.outputs[producer]
