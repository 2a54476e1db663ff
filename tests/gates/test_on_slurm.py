import pytest

from labs.slurm import SlurmLab

pytestmark = pytest.mark.slurm


def test_the_gates_hold_on_a_real_cluster(fresh):
    with SlurmLab(accounting=False) as lab:
        fresh.env |= lab.env | {"PATH": f"{lab.folder}/bin:{fresh.env['PATH']}"}
        partition = lab.run("sinfo", "--noheader", "--format=%R").split()[0]
        local = {"backend": "local"}
        fresh.site(cluster={"backend": "slurm", "slurm_partition": "nowhere"}, local=local)
        assert "nowhere" in fresh.call("preflight", code=1).out
        fresh.site(cluster={"backend": "slurm", "slurm_partition": partition, "max_active": 2}, local=local)
        assert "pool cluster (slurm) takes 5 rows" in fresh.call("preflight").out
        assert "selected 2 = remote 1 + local 1" in fresh.run(stage="smoke")
        said = fresh.call("approve", "--yes", "--waive-pilot", "the rows are short", "--cpu-hours", 1).out
        assert f"cluster slurm_partition={partition}" in said
        fresh.run(stage="formal")
        assert fresh.stdout("eval-3") == "offline=111\n"
        fresh.call("publish", fresh.root, "--yes")
        fresh.site(cluster={"backend": "slurm", "max_active": 2}, local=local)
        assert "queues: cluster slurm_partition=default" in fresh.refusal("formal")
