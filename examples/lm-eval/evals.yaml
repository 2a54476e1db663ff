# Two small models on one task, with and without worked examples. Commands run from the repository root.
table: {rows: [model], columns: [shots]}

rows:
  - id: "{model}-{shots}shot"
    matrix:
      model: [distilbert/distilgpt2, HuggingFaceTB/SmolLM2-135M-Instruct]
      shots: [0, 2]
    # --log_samples lets `evalshard compare` pair two runs by sample.
    command: >-
      examples/lm-eval/.venv/bin/lm_eval --model hf --model_args pretrained={model},dtype=float32 --device cpu
      --include_path examples/lm-eval/tasks --tasks capitals --num_fewshot {shots} --batch_size 8
      --log_samples --output_path {row_dir}
    scores: results_*.json
    timeout_s: 1800
    expected_s: 30
