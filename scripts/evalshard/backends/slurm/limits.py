"""What a cluster has and allows, as its own commands report it."""

import math
import os
import pwd
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from evalshard.backends.base import Unreachable
from evalshard.backends.slurm.queries import Cluster, seconds


class Nodes(NamedTuple):
    """Nodes that are alike, whatever state they are in."""

    number: int
    cpus: int
    mem_mb: int
    # By model.
    gpus: dict[str, int]

    def gpus_of(self, model: str) -> int:
        return self.gpus.get(model, 0) if model else sum(self.gpus.values())


@dataclass(frozen=True)
class Partition:
    is_default: bool = False
    is_up: bool = True
    most_minutes: int | None = None
    has_default_time: bool = False
    most_nodes: float = math.inf
    nodes: list[Nodes] = field(default_factory=list)


def read_config(cluster: Cluster) -> dict[str, str]:
    text = cluster.ask("scontrol", "show", "config")
    config = dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))
    if "MaxArraySize" not in config:
        raise Unreachable("scontrol answered with no configuration")
    return config


def most_in_array(config: dict[str, str]) -> int:
    match = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return max(1, int(match[1] if match else config["MaxArraySize"]))


def read_partitions(cluster: Cluster, config: dict[str, str], account: str, qos: str) -> dict[str, Partition]:
    nodes = defaultdict(list)
    listing = cluster.ask("sinfo", "--all", "--exact", "--noheader", "--format=%R|%D|%c|%m|%G")
    for name, number, cpus, mem_mb, gres in re.findall(r"^(\S+)\|(\d+)\|(\d+)\|(\d+)\|(.*)$", listing, re.MULTILINE):
        gpus = re.findall(r"(?:^|,)gpu(?::([^:,(]+|\(null\)))?:(\d+)", gres)
        nodes[name].append(Nodes(int(number), int(cpus), int(mem_mb), {model: int(count) for model, count in gpus}))
    enforced = "limits" in config.get("AccountingStorageEnforce", "")
    walls = _Walls(cluster.timeout_s, config.get("ClusterName", ""), account, qos) if enforced else None
    partitions = {}
    for line in cluster.ask("scontrol", "--all", "--oneliner", "show", "partition").splitlines():
        values = dict(re.findall(r"(\w+)=(\S*)", line))
        if name := values.get("PartitionName"):
            limits = [seconds(values.get("MaxTime", "")), walls and walls.most_s(name, values.get("QoS", ""))]
            most_nodes = values.get("MaxNodes", "")
            partitions[name] = Partition(
                is_default=values.get("Default") == "YES",
                is_up=values.get("State") == "UP",
                most_minutes=min((limit // 60 for limit in limits if limit), default=None),
                has_default_time=bool(seconds(values.get("DefaultTime", ""))),
                most_nodes=int(most_nodes) if most_nodes.isdecimal() else math.inf,
                nodes=nodes[name],
            )
    return partitions


class _Walls:
    """MaxWall of the user's QOS and association, which may be below a partition's MaxTime.

    While slurmdbd is down they stay unknown, and a job that is over one is blocked with the scheduler's reason.
    """

    def __init__(self, timeout_s: float, cluster: str, account: str, qos: str) -> None:
        self._qos, self._by_qos = qos, dict[str, int | None]()
        # MaxWall and the default QOS, by partition.
        self._associations: dict[str, tuple[int | None, str]] = {}
        manager, plain = Cluster(timeout_s=timeout_s), ("--noheader", "--parsable2", "show")
        with suppress(Unreachable, KeyError):
            for line in manager.ask("sacctmgr", *plain, "qos", "format=Name,MaxWall").splitlines():
                name, _, wall = line.partition("|")
                self._by_qos[name] = seconds(wall)
            user = [pwd.getpwuid(os.getuid()).pw_name, "withassoc", f"cluster={cluster}"]
            fields = "format=DefaultAccount,Account,Partition,MaxWall,DefaultQOS"
            for line in manager.ask("sacctmgr", *plain, "user", *user, fields).splitlines():
                if line.count("|") == 4:
                    usual, own, partition, wall, default_qos = line.split("|")
                    if own == (account.lower() or usual):
                        self._associations[partition] = (seconds(wall), default_qos)

    def most_s(self, partition: str, partition_qos: str) -> int | None:
        """The first that is set, in SLURM's order: the partition's QOS, the job's QOS, the association."""
        wall, default_qos = self._associations.get(partition) or self._associations.get("") or (None, "")
        return self._by_qos.get(partition_qos) or self._by_qos.get(self._qos or default_qos or "normal") or wall
