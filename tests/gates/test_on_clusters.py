import pytest

from cloudml.lab import Lab
from labs.slurm import SlurmLab


@pytest.mark.slurm
def test_the_gates_hold_on_slurm(fresh):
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


@pytest.mark.slow
def test_a_tag_that_moves_after_the_smoke_blocks_the_cloudml_stand_in(fresh, tmp_path):
    with Lab(tmp_path / "cloudml") as lab:
        fresh.manifest({"id": "a", "command": "sh evaluate.sh 1 {row_dir}"})
        fresh.site(cloud=lab.pool())
        assert "only the smoke can show that pool cloud has sh evaluate.sh" in fresh.call("preflight").out
        assert not lab.tasks()
        fresh.run(stage="smoke")
        assert (fresh.path / "runs/evals-smoke/rows/a/stdout.log").read_text() == "offline=111\n"
        lab.registry.push("team/eval", "v1", "another")
        assert f"was {lab.digest} in the smoke" in fresh.run(stage="pilot", code=1)
        assert len(lab.tasks()) == 1
