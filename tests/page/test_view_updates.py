"""How the viewer keeps a page up to date, asked in this process: what an update holds, and what it costs."""

import cProfile
import itertools
import json
import pstats
import random

import pytest
from msgspec.structs import replace

from evalshard.evidence.verify import decode_result
from evalshard.manifest.table import Table
from evalshard.model.identity import Conditions
from evalshard.model.outcomes import RowResult
from evalshard.model.plan import Shard
from evalshard.model.receipts import AttemptClosed, AttemptOpened, JobFlagged, JobSubmitted, Revised
from evalshard.model.revisions import Revision
from evalshard.scores import kept
from evalshard.scores.rows import RowFiles
from evalshard.state.progress import Pace
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.view.board import Board
from evalshard.worker import evidence

BY_STEP = Table(repeats=("seed",), x="step")


class Synthetic:
    """A run of many rows whose plan is that of a real one. Its receipts and journals are written here, by hand."""

    def __init__(self, real, root, size, axis="step", table=BY_STEP, task_axis="task"):
        source, self.axis, self.task_axis = Run.open(real), axis, task_axis
        first, ids = source.rows["first"], [f"r{number}" for number in range(size)]
        rows = [
            replace(
                first,
                id=name,
                scores="s.json",
                axes={axis: str(at // 10), task_axis: f"t{at // 5 % 2}", "seed": str(at % 5)},
            )
            for at, name in enumerate(ids)
        ]
        shards = tuple(
            Shard(shard_id=f"s{at}", pool="local", row_ids=(*ids[at : at + 50],)) for at in range(0, size, 50)
        )
        digest = files.write(root / "ops/source/rows.json", files.encode(rows))
        self.run = Run(root, replace(source.plan, rows_sha256=digest, shards=shards, blocked=(), table=table), rows)
        self.run.save(self.run.plan)

    def append(self, steps, tasks=("t0", "t1"), changed=(), **more):
        """Record a revision with the rows of these steps, as a watch does, and send them."""
        run, number = self.run, self.run.plan.revision + 1
        names = self.axis, self.task_axis, "seed"
        axes = [dict(zip(names, values, strict=True)) for values in itertools.product(steps, tasks, "01234")]
        rows = [replace(run.rows["r0"], id=f"r{at}", axes=own) for at, own in enumerate(axes, len(run.rows))]
        shard = Shard(shard_id=f"added{number}", pool="local", row_ids=tuple(row.id for row in rows), revision=number)
        revision = Revision(schema="evalshard_revision_v1", number=number, rows=(*rows, *changed), shards=(shard,))
        digest = files.write(run.layout.revision(number), files.encode(revision))
        run.ledger.append(Revised(number=number, files={"revision": digest}, added=len(rows), **more))
        self.send(shard)
        return shard

    def close(self, shard):
        (attempt,) = self.run.history.attempts[shard.shard_id]
        folder, rows = self.run.layout.attempt_rows(*attempt.key), {}
        for result in map(decode_result, (folder.parent / evidence.JOURNAL).read_bytes().splitlines()):
            rows[result.row_id] = RowFiles(self.run, result, f"{folder}/{result.row_id}")
        digest = kept.keep(self.run, attempt, rows, ())
        self.run.ledger.append(attempt.receipt(AttemptClosed, accepted=tuple(rows), scores_sha256=digest))

    def send(self, shard, **more):
        self.run.ledger.append(
            AttemptOpened(
                shard_id=shard.shard_id,
                attempt=1,
                row_ids=shard.row_ids,
                pool="local",
                labels={"pool": "local"},
                **more,
            )
        )

    def finish(self, shard, row_id, metric="acc", value=None):
        value = value or int(row_id[1:]) % 100 / 100
        folder = self.run.layout.attempt(shard.shard_id, 1)
        digest = files.write(folder / "rows" / row_id / "s.json", files.encode({metric: value}))
        ending = {"outcome": "passed", "failure_class": "", "exit_code": 0, "command": ()}
        result = RowResult(row_id=row_id, shard_id=shard.shard_id, attempt=1, artifacts={"s.json": digest}, **ending)
        with (folder / evidence.JOURNAL).open("ab") as journal:
            journal.write(files.encode(result) + b"\n")


def test_a_queued_job_shows_the_schedulers_reason(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 100)
    made.send(made.run.plan.shards[0])
    (attempt,) = made.run.history.live_attempts()
    made.run.ledger.append(
        attempt.receipt(JobSubmitted, job_id="77"), attempt.receipt(JobFlagged, reason="waiting: QOSMaxGRESPerUser")
    )
    progress = Board(tmp_path).data()["progress"]
    (job,) = progress["jobs"]
    assert job["state"].startswith("queued for") and job["state"].endswith("waiting: QOSMaxGRESPerUser")
    assert job["where"] == "on local, job 77" and "In no job yet: 50 rows" in progress["unsent"]


class Follower:
    """Holds the cells and trends that the page would, and asks the viewer for more as web/live.js does."""

    def __init__(self, root):
        self.board = Board(root)
        data = self.board.data()
        self.epoch, self.since, self.row_ids = data["epoch"], data["since"], data["rows"]["id"]
        self.take(data)

    def take(self, reply):
        reply = json.loads(files.encode(reply))
        if whole := reply.get("scores"):
            size = len(whole["value"])
            columns = [decoded(whole[name], size) for name in ("interval", "about", "rows")]
            self.cells = [list(cell) for cell in zip(whole["value"], *columns, strict=True)]
            self.trends = [curve["trend"] for curve in whole["curves"]]
            lines = list(zip(*(decoded(column, whole["lines"]) for _, column in whole["down"]), strict=True))
            columns = decoded(whole["column"], size)
            self.names = [(lines[line], column) for line, column in zip(whole["line"], columns, strict=True)]
            self.curves = [dict(zip(curve["steps"], curve["cells"], strict=True)) for curve in whole["curves"]]
        self.table, self.patched = reply["table"], reply["patched"]
        for place, _, labels, original, curve, step in reply["added"]:
            self.cells.append(None)
            self.names.append((tuple(labels), self.names[original][1]))
            if curve is not None:
                self.curves[curve][step] = place
        for place, *cell in reply["cells"]:
            self.cells[place] = cell
        for place, trend in reply["trends"]:
            self.trends[place] = trend

    def update(self):
        changes = self.board.changes(self.epoch, self.since, len(self.row_ids), self.table, self.patched)
        self.since = changes["since"]
        self.row_ids += [row_id for row_id, _ in changes["appended"]]
        self.take(changes)
        return changes

    def catch_up(self):
        reply = self.board.table(self.table, self.patched)
        self.take(reply)
        return reply

    @property
    def shown(self):
        """All that the page shows, whatever the order of its cells."""
        curves = [{step: self.names[place] for step, place in curve.items()} for curve in self.curves]
        return self.row_ids, dict(zip(self.names, self.cells, strict=True)), curves, self.trends


def decoded(column, size):
    values, at = column["values"], column["at"]
    return [values[code] for code in at] if at else values * size if len(values) == 1 else values


def test_a_table_that_is_updated_result_by_result_is_the_one_that_is_made_whole(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 50)
    (shard,) = made.run.plan.shards
    made.send(shard)
    page, made_again, behind = Follower(tmp_path), [], []
    for number, row_id in enumerate(random.Random(1).sample(shard.row_ids, 50)):
        made.finish(shard, row_id, "loss" if number == 45 else "acc")
        if page.update()["behind"]:
            behind.append(number)
            made_again += [number] * bool(page.catch_up()["scores"])
        assert not page.update()["behind"]
        whole = Follower(tmp_path)
        assert (page.cells, page.trends) == (whole.cells, whole.trends)
    # Only the first score of a metric changes the layout.
    assert made_again == [0, 45] and len(behind) < 20
    assert any(page.trends) and "best" in {about[2] for _, _, about, _ in page.cells}


def finished(real, root, size, *layout):
    """A run whose first 50 rows have scores."""
    made = Synthetic(real, root, size, *layout)
    first = made.run.plan.shards[0]
    made.send(first)
    for row_id in first.row_ids:
        made.finish(first, row_id)
    return made


def test_new_checkpoints_join_the_table_that_the_page_has(mixed, tmp_path):
    made, page = finished(mixed.root, tmp_path, 50), Follower(tmp_path)
    for steps in (["9"], ["7", "12"]):
        shard = made.append(steps)
        assert len(page.update()["added"]) == 3 * len(steps) and not page.board.is_outdated
        for row_id in random.Random(1).sample(shard.row_ids, len(shard.row_ids)):
            made.finish(shard, row_id)
            changes = page.update()
            assert changes["cells"] and page.catch_up()["scores"] is None
            assert page.shown == Follower(tmp_path).shown
    assert changes["head"]["headline"] == "80 of 80 rows done" and ("Revision", "2") in page.catch_up()["identities"]


@pytest.mark.parametrize(
    ("steps", "tasks"),
    [(["9"], ["t0"]), (["9"], ["t0", "t1", "t2"]), (["0", "1", "2", "3", "4"], ["t2"])]
    + [([step], ["t0", "t1"]) for step in ("final", "4.0", "4")],
)
def test_new_rows_of_another_shape_get_a_new_table_and_keep_the_page(mixed, tmp_path, steps, tasks):
    made, page = finished(mixed.root, tmp_path, 50), Follower(tmp_path)
    made.append(steps, tasks)
    assert page.update()["behind"] and page.catch_up()["scores"] and not page.board.is_outdated
    assert page.shown == Follower(tmp_path).shown


@pytest.mark.parametrize(
    ("table", "models", "tasks", "is_new"),
    [
        (Table(repeats=("seed",)), ["9"], ["t0", "t1"], False),
        (Table(repeats=("seed",)), ["4"], ["t0", "t1"], True),
        (Table(repeats=("seed",), rows=("task",)), ["0", "1", "2", "3", "4"], ["t2"], True),
        (Table(repeats=("seed",), columns=("model",)), ["9"], ["t0", "t1"], True),
        (Table(splits=("seed",)), ["9"], ["t0", "t1"], True),
    ],
    ids=["a model", "a model again", "a task down the table", "a model across it", "parts that are not merged"],
)
def test_a_table_without_curves_grows_into_the_one_that_is_made_whole(mixed, tmp_path, table, models, tasks, is_new):
    made, page = finished(mixed.root, tmp_path, 50, "model", table), Follower(tmp_path)
    made.append(models, tasks)
    page.update()
    assert bool(page.catch_up()["scores"]) == is_new and page.shown == Follower(tmp_path).shown


def test_a_line_whose_cells_compete_with_each_other_gets_a_new_table(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 20, "language", Table(repeats=("seed",), columns=("model",)), "model")
    (shard,) = made.run.plan.shards
    made.send(shard)
    # Each language has a metric of its own, so only the models are rivals.
    for number, row_id in enumerate(shard.row_ids):
        made.finish(shard, row_id, "acc" if number < 10 else "bleu")
    page = Follower(tmp_path)
    made.append(["9"])
    page.update()
    assert page.catch_up()["scores"] and page.shown == Follower(tmp_path).shown


def test_new_rivals_correct_the_marks_of_the_old(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 20)
    (shard,) = made.run.plan.shards
    made.send(shard)
    # The second step is better with p = 0.009, which is significant among 2 rivals and not among 12.
    for row_id, value in zip(shard.row_ids, [0.5] * 10 + [0.52, 0.53, 0.51, 0.54, 0.52] * 2, strict=True):
        made.finish(shard, row_id, value=value)
    page = Follower(tmp_path)
    assert page.cells[0][2][2] == ""
    made.append([str(step) for step in range(2, 12)])
    assert page.update()["behind"] and page.catch_up()["scores"] is None
    assert page.cells[0][2][2] == "tied"


@pytest.mark.parametrize("is_restarted", [True, False])
def test_a_revision_that_changes_an_earlier_row_has_the_run_read_afresh(mixed, tmp_path, is_restarted):
    made, page = finished(mixed.root, tmp_path, 50), Follower(tmp_path)
    change = {"restarted": ("r3",)} if is_restarted else {"changed": [replace(made.run.rows["r3"], axes={})]}
    made.append(["9"], **change)
    page.update()
    assert page.board.is_outdated


def test_the_time_left_counts_the_pace_across_a_revision(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 50)
    pace = Pace(made.run)
    pace.left_s(50, 1, now=0)
    made.append(["9"])
    # 20 of the 60 rows took 10 s.
    assert pace.left_s(40, 1, now=10) == 20


def test_a_result_beside_out_of_date_rows_changes_only_its_own_cells(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 150)
    old, new, stale = made.run.plan.shards
    for shard, model in ((old, "1"), (stale, "1"), (new, "2")):
        made.send(shard, conditions=Conditions(variables={"MODEL": model}))
    for row_id in old.row_ids:
        made.finish(old, row_id)
    made.close(old)
    made.finish(new, new.row_ids[0])
    page = Follower(tmp_path)
    assert sum(value is not None for value, *_ in page.cells) == 1
    for row_id in new.row_ids[1:]:
        made.finish(new, row_id)
        page.update()
        assert page.catch_up()["scores"] is None
    made.close(new)
    assert not page.update()["behind"] and page.cells == Follower(tmp_path).cells
    # A job that began before the change gives results that turn out to be out of date once it is closed.
    for row_id in stale.row_ids:
        made.finish(stale, row_id)
    page.update()
    page.catch_up()
    made.close(stale)
    assert page.update()["behind"] and page.catch_up()["scores"]
    assert page.cells == Follower(tmp_path).cells and sum(value is not None for value, *_ in page.cells) == 15


def cost_of_an_update(real, root, size):
    """The calls and the bytes of an update in which a job has ended and a result completes an average."""
    made = Synthetic(real, root, size)
    first, second = made.run.plan.shards[:2]
    for shard in (first, second):
        made.send(shard)
    for row_id in second.row_ids[:9]:
        made.finish(second, row_id)
    page = Follower(root)
    page.update()
    made.run.ledger.append(made.run.history.attempts[first.shard_id][0].receipt(AttemptClosed))
    made.finish(second, second.row_ids[9])
    with cProfile.Profile() as profile:
        changes = page.update()
    assert changes["rows"] == [(59, "passed", "", None)]
    cell, average = changes["cells"]
    assert (cell[1], average[1], average[3][1]) == (0.57, 0.545, "mean of 2")
    assert page.catch_up()["scores"] is None
    return pstats.Stats(profile).total_calls, len(files.encode(changes))


@pytest.mark.parametrize("size", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_an_update_costs_no_more_in_a_large_run(mixed, tmp_path, size):
    # The first also pays for what is imported and cached only once.
    _, small, large = (cost_of_an_update(mixed.root, tmp_path / str(at), n) for at, n in enumerate((100, 100, size)))
    assert large[0] < 1.05 * small[0] and large[1] < 1.05 * small[1]


def cost_of_a_checkpoint(real, root, size):
    """The bytes of the update that adds a checkpoint, and the calls of the one that brings its first result."""
    made, page = finished(real, root, size), Follower(root)
    shard = made.append(["100000"])
    sent = len(files.encode(page.update()))
    made.finish(shard, shard.row_ids[0])
    with cProfile.Profile() as profile:
        changes = page.update()
    assert changes["cells"][0][1] == size % 100 / 100
    return sent, pstats.Stats(profile).total_calls


@pytest.mark.parametrize("size", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_new_checkpoint_sends_no_more_in_a_large_run(mixed, tmp_path, size):
    sizes = enumerate((100, 100, size))
    _, small, large = (cost_of_a_checkpoint(mixed.root, tmp_path / str(at), n) for at, n in sizes)
    # Places and IDs have more digits.
    assert large[0] < 1.3 * small[0] and large[1] < 1.05 * small[1]
