# One row for each combination of the matrix. Replace the command with your own.
defaults: {timeout_s: 600}
table: {repeats: [seed]}
rows:
  - id: "{method}-{seed}"
    matrix: {method: [random, stratified], seed: [1, 2, 3]}
    command: python3 estimate_pi.py --method {method} --seed {seed} --out {row_dir}/scores.json
    scores: scores.json
