"""Evaluate one policy in one scene with one seed, and write its scores as JSON."""

import argparse
import json
from pathlib import Path

import numpy as np
from scenes import SCENES, Array, Policy, run_episode, score

# Soft fixed gains that use no model: enough to be stable, which gives the fitted controller a baseline to beat.
PD_GAINS = {
    "cartpole": [[-0.2, -3.0, -0.3, -0.6]],
    "reacher": [[0.8, 0.0, 0.1, 0.0], [0.0, 0.8, 0.0, 0.1]],
}


def feedback(gains: Array) -> Policy:
    return lambda offset: -(gains @ offset)


def make_policy(args: argparse.Namespace, motors: int, rng: np.random.Generator) -> Policy:
    if args.policy == "random":
        return lambda _offset: args.gain_scale * (2 * rng.random(motors) - 1)
    gains = json.loads(args.gains.read_text()) if args.policy == "lqr" else PD_GAINS
    return feedback(args.gain_scale * np.array(gains[args.scene]))


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=["random", "pd", "lqr"], required=True)
    parser.add_argument("--scene", choices=list(SCENES), required=True)
    parser.add_argument("--seed", type=int, required=True, help="decides the starts, goals and gusts")
    parser.add_argument("--out", type=Path, required=True, help="JSON file to write")
    parser.add_argument("--gains", type=Path, help="the file that fit.py wrote (lqr only)")
    parser.add_argument("--gain-scale", type=float, default=1.0, help="multiplies motor commands (default: 1)")
    parser.add_argument("--episodes", type=int, default=250, help="episodes to average over (default: 250)")
    args = parser.parse_args()
    if args.policy == "lqr" and not (args.gains and args.gains.is_file()):
        parser.error("--policy lqr needs --gains FILE; write that file with fit.py --out FILE")
    if args.policy != "lqr" and args.gains:
        parser.error(f"--policy {args.policy} reads no gains; drop --gains or use --policy lqr")
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    if args.episodes < 1:
        parser.error("--episodes must be 1 or more")
    return args


def main() -> None:
    args = parse_args()
    scene = SCENES[args.scene]
    model = scene.load()
    # Separate streams, so every policy meets the same episodes and scores can be paired by seed.
    world_rng, policy_rng = map(np.random.default_rng, np.random.SeedSequence(args.seed).spawn(2))
    policy = make_policy(args, model.nu, policy_rng)

    scores = score(scene, np.array([run_episode(scene, model, policy, world_rng) for _ in range(args.episodes)]))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(scores, indent=2) + "\n")
    summary = ", ".join(f"{name} {value:.2f}" for name, value in scores.items())
    print(f"{args.policy} on {scene.name}, seed {args.seed}, {args.episodes} episodes: {summary}")


if __name__ == "__main__":
    main()
