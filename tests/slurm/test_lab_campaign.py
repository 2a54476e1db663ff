import pytest

from campaign import SLOTS, on_a_lab
from labs.slurm_project import SlurmProject


@pytest.mark.slurm
@pytest.mark.timeout(1200)
def test_random_kills_lose_repeat_and_leak_nothing(lab, tmp_path):
    def make(number):
        project = SlurmProject(tmp_path / str(number) / "project", lab)
        project.pool(max_active=SLOTS)
        return project

    on_a_lab(make)
