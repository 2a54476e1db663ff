"""An approval's concurrency and hours hold, because they are reserved before a job is sent."""

from types import SimpleNamespace

import pytest

from evalshard.backends.pool import Claim
from evalshard.gates import budget, limits, scope
from evalshard.gates.records import ApprovedLimits
from evalshard.lifecycle.admission import Admission
from evalshard.manifest.forms import Resources
from evalshard.manifest.rows import Row
from evalshard.model.plan import Shard
from evalshard.placement.site import Site, parse_pool

NO_LISTS = dict.fromkeys(("pools", "queues", "resource_classes", "providers", "secrets"), ())


class Cluster:
    """The admission of a run whose jobs are all taken at once, as SLURM takes them. Each row reserves one hour."""

    def __init__(self, monkeypatch, shards, approved, size=None):
        self.tickets, self.attempts = {}, {}
        monkeypatch.setattr(budget.UsageMeter, "hours_of", lambda _, attempt: (attempt.hours, attempt.hours))
        monkeypatch.setattr(budget, "RECOUNT_S", 0)
        rows = {each: Row(id=each, argv=(), resources=size or Resources(gpus=1)) for ids in shards for each in ids}
        self.waiting = {f"s{at:02d}": list(row_ids) for at, row_ids in enumerate(shards)}
        self.run = SimpleNamespace(rows=rows, history=SimpleNamespace(all_attempts=list))
        self.budget = budget.Budget(self.run, approved, dict.fromkeys(rows, 3600), "evalshard approve")
        self.admission = Admission(lambda: None, self.budget)

    def admit(self, claims=()):
        """Ask for a job for each shard that has rows left and no job, and return the shards that get one."""
        for name in (name for name, row_ids in self.waiting.items() if row_ids and name not in self.tickets):
            self.admission.queue("p", name, 0, self.budget.with_claims("p", tuple(claims)))
        admitted = []
        while ticket := self.admission.admit("p"):
            if covered := self.admission.reserve(ticket, self.waiting[ticket.owner]):
                self.start(ticket, covered)
                admitted.append(ticket.owner)
            else:
                self.admission.release(ticket)
        return admitted

    def start(self, ticket, row_ids, hours=0):
        name = ticket.owner
        self.tickets[name], self.attempts[name] = ticket, SimpleNamespace(row_ids=list(row_ids), hours=hours)
        self.waiting[name] = [each for each in self.waiting[name] if each not in row_ids]
        self.admission.note_attempt(ticket, self.attempts[name])

    def end(self, name, hours):
        self.attempts[name].hours = hours
        self.admission.release(self.tickets.pop(name))

    def blocked(self):
        return [each for each, row in self.run.rows.items() if self.budget.obstacle(row, "p")]


def gpu_hours(limit):
    return ApprovedLimits(**NO_LISTS, concurrency={}, gpu_hours=limit)


def test_no_more_jobs_are_sent_than_were_approved(monkeypatch):
    pool, row = parse_pool("p", {"backend": "slurm"}, "the site"), Row(id="0", argv=())
    plan = SimpleNamespace(
        secrets=(), purpose="result", is_native=True, shards=[Shard(shard_id="s", pool="p", row_ids=("0",))]
    )
    approved = limits.needed(plan, {"0": row}, Site(pools={"p": pool}))
    cluster = Cluster(monkeypatch, [[str(each)] for each in range(70)], approved)
    assert len(cluster.admit(pool.claims("p", row))) == approved.concurrency["pool p"] == 64


def test_local_gpus_are_held_to_the_approved_number(monkeypatch):
    cluster = Cluster(monkeypatch, "abcd", ApprovedLimits(**NO_LISTS, concurrency={"local GPUs": 3}))
    assert len(cluster.admit([Claim("local:GPUs", 1, 8)])) == 3


def test_rows_wait_for_what_others_leave_and_are_blocked_once_nothing_can_come_back(monkeypatch):
    cluster = Cluster(monkeypatch, "abcd", gpu_hours(2.5))
    assert (cluster.admit(), cluster.admit()) == (["s00", "s01"], [])
    cluster.end("s00", 0.25)
    assert cluster.admit() == ["s02"]
    cluster.end("s01", 1)
    assert (cluster.admit(), cluster.blocked()) == ([], [])
    cluster.end("s02", 1)
    assert (cluster.admit(), cluster.blocked()) == (["s03"], ["d"])


def test_a_shard_goes_in_parts_and_a_row_without_gpus_needs_no_gpu_hours(monkeypatch):
    cluster = Cluster(monkeypatch, ["abcde"], gpu_hours(3))
    for part in ("abc", "de"):
        assert cluster.admit() == ["s00"] and cluster.attempts["s00"].row_ids == list(part)
        cluster.end("s00", 0.5)
    free = Cluster(monkeypatch, "ab", gpu_hours(1e-9), Resources())
    assert (free.admit(), free.blocked()) == (["s00", "s01"], [])


@pytest.mark.parametrize(("used", "admitted"), [(0.1, ["s01"]), (1.5, [])])
def test_an_adopted_job_counts_with_its_reservation_or_with_more(monkeypatch, used, admitted):
    cluster = Cluster(monkeypatch, "abc", gpu_hours(2))
    cluster.start(cluster.admission.hold("s00", ()), ["a"], used)
    assert cluster.admit() == admitted


@pytest.mark.slow
def test_a_run_reserves_timeouts_without_a_pilot_and_the_audit_reports_an_overspend(fresh):
    # Row `slow` has no timeout, and takes far longer than the smoke suggests.
    timed = {"id": "t{n}", "matrix": {"n": list(range(12))}, "command": "true", "timeout_s": 1}
    fresh.manifest(timed, {"id": "slow", "command": "sleep 3", "depends_on": [f"t{n}" for n in range(12)]})
    fresh.configure({"smoke": ["t0"]})
    fresh.site(local={"backend": "local", "provides": ["*"], "cpus": 2})
    fresh.commit()
    fresh.call("preflight")
    fresh.run(stage="smoke")
    fresh.call("approve", "--yes", "--waive-pilot", "short rows", "--cpu-hours", 1.9 / 3600)
    assert "over its budget" in fresh.run(stage="formal")
    assert fresh.collection()["parallel"]["peak_concurrency"] == 1 and fresh.collection()["parallel"]["retries"] == 0
    assert "over its budget" in fresh.call("publish", fresh.root, "--dry-run", code=1).out
    fresh.call("approve", "--yes", "--cpu-hours", 1)
    fresh.run(stage="formal")
    fresh.call("publish", fresh.root, "--dry-run")


def test_a_smoke_covers_each_model_within_its_limit(fresh):
    matrix = {"ckpt": [f"step{n}" for n in range(10)], "base_model": ["a", "b"], "seed": [1, 2, 3]}
    fresh.manifest({"id": "e-{ckpt}-{base_model}-{seed}", "matrix": matrix, "command": "true"})
    for max_rows, covered in ((100, 12), (4, 6)):
        fresh.configure({"max_rows": max_rows})
        with fresh.inside():
            context = fresh.context()
            rows = [context.rows[each] for each in scope.choose(context, "smoke")]
        assert len(rows) == min(10, max_rows)
        assert len(set().union(*map(scope.models, rows))) == covered
