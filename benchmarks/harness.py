"""Runs contenders on the same work, alternating, and reports medians and ratios."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

REPOSITORY = Path(__file__).parents[1]
# The commit of release 0.2.0.
LAST_RELEASE = "4de3c31"
BIN = Path(sys.executable).parent
ENVIRON = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}


class Measured(NamedTuple):
    """A time, and what was counted during it, such as loads or jobs."""

    seconds: float
    counts: Mapping[str, int] = {}


# Gets an empty folder, prepares what it needs there, and returns the seconds of the part that counts.
Contender = Callable[[Path], float | Measured]


def timed(argv: Sequence[str | Path], folder: Path, env: Mapping[str, str] = {}, code: int = 0) -> float:
    """Wall time of a whole command, which must end with `code`."""
    began = time.perf_counter()
    done = subprocess.run(argv, cwd=folder, env=ENVIRON | dict(env), capture_output=True, stdin=subprocess.DEVNULL)
    elapsed = time.perf_counter() - began
    if done.returncode != code:
        raise RuntimeError(f"{argv} exited {done.returncode}:\n{(done.stdout + done.stderr).decode()[-3000:]}")
    return elapsed


def project(folder: Path, *rows: dict[str, Any], **more: Any) -> Path:
    """An `evalshard init` project with these rows."""
    timed([BIN / "evalshard", "init", "."], folder)
    (folder / "evals.yaml").write_text(yaml.dump({**more, "rows": list(rows)}, Dumper=yaml.CSafeDumper))
    return folder


def snakemake(
    folder: Path, *arguments: str, profile: str = "local", env: Mapping[str, str] = {}, programs: Path = BIN
) -> float:
    return timed([programs / "snakemake", "--profile", f"profiles/{profile}", *arguments], folder, env)


def peers(*requirements: str) -> Path:
    """The bin folder of an environment with these packages and compiled bytecode, kept between runs."""
    home = REPOSITORY / ".venv" / "peers" / "_".join(each.split("=")[0].rpartition("@")[2] for each in requirements)
    if not (home / "ready").exists():
        subprocess.run([BIN / "uv", "venv", "-q", "--clear", "--python", sys.executable, home], check=True)
        install = ["pip", "install", "-q", "--compile-bytecode", "--python", home / "bin/python", *requirements]
        subprocess.run([BIN / "uv", *install], check=True)
        (home / "ready").touch()
    return home / "bin"


def installed(commit: str) -> Path:
    """The bin folder of an environment with nothing but that commit of evalshard."""
    full = subprocess.check_output(["git", "rev-parse", commit], cwd=REPOSITORY, text=True).strip()
    return peers(f"evalshard @ git+{REPOSITORY.as_uri()}@{full}")


def commit_all(folder: Path) -> None:
    commit = "git -c gc.auto=0 -c user.name=bench -c user.email=bench@example.invalid commit -qm All"
    timed(["sh", "-c", f"git init -q && git add -A && {commit}"], folder)


@dataclass
class Bench:
    repeats: int
    only: str = ""

    def compare(
        self, work: str, contenders: Mapping[str, Contender], repeats: int = 0, parent: Path | None = None
    ) -> None:
        """Ratios are to the first contender. Folders are made under `parent`."""
        contenders = {name: each for name, each in contenders.items() if re.search(self.only, name)}
        if not contenders:
            return
        times: dict[str, list[float]] = {name: [] for name in contenders}
        counts: dict[str, list[str]] = {name: [] for name in contenders}
        for _ in range(min(self.repeats, repeats or self.repeats)):
            for name, contender in contenders.items():
                folder = Path(tempfile.mkdtemp(prefix="bench-", dir=parent))
                os.sync()  # So that nobody pays for writing back the files of the one before.
                result = contender(folder)
                measured = result if isinstance(result, Measured) else Measured(result)
                times[name].append(measured.seconds)
                counts[name] += [f"{number} {what}" for what, number in measured.counts.items()]
                shutil.rmtree(folder)
        first = statistics.median(next(iter(times.values())))
        for name, values in times.items():
            median = statistics.median(values)
            spread = f"{min(values):.2f} to {max(values):.2f}, n={len(values)}"
            self.note(work, name, ", ".join([f"{median:.2f} s ({spread})", *counts[name]]), f"{median / first:.2f}x")

    def note(self, work: str, what: str, value: str, ratio: str = "") -> None:
        print(f"| {work} | {what} | {value} | {ratio} |", flush=True)
