"""The MuJoCo example's claims about its controllers, checked by running its scripts without evalshard."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "mujoco"


def evaluate(out: Path, policy: str, scene: str, *options: str | Path, seed: int = 1) -> dict[str, float]:
    task = ["--policy", policy, "--scene", scene, "--seed", str(seed), "--episodes", "30"]
    subprocess.run([sys.executable, EXAMPLE / "evaluate.py", *task, "--out", out, *options], check=True)
    scores: dict[str, float] = json.loads(out.read_text())
    return scores


@pytest.fixture(scope="module")
def gains(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("fit") / "gains.json"
    subprocess.run([sys.executable, EXAMPLE / "fit.py", "--out", path], check=True)
    return path


@pytest.mark.parametrize("scene", ["cartpole", "reacher"])
def test_fitted_policy_beats_the_baselines_and_its_weakened_self(scene: str, gains: Path, tmp_path: Path) -> None:
    lqr = evaluate(tmp_path / "lqr.json", "lqr", scene, "--gains", gains)
    weakened = evaluate(tmp_path / "weakened.json", "lqr", scene, "--gains", gains, "--gain-scale", "0.3")
    pd = evaluate(tmp_path / "pd.json", "pd", scene)
    random = evaluate(tmp_path / "random.json", "random", scene)

    assert lqr["success_rate"] > max(pd["success_rate"], weakened["success_rate"]) + 0.3
    assert lqr["mean_return"] > 1.2 * max(pd["mean_return"], weakened["mean_return"])
    assert pd["mean_return"] > 5 * random["mean_return"]


@pytest.mark.parametrize(("policy", "scene"), [("random", "cartpole"), ("pd", "reacher")])
def test_the_seed_decides_the_scores(policy: str, scene: str, tmp_path: Path) -> None:
    first = evaluate(tmp_path / "first.json", policy, scene, seed=1)

    assert evaluate(tmp_path / "again.json", policy, scene, seed=1) == first
    assert evaluate(tmp_path / "other.json", policy, scene, seed=2) != first
