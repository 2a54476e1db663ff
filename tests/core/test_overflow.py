"""The setting `overflow`, and what it means for approvals. faults/test_lifecycle_machine.py tests the moves."""

import pytest
import yaml
from msgspec.structs import replace

from evalshard.gates import limits
from evalshard.lifecycle.lifecycle import Lifecycle
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.model.receipts import RowsCancelled
from evalshard.placement.site import load_site
from evalshard.support.errors import UserError
from faults.test_lifecycle_machine import MovingMachine, only, two_pools


@pytest.mark.parametrize("name", ["a", "clod"])
def test_overflow_must_name_another_pool(tmp_path, name):
    pools = {"a": {"backend": "local", "overflow": [name]}, "cloud": {"backend": "local"}}
    (tmp_path / "site.yaml").write_text(yaml.dump({"pools": pools}))
    with pytest.raises(UserError, match=f"pool a: `overflow` must name other pools, not `{name}`.*cloud"):
        load_site(tmp_path / "site.yaml")


def test_adding_overflow_needs_a_new_approval_unless_the_pool_cannot_take_the_rows():
    machine = MovingMachine(only(3))
    run, pools = machine.run, two_pools()

    def needed(pools):
        return limits.needed(run.plan, run.rows, replace(machine.site, pools=pools))

    approved = needed(two_pools(overflow=()))
    assert {"pools: near (simulated)", "concurrency: 4 on pool near, not 0"} <= {
        *limits.excess(needed(pools), approved)
    }
    assert not limits.excess(needed(pools | {"near": replace(pools["near"], provides=())}), approved)
    machine.teardown()


def test_rows_never_move_to_a_pool_that_cannot_take_them():
    pools = two_pools()
    machine = MovingMachine(only(3), pools | {"near": replace(pools["near"], provides=())})
    for _ in range(4):
        machine.tick(50)
    assert {job.pool for job in machine.cluster.jobs} == {"far"}
    machine.teardown()


def test_a_row_whose_worker_always_crashes_while_preparing_it_is_not_sent_for_ever():
    machine = MovingMachine(only(0), two_pools(overflow=()))
    for _ in range(4):
        for job in machine.cluster.alive():
            (job.sent.folder / "rows/fit").mkdir(parents=True)
            job.log(b"")
            machine.cluster.end(job, "crashed")
            machine.cluster.show_files()
        machine.tick(1)
        machine.tick(50)
    assert (len(machine.cluster.jobs), machine.run.history.outcome("fit")) == (2, "failed")
    machine.folder.cleanup()


def test_rows_that_a_watch_adds_overflow_too(monkeypatch):
    monkeypatch.setattr(Lifecycle, "_start_pool", lambda *_: None)  # The machine steps the pools itself.
    machine = MovingMachine(only(3))
    machine.fill({"far"})
    settings = LifecycleSettings(machine.config, machine.site, clock=lambda: machine.cluster.now, tell=print)
    machine.lifecycle = Lifecycle(machine.run, settings, shards=(), more=machine.run.history.live_attempts())
    machine.lifecycle.add(machine.run.plan.shards, lambda _: None)
    for _ in range(30):
        machine.work_on("near", steps=30, seconds=10)
    assert machine.pools_of_results() == {"near": 10}
    machine.teardown()


def test_a_queued_job_whose_first_row_was_removed_stays_where_it_is():
    machine = MovingMachine(only(3))
    machine.tick(1)
    attempt = machine.run.history.live_attempts()[0]
    shard_id = machine.run.shard_of.pop(attempt.row_ids[0])
    attempt.superseded.add(attempt.row_ids[0])
    overflow = machine.lifecycle.dispatchers[attempt.opened.pool]._overflow
    waiting = [each.job.attempt for each in overflow._waiters(1e9, False) if each.job]
    assert waiting and attempt not in waiting
    machine.run.shard_of[attempt.row_ids[0]] = shard_id
    attempt.superseded.clear()
    machine.teardown()


def test_a_row_that_is_cancelled_on_its_way_to_another_pool_still_lets_its_shard_finish():
    machine = MovingMachine(only(3))
    machine.fill({"far"})
    machine.tick(1)
    far, near = (machine.lifecycle.dispatchers[name] for name in ("far", "near"))
    (backlog,) = far._backlogs.values()
    row_ids = backlog.take()
    machine.run.ledger.append(RowsCancelled(row_ids=tuple(row_ids)))
    # Each pool looks at the cancellation while the row belongs to the other.
    near.step()
    far.shared.whereabouts.assign(row_ids, "near")
    far.shared.whereabouts.deliver(backlog.shard, row_ids)
    machine.fill(set())
    for _ in range(10):
        for pool in ("far", "near"):
            machine.work_on(pool, steps=30, seconds=10)
    assert row_ids and machine.run.layout.marker(backlog.shard.shard_id).exists()
    machine.folder.cleanup()
