.PHONY: example-lm-eval

example-lm-eval: setup-slow
	$(PYTEST) -m guides -rP --show-capture=stdout tests/guides/test_language_models.py
