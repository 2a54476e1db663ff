"""Chooses a partition for each row, or explains why the row could never start."""

import os
import re
from collections.abc import Iterator, Mapping

from evalshard.backends.base import Blocked, Later, Unreachable, Unsure
from evalshard.backends.slurm import plugin, request, sbatch
from evalshard.backends.slurm.limits import Partition
from evalshard.backends.slurm.queries import NEVER_STARTS, Cluster
from evalshard.backends.slurm.request import PartitionChoice
from evalshard.backends.slurm.settings import SlurmSettings
from evalshard.manifest.rows import Row
from evalshard.support import files
from evalshard.support.errors import count, suggest

# Refusals from `sbatch --test-only` that may be temporary: it also gives them for nodes that are down or a reservation
# that has not begun, where a real sbatch would queue the job.
_NOT_NOW = re.compile("configuration is not available|Invalid time specified|maintenance reservation")


class PartitionChooser:
    def __init__(self, pool: SlurmSettings, partitions: Mapping[str, Partition], withheld: tuple[str, ...]) -> None:
        self.pool, self.partitions, self.withheld = pool, partitions, withheld
        self._objections: dict[tuple[object, str], str] = {}
        self._places: dict[tuple[object, int], PartitionChoice | Blocked] = {}

    def place(self, row: Row, timeout_s: float) -> PartitionChoice | Blocked:
        """Choose a partition for a row. The controller is asked only once for each row size and partition."""
        minutes = request.least_minutes(self.pool, timeout_s)
        if (row.size, minutes) not in self._places:
            self._places[row.size, minutes] = self._choose(row, minutes)
        return self._places[row.size, minutes]

    def _choose(self, row: Row, minutes: int) -> PartitionChoice | Blocked:
        reasons = []
        for name in self._candidates(row, minutes):
            if (row.size, name) not in self._objections:
                self._objections[row.size, name] = self._objection(row, name)
            listed = self._listed(name)
            # A job in several partitions has one time limit. Take the lowest maximum that is enough for the row.
            limits = [each.most_minutes for each in listed if each.most_minutes]
            most = min((limit for limit in limits if limit >= minutes), default=None)
            if objection := self._objections[row.size, name]:
                reasons.append(objection)
            elif len(limits) == len(listed) and not most:
                allowed, needed = files.duration(60 * max(limits)), files.duration(60 * minutes)
                reasons.append(f"PartitionTimeLimit: {name} allows {allowed}, and the row needs {needed}")
            else:
                return PartitionChoice(name, most, any(each.has_default_time for each in listed))
        return Blocked(f"SLURM cannot run it: {reasons[0]}")

    def _listed(self, names: str) -> list[Partition]:
        return [self.partitions.get(name, Partition()) for name in names.split(",")]

    def _candidates(self, row: Row, minutes: int) -> Iterator[str]:
        """The pool's partition; or else the default one, and then the others by how closely they fit."""
        if self.pool.slurm_partition or self.pool.spans_clusters:
            yield self.pool.slurm_partition
            return
        yield next((name for name, each in self.partitions.items() if each.is_default), "")
        others = {
            name: each
            for name, each in self.partitions.items()
            if each.is_up and not each.is_default and each.nodes and not self._hardware_shortage(row, name)
        }
        gpus = request.gpus(self.pool, row)[1]
        wanted = {"cpus_per_task": row.size.cpus, "mem_mb": row.size.mem_mb, "gpu": gpus, "runtime": minutes}
        # Partitions that bar the job's QOS are tried last, since some sites give a job its partition's QOS.
        for barred in (False, True):
            limits = {name: _limits(each) for name, each in others.items() if each.bars_qos == barred}
            while name := plugin.best_partition(limits, **wanted):
                yield name
                del limits[name]

    def _objection(self, row: Row, name: str) -> str:
        # Check the account ourselves: SLURM accepts such a job, even with --test-only, and never starts it.
        if all(each.bars_account for each in self._listed(name)) and not self.pool.spans_clusters:
            return f"partition {name} does not admit your account; set `slurm_account` or `slurm_partition`"
        identity = {"name": "evalshard-preflight", "log": os.devnull, "comment": "evalshard", "workdir": "/"}
        argv = request.options(self.pool, row, PartitionChoice(name), 1, **identity)
        cluster = Cluster(timeout_s=self.pool.command_timeout_s)
        done = cluster.run(*argv, "--test-only", "--wrap=true", environ=sbatch.environment(self.withheld))
        if not done.returncode:
            return ""
        said, answer = sbatch.error_text(done), sbatch.answer(done)
        if isinstance(answer, Unsure) or "Unable to contact" in said:
            raise Unreachable(said)
        if sbatch.POLICY in said and NEVER_STARTS.search(said):
            return said
        if sbatch.POLICY in said or isinstance(answer, Later) or _NOT_NOW.search(said):
            # This refusal may be temporary, so block the row only if the hardware could never run it.
            lacks = [self._hardware_shortage(row, each) for each in name.split(",")]
            return f"{said} ({'; '.join(lacks)})" if all(lacks) else ""
        if "Invalid partition" in said and name:
            return f"{said}; {suggest(name, self.partitions)}"
        return said

    def _hardware_shortage(self, row: Row, name: str) -> str:
        """What the partition's hardware is short of, even with every node up."""
        partition, size = self.partitions.get(name), row.size
        if not partition or not partition.nodes or self.pool.spans_clusters:
            return ""
        if size.nodes > partition.most_nodes:
            return f"partition {name} allows a job {count(int(partition.most_nodes), 'node')}"
        (model, gpus), mem_mb = request.gpus(self.pool, row), size.mem_mb or self.pool.mem_mb
        fitting = sum(
            each.number
            for each in partition.nodes
            if each.cpus >= size.cpus and each.mem_mb >= mem_mb and each.gpus_of(model) >= gpus
        )
        if fitting >= size.nodes:
            return ""
        wanted = _hardware(size.cpus, mem_mb, gpus, model)
        if fitting:
            return f"the row needs {size.nodes} nodes with {wanted}, and partition {name} has {fitting}"
        best = max(partition.nodes, key=lambda each: (each.gpus_of(model) >= gpus, each.cpus, each.mem_mb))
        largest = _hardware(best.cpus, best.mem_mb, best.gpus_of(model), model)
        return f"the row needs a node with {wanted}, and the largest in partition {name} has {largest}"


def _hardware(cpus: int, mem_mb: int, gpus: int, model: str) -> str:
    parts = [count(cpus, "CPU")]
    if mem_mb:
        parts.append(f"{mem_mb} MB")
    if gpus:
        parts.append(count(gpus, f"{model} GPU".strip()))
    return ", ".join(parts)


def _limits(partition: Partition) -> dict[str, float]:
    """Describe a partition with the keys of the plugin's PartitionLimits."""
    limits: dict[str, float] = {
        "max_threads": max(nodes.cpus for nodes in partition.nodes),
        "max_mem_mb": max(nodes.mem_mb for nodes in partition.nodes),
        "max_gpu": max(nodes.gpus_of("") for nodes in partition.nodes),
    }
    if partition.most_minutes:
        limits["max_runtime"] = partition.most_minutes
    return limits
