import os

import pytest

pytest.register_assert_rewrite("labs.slurm_project")

from labs.slurm import SlurmLab  # noqa: E402
from labs.slurm_project import SlurmProject  # noqa: E402
from labs.slurm_stand_in import StandIn  # noqa: E402

STRICT_SITE = """
MaxArraySize=6
AccountingStorageEnforce=limits,qos
PartitionName=brief Nodes=ALL MaxTime=1 DefaultTime=1
"""


@pytest.fixture(scope="session")
def lab():
    with SlurmLab(conf=STRICT_SITE) as started:
        yield started


@pytest.fixture
def folder():
    """sbatch would read the `%j` as a pattern."""
    return "my %j project"


@pytest.fixture
def project(tmp_path, folder, lab):
    """A fresh project on the unedited SLURM profile."""
    with SlurmProject(tmp_path / folder, lab) as made:
        yield made


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    made = StandIn(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{made.folder}:{os.environ['PATH']}")
    return made
