"""Writes the batch scripts of single jobs and of arrays.

A job's script starts with its sbatch command in a comment, and that saved command is the one that is run.

An array is named after its first job. An element's index is its shard's number minus that of the first job. So the
shard and attempt of anything in the queue follow from its name and index, and arrays need not be recorded.
"""

import re
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from evalshard.backends.base import Job, worker_argv
from evalshard.backends.slurm import steps
from evalshard.backends.slurm.queries import SlurmJob
from evalshard.backends.slurm.settings import SlurmSettings
from evalshard.worker.supervisor import IN_STEP

_HEADING = "#!/bin/bash\n# Submitted with:\n"
# An array has the name of its first job, and an element's index is added to that job's shard number. If the name ends
# so, the jobs are of one shard, and the index is added to the attempt number instead.
_OF_ONE_SHARD = "-on"
_NAME = re.compile(rf"(.*)-s(\d+)-a(\d+)({_OF_ONE_SHARD})?")
# These signals would kill the script before the worker is there to pass them on.
_IGNORE_WARNINGS = "trap '' USR1 USR2"
JOB_LINE = "evalshard: SLURM job "
# The start of a job's name, the number of its shard, and its attempt.
Key = tuple[str, int, int]


def key(name: str, offset: int = 0) -> Key:
    match = _NAME.fullmatch(name)
    if not match:
        return "", 0, 0
    shard, attempt = int(match[2]), int(match[3])
    return (match[1], shard, attempt + offset) if match[4] else (match[1], shard + offset, attempt)


def job_key(slurm_job: SlurmJob) -> Key:
    return key(slurm_job.name, int(slurm_job.job_id.partition("_")[2] or 0))


def log_pattern(path: Path) -> str:
    """A path as --output must be given it."""
    return str(path).replace("%", "%%")


def _header(argv: Sequence[str]) -> str:
    return _HEADING + "".join(f"#   {line}\n" for line in shlex.join(argv).split("\n")) + "\n"


def command(script: str) -> list[str]:
    """The sbatch command that a script opens with."""
    lines = takewhile(bool, script.removeprefix(_HEADING).split("\n"))
    return shlex.split("\n".join(line.removeprefix("#   ") for line in lines))


def uses_pyxis(pool: SlurmSettings) -> bool:
    return "".join(shlex.split(pool.container)).startswith("-")


def job_script(pool: SlurmSettings, job: Job, argv: Sequence[str], worker: Path) -> str:
    container, size = shlex.split(pool.container), job.row.size
    python = pool.python or ("python3" if container else sys.executable)
    start = worker_argv(python, str(worker), str(job.spec_path))
    pyxis = container if uses_pyxis(pool) else []
    if not pyxis:
        start = [*container, *start]
    lines = [
        _IGNORE_WARNINGS,
        f'echo "{JOB_LINE}${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}"',
        _await(shlex.quote(str(job.spec_path)), pool),
    ]
    # Since 22.05, srun does not inherit --cpus-per-task.
    lines.append(f"export SRUN_CPUS_PER_TASK=${{SRUN_CPUS_PER_TASK:-{size.cpus}}} {IN_STEP}=")
    if pool.setup:
        lines += ["set -e", *pool.setup]
    wrap_srun = f'export PATH={shlex.quote(str(steps.wrapper_folder(worker)))}:"$PATH"'
    if size.nodes > 1:
        # The batch script runs on the first node, which is also where srun puts rank 0.
        # SLURM sets $HOSTNAME to its own name for the node, which need not resolve.
        lines.append('export MASTER_ADDR="$(uname -n)"')
    if job.spec.nodes > 1 or pyxis:
        rank = ' NODE_RANK="$SLURM_NODEID"' if size.nodes > 1 else ""
        start = ["sh", "-c", f'{wrap_srun} {IN_STEP}=1{rank}; exec "$@"', "rank", *start]
        shape = [f"--ntasks={size.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={size.cpus}"]
        start = ["srun", *shape, "--export=ALL", "--kill-on-bad-exit=1", *pyxis, *start]
    else:
        lines.append(wrap_srun)
    return _header(argv) + "\n".join([*lines, f"exec {shlex.join(start)}\n"])


def _await(word: str, pool: SlurmSettings) -> str:
    """Return a line of bash that waits for a file, since a node may see it later than the driver does."""
    return f"until [ -e {word} ] || ((SECONDS >= {pool.latency_wait:.0f})); do sleep 1; done"


def job_in_log(log: bytes) -> str:
    """Return the SLURM ID that was first written to an attempt's log; empty if there is none."""
    match = re.search(rf"^{JOB_LINE}(\d+(_\d+)?)$", log.decode(errors="replace"), re.MULTILINE)
    return match[1] if match else ""


def shared_options(argv: Sequence[str]) -> tuple[str, ...]:
    """Return the options that jobs in one array must share: all but the values of --job-name and --output."""
    own = {argv.index("--job-name") + 1, argv.index("--output") + 1}
    return tuple(word for index, word in enumerate(argv) if index not in own)


def indices(jobs: Sequence[Job]) -> list[int]:
    """The jobs have either their shard or their attempt number in common, and are indexed by the other."""
    first = sum(key(jobs[0].name)[1:])
    return [sum(key(job.name)[1:]) - first for job in jobs]


def arrays(jobs: Sequence[Job], max_array_size: int) -> Iterator[list[Job]]:
    """Split jobs with the same options into arrays: by shard where one has several, and else by attempt number."""
    jobs_of_shard, groups = Counter(job.shard_id for job in jobs), defaultdict(list)
    for job in jobs:
        groups[job.shard_id if jobs_of_shard[job.shard_id] > 1 else job.attempt].append(job)
    for members in groups.values():
        yield from _within_size(members, max_array_size)


def _within_size(jobs: Sequence[Job], max_array_size: int) -> Iterator[list[Job]]:
    array: list[Job] = []
    for job in sorted(jobs, key=lambda each: key(each.name)):
        if array and indices([array[0], job])[1] >= max_array_size:
            yield array
            array = []
        array.append(job)
    yield array


def array_name(jobs: Sequence[Job]) -> str:
    return jobs[0].name + (_OF_ONE_SHARD if jobs[0].shard_id == jobs[-1].shard_id else "")


def array_script(pool: SlurmSettings, jobs: Sequence[Job], argv: Sequence[str], logs: Path) -> str:
    """`argv` is the first job's command, and `logs` the folder for each element's `<index>.log`."""
    numbers, argv = indices(jobs), list(argv)
    argv[argv.index("--output") + 1] = f"{log_pattern(logs)}/%a.log"
    argv[argv.index("--job-name") + 1] = array_name(jobs)
    lines = [_IGNORE_WARNINGS, "case $SLURM_ARRAY_TASK_ID in"]
    for number, job in zip(numbers, jobs, strict=True):
        lines.append(f"{number}) script={shlex.quote(str(job.rendered_path))} ;;")
    lines += ["esac", _await('"$script"', pool), 'exec /bin/bash "$script"\n']
    return _header([*argv, f"--array={index_ranges(numbers)}"]) + "\n".join(lines)


def index_ranges(numbers: Sequence[int]) -> str:
    """Ascending indices of an array as SLURM writes them, such as 0-3,7."""
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
