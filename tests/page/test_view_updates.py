"""How the viewer keeps a page up to date, asked in this process: what an update holds."""

import random

import pytest
from msgspec.structs import replace

from evalshard.manifest.table import Table
from evalshard.model.identity import Conditions
from evalshard.model.receipts import JobFlagged, JobSubmitted
from evalshard.state.progress import Pace
from evalshard.view.board import Board
from page.synthetic import Follower, Synthetic, deciding, finished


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


def test_a_result_shows_at_once_and_other_cells_go_on_while_the_table_waits_for_a_new_column(mixed, tmp_path):
    made, page = finished(mixed.root, tmp_path, 100), Follower(tmp_path)
    second = made.run.plan.shards[1]
    made.send(second)
    made.finish(second, "r50", "bleu", 31.5)
    changes = page.update()
    assert changes["behind"] and changes["results"] == [(50, "bleu 31.5")] and not changes["cells"]
    made.finish(second, "r60")
    assert page.update()["cells"][0][1] == 0.6
    # So they do beside rows that the table has no place for.
    added = made.append(["9"], ["t2"])
    made.finish(added, "r100", value=0.25)
    made.finish(second, "r70")
    changes = page.update()
    assert changes["cells"][0][1] == 0.7 and (100, "acc 0.25") in changes["results"]
    assert page.catch_up()["scores"] and page.shown == Follower(tmp_path).shown


def test_the_latest_results_leave_out_the_metrics_that_the_table_does(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 50, table=Table(metrics=("acc",)))
    (shard,) = made.run.plan.shards
    made.send(shard)
    page = Follower(tmp_path)
    made.finish(shard, "r1")
    made.finish(shard, "r2", "loss")
    assert page.update()["results"] == [(1, "acc 0.01"), (2, "")]


def test_a_fresh_result_never_joins_a_table_of_out_of_date_ones(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 100)
    old, new = made.run.plan.shards
    for shard, model in ((old, "1"), (new, "2")):
        made.send(shard, conditions=Conditions(variables={"MODEL": model}))
    for row_id in old.row_ids:
        made.finish(old, row_id)
    made.close(old)
    page = Follower(tmp_path)
    assert sum(value is not None for value, *_ in page.cells) == 15
    made.finish(new, "r50")
    changes = page.update()
    assert changes["results"] == [(50, "acc 0.5")] and not changes["cells"] and not page.update()["cells"]
    assert page.catch_up()["scores"] and [value for value, *_ in page.cells if value is not None] == [0.5]


def test_after_an_early_stop_only_a_further_stop_makes_a_new_table(mixed, tmp_path):
    made = deciding(mixed.root, tmp_path, 200)
    page, made_again = Follower(tmp_path), 0
    assert "0 is beaten" in page.catch_up()["decision"]["sentences"][0]
    for shard in made.run.plan.shards[5:]:
        shard = replace(shard, row_ids=(*made.run.open_rows(shard.shard_id),))
        made.send(shard)
        made.finish_as_models(shard)
        assert page.update()["cells"] and page.catch_up()["scores"] is None
        assert page.shown == Follower(tmp_path).shown
        made.close(shard)
        page.update()
        made_again += bool(page.catch_up()["scores"])
        assert page.shown == Follower(tmp_path).shown
    assert made_again == 1 and "0, 3 are beaten" in page.catch_up()["decision"]["sentences"][0]
    assert all("stopped early" in about[4] for _, _, about, _ in page.cells)
