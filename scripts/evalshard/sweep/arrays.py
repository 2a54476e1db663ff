"""Folds the elements of a SLURM array that are in the same state, so that each array takes a few lines."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from evalshard.backends.slurm.scripts import index_ranges
from evalshard.sweep.model import Job

# Fewer elements than this are listed one by one.
LEAST_FOLDED = 4


def alike(jobs: Iterable[Job], key: Callable[[Job], Hashable] = lambda _: None) -> list[list[Job]]:
    """Group the elements of one array that have the same state, flags and `key`. Any other job is a group of one."""
    groups: dict[Hashable, list[Job]] = {}
    for number, job in enumerate(jobs):
        array, _, index = job.job_id.partition("_")
        is_element = array.isdecimal() and index.isdecimal()
        shared = (job.cluster, array, job.name, job.state, job.reason, frozenset(job.flags), key(job))
        groups.setdefault(shared if is_element else number, []).append(job)
    return [part for group in groups.values() for part in _whole_or_singly(group)]


def _whole_or_singly(group: list[Job]) -> list[list[Job]]:
    return [group] if len(group) >= LEAST_FOLDED else [[job] for job in group]


def job_id(group: Sequence[Job]) -> str:
    """The group's ID as squeue prints it and scancel takes it, such as 12_[0-3,7]."""
    if len(group) == 1:
        return group[0].job_id
    indices = sorted({int(job.job_id.partition("_")[2]) for job in group})
    return f"{group[0].job_id.partition('_')[0]}_[{index_ranges(indices)}]"
