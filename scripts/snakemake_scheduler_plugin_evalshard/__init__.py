"""Picks ready jobs in one pass. Snakemake's greedy scheduler takes time quadratic in their number."""

from collections.abc import Mapping, Sequence
from typing import Any

from snakemake_interface_scheduler_plugins.base import SchedulerBase


class Scheduler(SchedulerBase):
    def select_jobs(
        self,
        selectable_jobs: Sequence[Any],
        remaining_jobs: Any,
        available_resources: Mapping[str, int],
        input_sizes: Any,
    ) -> list[Any]:
        left, selected = dict(available_resources), []
        for job in sorted(selectable_jobs, key=lambda job: -job.priority):
            wanted = {name: amount for name, amount in job.scheduler_resources.items() if name in left}
            if all(amount <= left[name] for name, amount in wanted.items()):
                left.update({name: left[name] - amount for name, amount in wanted.items()})
                selected.append(job)
        return selected
