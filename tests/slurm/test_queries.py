"""Reading SLURM's answers. Scripts stand in for its commands; the lab tests use the real ones."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalshard.backends.base import Blocked, Later, Submitted, Unreachable, Unsure
from evalshard.backends.slurm import limits, queries, sbatch
from evalshard.backends.slurm.account_limits import AccountLimits
from evalshard.backends.slurm.pool import SlurmPool
from evalshard.backends.slurm.queries import Cluster, NoAccounting, SlurmJob, meaning
from labs.slurm_stand_in import squeue_text

FAILED = "sbatch: error: Batch job submission failed: "
POLICY = f"{FAILED}Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("NODE_FAIL", ("ended", "infrastructure")),
        ("OUT_OF_ME+", ("ended", "infrastructure")),
        ("TIMEOUT", ("ended", "timeout")),
        ("CANCELLED by 123", ("ended", "cancelled")),
        ("CANCELLED+", ("ended", "cancelled")),
        ("PREEMPTED", ("ended", "preemption")),
        ("COMPLETING", ("running", "")),
        ("REQUEUE_H+", ("queued", "")),
        ("COMPLET+", ("unknown", "")),
        ("A_NEW_STATE", ("unknown", "")),
        ("", ("unknown", "")),
    ],
)
def test_a_state_has_one_meaning(state, expected):
    assert meaning(state) == expected


@pytest.mark.parametrize(
    ("reason", "partition", "never_starts"),
    [
        ("QOSMaxWallDurationPerJobLimit", "a", True),
        ("PartitionTimeLimit", "a", True),
        ("PartitionTimeLimit", "a,b", False),
        ("QOSMaxJobsPerUserLimit", "a", False),
        ("AssocGrpGRES", "a", False),
        ("PartitionNodeLimit", "a", False),
        ("PartitionConfig", "a", False),
        ("Job's QOS not permitted to use this partition (a allows vip not normal)", "a", True),
        ("Priority", "a", False),
    ],
)
def test_only_a_request_that_can_never_be_met_is_given_up(reason, partition, never_starts):
    assert SlurmJob(job_id="1", state="PENDING", reason=reason, partition=partition).status.must_stop is never_starts


@settings(max_examples=40)
@given(st.lists(st.text(), min_size=1, max_size=3), st.sampled_from(["", "Welcome to node 17\n42\n"]))
def test_any_job_name_survives_a_banner(names, banner):
    text = banner + squeue_text(*({"job_id": str(n), "name": name} for n, name in enumerate(names)))
    assert [job.name for job in queries._parse(text, list(queries._FIELDS))] == names


def test_fields_are_converted(stand_in):
    ended = {"state": "FAILED", "exit": "768", "end": "1700000000", "stdout": "%A_%2a%%.%j", "work_dir": "/w"}
    stand_in.queue(
        {"job_id": "7_3", "raw_id": "9", "elapsed": "1-02:03:04", **ended},
        {"job_id": "8", "state": "FAILED", "exit": "9"},
        {"job_id": "10", "state": "RUNNING", "end": "1700000000", "preempted": "N/A"},
        {"job_id": "11", "state": "FAILED", "preempted": "1700000000"},
    )
    first, killed, running, graceful = Cluster().queue()
    assert (first.elapsed_s, first.exit_code, first.ended_at) == (93784, 3, 1700000000)
    assert first.stdout == "/w/7_03%.9"
    assert (killed.exit_code, running.ended_at, graceful.status.cause) == (137, None, "preemption")


@pytest.mark.parametrize(
    ("pattern", "path"),
    [("%N-%t.%b%r", "/w/gpu07-0.32"), ("/%12j%9x", "/0000000009name"), (r"/a\\b\%j", r"/a\b%j"), ("", "")],
)
def test_a_logs_pattern_is_filled_in_as_slurm_does(pattern, path):
    job = {"job_id": "7_13", "raw_id": "9", "name": "name", "nodes": "gpu[07-09]", "restarts": "2", "work_dir": "/w"}
    (parsed,) = queries._parse(squeue_text(job | {"stdout": pattern}), list(queries._FIELDS))
    assert parsed.stdout == path


@pytest.mark.parametrize(
    ("job_id", "expected"),
    [("5", "5"), ("5_2", "5_2"), ("5_[1-3,7%2]", "5_1 5_2 5_3 5_7"), ("5_[0-8:4]", "5_0 5_4 5_8")],
)
def test_a_record_of_several_elements_is_expanded(job_id, expected):
    assert [job.job_id for job in SlurmJob(job_id=job_id, state="CANCELLED").elements()] == expected.split()


def test_a_prefix_is_used_and_the_users_own_filters_are_not(stand_in, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "mine")
    stand_in.script("squeue", 'echo "${SQUEUE_PARTITION:-all} $VIA"')
    assert Cluster(prefix=("env", "VIA=hop")).ask("squeue") == "all hop\n"


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("echo 'sacct: error: Connection refused' >&2", Unreachable, "Connection refused"),
        ("exit 4", Unreachable, "exited with 4"),
        ("echo 'Slurm accounting storage is disabled' >&2; exit 1", NoAccounting, "no accounting"),
    ],
)
def test_a_failed_query_is_no_answer(stand_in, script, error, message):
    stand_in.script("sacct", script)
    with pytest.raises(error, match=message):
        Cluster().accounting(job_ids=["1"])


def test_a_query_has_a_time_limit(stand_in):
    stand_in.script("squeue", "exec sleep 100")
    with pytest.raises(Unreachable, match="did not answer within"):
        Cluster(timeout_s=0.1).queue()


@pytest.mark.parametrize(
    ("code", "out", "err", "expected"),
    [
        (0, "123\n", "", Submitted("123")),
        (0, "123;cluster2\n", "", Submitted("123;cluster2")),
        (0, "Quota: 45 of 900 used\n123\nRoom 101\n", "7\n", Submitted("123")),
        (0, "Submitted batch job 123\n", "", Submitted("123")),
        (0, "2024\n123\n", "", Unsure),
        (0, "Maintenance in 3 days\n", "", Unsure),
        (1, "", f"{FAILED}Socket timed out on send/recv operation", Unsure),
        (1, "", f"{FAILED}Protocol authentication error", Unsure),
        (-9, "", "", Unsure),
        (1, "", f"{FAILED}System submissions disabled", Later),
        (1, "", f"{FAILED}Unable to contact slurm controller (connect failure)", Later),
        (1, "", f"{FAILED}Required partition not available (inactive or drain)", Later),
        (1, "", f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}", Later),
        (1, "", POLICY, Later),
        (1, "", f"sbatch: error: QOSMaxGRESPerJob\n{POLICY}", Blocked),
        (1, "", f"Scratch is temporarily offline\n{FAILED}Invalid qos specification", Blocked),
    ],
)
def test_sbatchs_answer(code, out, err, expected):
    answer = sbatch.answer(subprocess.CompletedProcess([], code, out, err))
    assert expected in (answer, type(answer))


def test_a_job_inherits_neither_the_drivers_allocation_nor_withheld_secrets():
    kept = {"PATH": "/bin", "SLURM_CONF": "/etc/x", "SLURM_SACK_SOCKET": "/s", "SBATCH_ACCOUNT": "lab", "MINE": "1"}
    own = ["SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "TMPDIR", "SBATCH_WAIT"]
    assert sbatch.environment(["THEIRS"], kept | dict.fromkeys([*own, "THEIRS"], "1")) == kept


def test_outside_a_job_slurms_variables_are_the_users_own():
    own = {"SLURM_MPI_TYPE": "pmix", "PMIX_MCA_gds": "hash", "TMPDIR": "/scratch"}
    assert sbatch.environment([], own) == own


def test_gpus_are_counted_by_model(stand_in):
    stand_in.answer(
        "sinfo", "main|2|8|1000|gpu:a100:4(S:0-1),gpu:t4:1,shard:8\nmain|1|4|500|(null)\nmain|1|4|9|gpu:2\n"
    )
    nodes = limits.read_partitions(Cluster(), AccountLimits(SlurmPool(backend="slurm"), {}))["main"].nodes
    assert [(each.gpus_of(""), each.gpus_of("t4")) for each in nodes] == [(5, 1), (0, 0), (2, 0)]


def rights(stand_in, version, association, **settings):
    qos = "normal||\nshort|00:30:00|\nlong|7-00:00:00|OverPartQOS,PartitionTimeLimit\n"
    stand_in.script("sacctmgr", f'case "$*" in *"show qos"*) echo "{qos}" ;; *) echo "{association}" ;; esac')
    config = {"AccountingStorageEnforce": "associations,limits", "ClusterName": "home", "SLURM_VERSION": version}
    return AccountLimits(SlurmPool(backend="slurm", **settings), config)


@pytest.mark.parametrize(
    ("allowed", "qos", "partition_qos", "hours"),
    [
        ("normal,short", "", "N/A", 2),
        ("short", "", "N/A", 0.5),
        ("a,b", "", "short", 0.5),
        ("a,b", "long", "short", 168),
    ],
)
def test_the_longest_job_follows_slurms_order_of_limits(stand_in, allowed, qos, partition_qos, hours):
    partition = {"PartitionName": "p", "MaxTime": "1-00:00:00", "QoS": partition_qos}
    assert rights(stand_in, "22.05.8", f"lab|lab||02:00:00||{allowed}", qos=qos).most_s(partition) == hours * 3600


@pytest.mark.parametrize(
    ("version", "lineage", "barred"),
    [("22.05.8", "", [0, 1, 1, 0]), ("23.02.8", "", [0, 0, 0, 0]), ("26.05.3", "|/school/lab/0-me/", [0, 1, 0, 1])],
)
def test_a_partitions_accounts_stand_for_those_below_them_in_newer_versions(stand_in, version, lineage, barred):
    known = rights(stand_in, version, f"lab|lab||||normal{lineage}")
    rules = [{"AllowAccounts": each} for each in ("ALL", "other", "other,school")] + [{"DenyAccounts": "school"}]
    assert [known.bars_account({"PartitionName": "p", **rule}) for rule in rules] == barred


def test_an_array_keeps_to_max_array_jobs_too():
    assert limits.most_in_array({"MaxArraySize": "9999", "SchedulerParameters": "defer,max_array_tasks=50"}) == 50
