"""Starts and stops the throwaway cluster of k8s-lab."""

import os
import shlex
import shutil
import subprocess
import sys
import venv
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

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


def python_with(folder, *packages):
    """A virtual environment with copies of these installed packages and what they need, and nothing else."""
    venv.create(folder, clear=True, symlinks=True)
    (target,) = Path(folder).glob("lib/*/site-packages")
    wanted, done = list(map(Requirement, packages)), set()
    for requirement in wanted:
        if str(requirement) in done:
            continue
        done.add(str(requirement))
        found = metadata.distribution(requirement.name)
        for file in found.files:
            if ".." not in file.parts and file.locate().exists():
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), target / file)
        for need in map(Requirement, found.requires or ()):
            if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)):
                wanted.append(need)
    return Path(folder, "bin/python3")
