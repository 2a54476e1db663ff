# Three policies in two MuJoCo scenes with five seeds. Commands run from the repository root.
defaults: {timeout_s: 120}
table: {rows: [policy], columns: [scene], repeats: [seed]}

rows:
  - id: fit
    command: python examples/mujoco/fit.py --out {row_dir}/gains.json
    needs: ["simulator:mujoco"]
    expected_s: 0.2

  # The baselines use no fitted gains, so they start without waiting for `fit`.
  - id: "{policy}-{scene}-{seed}"
    matrix:
      policy: [random, pd]
      scene: [cartpole, reacher]
      seed: [1, 2, 3, 4, 5]
    command: >-
      python examples/mujoco/evaluate.py --policy {policy} --scene {scene} --seed {seed}
      --out {row_dir}/scores.json
    needs: ["simulator:mujoco"]
    scene: "{scene}"
    scores: scores.json
    expected_s: 0.8

  - id: "{policy}-{scene}-{seed}"
    matrix:
      policy: [lqr]
      scene: [cartpole, reacher]
      seed: [1, 2, 3, 4, 5]
    command: >-
      python examples/mujoco/evaluate.py --policy {policy} --scene {scene} --seed {seed}
      --gains ${fit:gains.json} --out {row_dir}/scores.json
    depends_on: [fit]
    needs: ["simulator:mujoco"]
    scene: "{scene}"
    scores: scores.json
    expected_s: 0.8
