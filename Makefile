PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
SNAKEFILES := Snakefile rules scripts/evalshard/starter/Snakefile
PYTEST := $(VENV)/bin/pytest -q

.PHONY: run test setup setup-slow lint format schemas test-install test-slow test-guides test-slurm test-kubernetes bench

run: setup
	$(VENV)/bin/snakemake --profile profiles/local

test: lint
	$(PYTEST) -n 4

setup: $(VENV)/.synced

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet uv

$(VENV)/.synced: pyproject.toml uv.lock | $(VENV)/bin/uv
	$(VENV)/bin/uv sync --quiet --locked --inexact --extra example --extra s3 --python $(VENV)/bin/python
	$(VENV)/bin/python -m compileall -q scripts
	touch $@

setup-slow: setup
	$(VENV)/bin/uv sync --quiet --locked --inexact --extra mlflow --group slow --python $(VENV)/bin/python

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/snakefmt --check $(SNAKEFILES)
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

format: setup
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/snakefmt $(SNAKEFILES)

schemas: setup
	$(VENV)/bin/python -m evalshard.cli.schemas

test-install: setup
	$(PYTEST) -m install

test-slow: setup-slow
	$(PYTEST) -m slow -n 2

test-guides: example-lm-eval example-mujoco

test-slurm: setup
	$(PYTEST) -m slurm

test-kubernetes: setup
	$(PYTEST) -m kubernetes

bench: setup-slow
	$(VENV)/bin/python benchmarks/run.py $(BENCH)

include $(wildcard examples/*/targets.mk)
