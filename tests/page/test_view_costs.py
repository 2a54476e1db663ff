"""An update of the live page costs no more in a large run. Calls and bytes are counted, not seconds."""

import cProfile
import pstats

import pytest
from msgspec.structs import replace

from evalshard.manifest.table import Table
from evalshard.model.receipts import (
    AttemptClosed,
)
from evalshard.support import files
from page.synthetic import Follower, Synthetic, deciding, finished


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


def of_a_new_column(real, root, size):
    return finished(real, root, size), 1, "bleu"


def in_a_cell_of_half_the_run(real, root, size):
    return finished(real, root, size, "step", Table(repeats=("step", "seed"))), 1, "acc"


def after_an_early_stop(real, root, size):
    return deciding(real, root, size // 5), 5, "acc"


def cost_of_a_result(prepare, real, root, size):
    made, number, metric = prepare(real, root, size)
    shard = made.run.plan.shards[number]
    made.send(replace(shard, row_ids=(*made.run.open_rows(shard.shard_id),)))
    page, row_id = Follower(root), shard.row_ids[1]
    page.update()
    made.finish(shard, row_id, metric, 0.5)
    with cProfile.Profile() as profile:
        changes = page.update()
    assert changes["results"] == [(int(row_id[1:]), f"{metric} 0.5")]
    return pstats.Stats(profile).total_calls, len(files.encode(changes))


@pytest.mark.parametrize("size", [12_000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("prepare", [of_a_new_column, in_a_cell_of_half_the_run, after_an_early_stop])
def test_a_result_that_changes_much_of_the_table_shows_at_no_higher_cost(mixed, tmp_path, prepare, size):
    sizes = enumerate((500, 500, size))
    _, small, large = (cost_of_a_result(prepare, mixed.root, tmp_path / str(at), n) for at, n in sizes)
    assert large[0] < 1.05 * small[0] and large[1] < 1.05 * small[1]
