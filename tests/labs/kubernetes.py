"""Starts and stops the throwaway cluster of k8s-lab."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

SCRIPT = Path(__file__).with_name("k8s-lab")
# The interpreter alone makes a small image. Give a virtual environment's to have its packages in the pods.
BARE_PYTHON = Path(sys.executable).resolve()


@contextmanager
def kubernetes_lab(folder, subnet="10.213.77", python=BARE_PYTHON):
    """Gives KUBECONFIG and the K8S_LAB_* values. `folder` keeps the downloaded tools; `subnet` is a free /24."""
    settings = {"K8S_LAB_DIR": str(folder), "K8S_LAB_NET": subnet, "K8S_LAB_PYTHON": str(python)}

    def lab(verb):
        done = subprocess.run([SCRIPT, verb], env=os.environ | settings, capture_output=True, text=True, timeout=900)
        if done.returncode:
            raise RuntimeError(f"k8s-lab {verb} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    try:
        lab("up")
        yield dict(word.split("=", 1) for word in shlex.split(lab("env")) if word != "export")
    finally:
        lab("down")
