.PHONY: example-mujoco

example-mujoco: setup-slow
	$(PYTEST) -m guides -rP --show-capture=stdout tests/guides/test_robot_policies.py
