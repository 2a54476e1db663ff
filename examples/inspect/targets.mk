.PHONY: example-inspect

# The harness has an environment of its own; evalshard only reads the files that it writes.
examples/inspect/.venv/.installed: examples/inspect/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

example-inspect: setup examples/inspect/.venv/.installed
	$(VENV)/bin/snakemake --profile profiles/local --config manifest=examples/inspect/evals.yaml run_root=runs/inspect
	examples/inspect/.venv/bin/python examples/inspect/check.py runs/inspect
