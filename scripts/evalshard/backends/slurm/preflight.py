"""Finds each row a partition, or the reason why no amount of waiting would start it."""

import os
from collections.abc import Iterator, Mapping

from evalshard import files
from evalshard.backends.base import Refused, Unreachable, Unsure
from evalshard.backends.slurm import plugin, request, sbatch
from evalshard.backends.slurm.limits import Partition
from evalshard.backends.slurm.pool import SlurmPool
from evalshard.backends.slurm.queries import HOPELESS, Cluster
from evalshard.backends.slurm.request import Place
from evalshard.errors import count, suggest
from evalshard.manifest.model import Row

# `sbatch --test-only` also says this when nodes are merely down or drained, where sbatch itself would queue the job.
_NO_ROOM = "configuration is not available"


class Placer:
    def __init__(self, pool: SlurmPool, partitions: Mapping[str, Partition], withheld: tuple[str, ...]) -> None:
        self.pool, self.partitions, self.withheld = pool, partitions, withheld
        self._named = pool.slurm_partition or os.environ.get("SBATCH_PARTITION", "")
        self._objections: dict[tuple[object, str], str] = {}
        self._places: dict[tuple[object, int], Place | Refused] = {}

    def place(self, row: Row, timeout_s: float) -> Place | Refused:
        """Asks the controller once for each size of row and partition, however many rows there are."""
        minutes = request.least_minutes(self.pool, timeout_s)
        if (row.size, minutes) not in self._places:
            self._places[row.size, minutes] = self._choose(row, minutes)
        return self._places[row.size, minutes]

    def _choose(self, row: Row, minutes: int) -> Place | Refused:
        reasons = []
        for name in self._candidates(row, minutes):
            if (row.size, name) not in self._objections:
                self._objections[row.size, name] = self._objection(row, name)
            listed = [self.partitions.get(each, Partition()) for each in name.split(",")]
            # A job in several partitions gets one time limit, which should suit as many of them as it can.
            limits = [each.most_minutes for each in listed]
            most = min((each for each in limits if each and each >= minutes), default=None)
            reason = self._objections[row.size, name]
            if not reason and all(limits) and not most:
                allowed = files.duration(60 * max(filter(None, limits)))
                reason = (
                    f"PartitionTimeLimit: {name} allows {allowed}, and the row needs {files.duration(60 * minutes)}"
                )
            if not reason:
                return Place(name, most, any(each.has_default_time for each in listed))
            reasons.append(reason)
        return Refused(f"SLURM cannot run it: {reasons[0]}")

    def _candidates(self, row: Row, minutes: int) -> Iterator[str]:
        """The pool's partition; or else the default one, and then the others by how closely they fit."""
        if self._named or "," in self.pool.clusters:
            yield self._named
            return
        yield next((name for name, each in self.partitions.items() if each.is_default), "")
        limits = {
            name: {
                "max_threads": max(nodes.cpus for nodes in each.nodes),
                "max_mem_mb": max(nodes.mem_mb for nodes in each.nodes),
                "max_gpu": max(nodes.gpus_of("") for nodes in each.nodes),
                **({"max_runtime": each.most_minutes} if each.most_minutes else {}),
            }
            for name, each in self.partitions.items()
            if each.is_up and not each.is_default and each.nodes and not self._lack(row, name)
        }
        gpus = request.gpus(self.pool, row)[1]
        wanted = {"cpus_per_task": row.size.cpus, "mem_mb": row.size.mem_mb, "gpu": gpus, "runtime": minutes}
        while name := plugin.best_partition(limits, **wanted):
            yield name
            del limits[name]

    def _objection(self, row: Row, name: str) -> str:
        identity = {"name": "evalshard-preflight", "log": os.devnull, "comment": "evalshard", "workdir": "/"}
        argv = request.options(self.pool, row, Place(name), 1, **identity)
        cluster = Cluster(timeout_s=self.pool.command_timeout_s)
        done = cluster.run(*argv, "--test-only", "--wrap=true", environ=sbatch.environment(self.withheld))
        if not done.returncode:
            return ""
        said, answer = sbatch.complaint(done), sbatch.answer(done)
        if isinstance(answer, Unsure) or "Unable to contact" in said:
            raise Unreachable(said)
        if sbatch.POLICY in said:
            return said if HOPELESS.search(said) else ""
        if _NO_ROOM in said:
            lacks = [self._lack(row, each) for each in name.split(",")]
            return f"{said} ({'; '.join(lacks)})" if all(lacks) else ""
        if "Invalid partition" in said and name:
            return f"{said}; {suggest(name, self.partitions)}"
        return said if isinstance(answer, Refused) else ""

    def _lack(self, row: Row, name: str) -> str:
        """What the partition's hardware is short of, even with every node up."""
        partition, size = self.partitions.get(name), row.size
        if not partition or not partition.nodes or "," in self.pool.clusters:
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
        wanted = [count(size.cpus, "CPU")] + [f"{mem_mb} MB"] * bool(mem_mb)
        wanted += [count(gpus, f"{model} GPU".strip())] * bool(gpus)
        return f"partition {name} has {count(fitting, 'node')} with {', '.join(wanted)}; the row needs {size.nodes}"
