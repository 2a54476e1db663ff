# One small model with two prompts and three sampling seeds. Commands run from the repository root.
table: {rows: [prompt], repeats: [seed]}

rows:
  - id: "{prompt}-{seed}"
    matrix:
      prompt: [question, terse]
      seed: [1, 2, 3]
    command: >-
      examples/inspect/.venv/bin/inspect eval examples/inspect/opposites.py -T prompt={prompt} --seed {seed}
      --model hf/HuggingFaceTB/SmolLM2-135M-Instruct -M device=cpu --display plain --log-dir {row_dir}
    scores: "*.eval"
    timeout_s: 1800
    expected_s: 30
