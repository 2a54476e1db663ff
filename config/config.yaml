# What to run; README.md beside this file explains every key. A profile says where.
manifest: examples/mujoco/evals.yaml
