"""Fit an LQR controller for each scene and write the gain matrices as JSON."""

import argparse
import json
from pathlib import Path

import mujoco
import numpy as np
from scenes import SCENES, Array

# Cost of each joint's position, then each joint's velocity, relative to a motor command's cost of 1.
STATE_COSTS = {
    "cartpole": (1.0, 1.0, 0.0, 0.0),
    "reacher": (4.0, 4.0, 0.02, 0.02),
}
MAX_ITERATIONS = 10_000


def linearise(model: mujoco.MjModel) -> tuple[Array, Array]:
    """Return A and B of `next_state = A state + B command` around the home pose."""
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    a = np.zeros((2 * model.nv, 2 * model.nv))
    b = np.zeros((2 * model.nv, model.nu))
    mujoco.mjd_transitionFD(model, data, eps=1e-6, flg_centered=True, A=a, B=b, C=None, D=None)
    return a, b


def solve_lqr(a: Array, b: Array, q: Array) -> Array:
    """Return the optimal K of `command = -K state`."""
    # Iterating the Riccati equation takes milliseconds at this size and saves a dependency on SciPy.
    cost = q
    for _ in range(MAX_ITERATIONS):
        gains = np.linalg.solve(np.eye(b.shape[1]) + b.T @ cost @ b, b.T @ cost @ a)
        previous, cost = cost, q + a.T @ cost @ (a - b @ gains)
        if np.allclose(cost, previous, rtol=1e-10):
            return gains.astype(np.float64)
    raise RuntimeError("the Riccati iteration did not converge; check that the motors can stabilise the home pose")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="JSON file to write")
    args = parser.parse_args()

    gains = {}
    for name, scene in SCENES.items():
        matrix = solve_lqr(*linearise(scene.load()), np.diag(STATE_COSTS[name]))
        gains[name] = matrix.tolist()
        print(f"{name}: K = {matrix.round(2).tolist()}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(gains, indent=2) + "\n")


if __name__ == "__main__":
    main()
