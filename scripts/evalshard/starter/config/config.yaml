# What to run. A profile says where. Any key can also be given with --config KEY=VALUE.
manifest: evals.yaml
