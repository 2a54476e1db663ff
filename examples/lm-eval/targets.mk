.PHONY: example-lm-eval

# The harness has an environment of its own; evalshard only reads the files that it writes.
examples/lm-eval/.venv/.installed: examples/lm-eval/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

example-lm-eval: setup examples/lm-eval/.venv/.installed
	$(VENV)/bin/snakemake --profile profiles/local --config manifest=examples/lm-eval/evals.yaml run_root=runs/lm-eval
	examples/lm-eval/.venv/bin/python examples/lm-eval/check.py runs/lm-eval
