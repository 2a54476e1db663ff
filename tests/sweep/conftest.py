import os

import pytest

from sweep.standin import Slurm
from sweep.sweeping import Sweeps


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    made = Slurm(tmp_path / "slurm")
    monkeypatch.setenv("PATH", f"{made.bin}:{os.environ['PATH']}")
    return made


@pytest.fixture
def sweep(tmp_path, slurm):
    """Sweeps the stand-in, as it is at each call."""

    class OfStandIn(Sweeps):
        def run(self, *arguments):
            slurm.save()
            return super().run(*arguments)

    return OfStandIn(tmp_path)
