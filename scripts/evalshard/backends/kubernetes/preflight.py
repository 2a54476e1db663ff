"""Checks made before any Job is sent: permissions, the claim, the nodes' GPUs, and whether pods reach each other."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

from evalshard.backends import images
from evalshard.backends.base import Unreachable
from evalshard.backends.kubernetes import probe
from evalshard.backends.kubernetes.api import Cluster, Json, Rejected
from evalshard.backends.kubernetes.resources import Builder
from evalshard.backends.kubernetes.settings import KubernetesSettings, Toleration
from evalshard.manifest.forms import Resources
from evalshard.manifest.rows import Row
from evalshard.support import files
from evalshard.support.errors import UserError, count

INDEXED_SINCE = (1, 28)
REGISTRY_S = 5.0
_ALWAYS = ("create jobs", "get jobs", "list jobs", "delete jobs", "list pods", "get pods/log")


def location_digests(cluster: Cluster, pool: KubernetesSettings) -> dict[str, str]:
    """Identify the pool's cluster and storage by digests, because a plan must name no endpoint."""
    store = pool.s3.rstrip("/") or f"{pool.claim}/{pool.claim_folder}"
    return {"cluster": cluster.fingerprint, "store": files.digest(store)[:16]}


def digest_to_pin(pool: KubernetesSettings) -> str:
    """The digest that the registry now has for the pool's tag; empty if the image is to run as it is named."""
    # A preloaded image is only on the nodes, so no registry knows its digest.
    preloaded = pool.image_pull_policy == "Never" or pool.image.startswith("localhost/")
    return images.lookup(pool.image, REGISTRY_S) if pool.pin_image and not preloaded and "@" not in pool.image else ""


class Checks:
    def __init__(self, cluster: Cluster, builder: Builder, secrets: Sequence[str]) -> None:
        """`secrets` are the run-wide secrets, which every row gets."""
        self.cluster, self.builder, self.pool, self.secrets = cluster, builder, builder.pool, secrets
        self.evidence: Json = {}
        self._access_modes: list[str] = []
        # Cached, because many rows share the same size.
        self._problem_for: Callable[[Resources, bool], str] = cache(self._size_problem)
        self._probed: Callable[[bool], str] = cache(self._probe)

    def for_pool(self) -> None:
        """Check the pool itself. Raises a `UserError`, which blocks every row."""
        pool = self.pool
        if not pool.image or not (pool.claim or pool.s3):
            raise UserError("a Kubernetes pool needs an `image`, and a `claim` or `s3`")
        if pool.claim_dir and not pool.s3 and not Path(pool.claim_dir).expanduser().is_dir():
            raise UserError(f"claim_dir {pool.claim_dir} is not a folder; mount the claim there, or leave it unset")
        permissions = list(_ALWAYS)
        if pool.s3:
            permissions += ["create secrets", "patch secrets"]
        elif not pool.claim_dir:
            permissions += ["create pods/exec", "get pods/exec"]
        self._require(permissions)
        version = self.cluster.call("GET", "/version").get("gitVersion", "")
        self.evidence |= location_digests(self.cluster, pool) | {"version": version}
        for mount in pool.persistent_volumes:
            self._claim(mount.partition(":")[0])
        if not pool.s3:
            self._access_modes = self._claim(pool.claim)
        try:
            if digest := digest_to_pin(pool):
                self.evidence["image_digest"] = digest
        except (UserError, Unreachable) as error:
            self.evidence["image_not_pinned"] = str(error)  # The nodes may still get it.

    def _require(self, permissions: Sequence[str]) -> None:
        if lacking := ", ".join(permission for permission in permissions if not self._may(permission)):
            raise UserError(
                f"this user may not {lacking} in namespace {self.cluster.namespace}; see profiles/kubernetes/rbac.yaml"
            )

    def _may(self, permission: str) -> bool:
        verb, resource, subresource = re.split("[ /]", f"{permission}/")[:3]
        asked = {"namespace": self.cluster.namespace, "verb": verb, "resource": resource, "subresource": subresource}
        review = {"spec": {"resourceAttributes": asked | {"group": "batch" if resource == "jobs" else ""}}}
        answer = self.cluster.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    def _claim(self, name: str) -> list[str]:
        """Return a claim's access modes. Raises unless it is bound, or waits for its first pod."""
        try:
            claim = self.cluster.call("GET", self.cluster.path("persistentvolumeclaims", name))
        except Rejected as error:
            if error.status != 404:
                raise
            raise UserError(
                f"claim {name} does not exist in namespace {self.cluster.namespace}; check `claim` and `namespace`"
            ) from None
        phase, waits = claim["status"].get("phase"), []
        if phase == "Pending":
            fields = f"reason=WaitForFirstConsumer,involvedObject.uid={claim['metadata']['uid']}"
            with contextlib.suppress(Rejected):
                waits = self.cluster.listed(self.cluster.path("events"), fieldSelector=fields)
        if phase != "Bound" and not waits:
            raise UserError(f"claim {name} is {phase}, not Bound")
        return list(claim["spec"]["accessModes"])

    def row_problem(self, row: Row) -> str:
        """Why this row cannot run here; empty if it can."""
        copies_secrets = any(name not in self.pool.secret_refs for name in (*self.secrets, *row.env_names))
        return self._problem_for(row.size, copies_secrets)

    def _size_problem(self, size: Resources, copies_secrets: bool) -> str:
        try:
            if copies_secrets:
                self._require(["create secrets"])
            return self._too_many_gpus(size) or self._multi_node_problem(size)
        except UserError as error:
            return str(error)

    @cached_property
    def _gpus(self) -> list[int] | None:
        """The GPU count of each node that the pool may use.

        None if the pool is autoscaled or nodes cannot be listed.
        """
        if self.pool.autoscaled:
            self.evidence["gpus"] = "not checked: the pool is autoscaled"
            return None
        selector = ",".join(f"{key}={value}" for key, value in self.pool.selector.items())
        try:
            nodes = self.cluster.listed("/api/v1/nodes", labelSelector=selector)
        except Rejected:
            self.evidence["gpus"] = "not checked: this user may not list nodes"
            return None
        usable = [node for node in nodes if admits(node, self.pool.tolerated(gpus=1))]
        gpus = [_parse_count(node["status"].get("allocatable", {}).get(self.pool.gpu_resource, "0")) for node in usable]
        self.evidence["gpus"] = {"nodes": len(gpus), "most_on_one": max(gpus, default=0), "total": sum(gpus)}
        return gpus

    def _too_many_gpus(self, size: Resources) -> str:
        if not size.gpus or self._gpus is None:
            return ""
        return gpu_shortage(self._gpus, size, self.pool.gpu_resource)

    def _multi_node_problem(self, size: Resources) -> str:
        if size.nodes == 1:
            return ""
        self._require(["create services"])
        version = self.evidence["version"]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < INDEXED_SINCE:
            return f"rows on several nodes need Kubernetes 1.28 or later, and the cluster runs {version}"
        if "ReadWriteMany" not in self._access_modes:
            return f"rows on several nodes share claim {self.pool.claim}, which is not ReadWriteMany"
        return self._probed(bool(size.gpus))

    def _probe(self, on_gpus: bool) -> str:
        found = probe.rendezvous(self.cluster, self.builder, on_gpus) if self.pool.rendezvous_s else probe.NOT_ASKED
        self.evidence["gpu_rendezvous" if on_gpus else "rendezvous"] = found
        return f"the rendezvous probe failed: {found['failure']}" if "failure" in found else ""


def _parse_count(quantity: str) -> int:
    """The API writes 1000 as 1k."""
    return int(quantity.replace("k", "000"))


def admits(node: Json, tolerations: Sequence[Toleration]) -> bool:
    """Whether the node's taints allow these pods. Kubernetes' own, such as for a cordon, are ignored as temporary."""
    for taint in node["spec"].get("taints", ()):
        lasting = taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith("node.kubernetes.io/")
        if lasting and not any(_tolerates(each, taint) for each in tolerations):
            return False
    return True


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    matches = toleration.key in ("", taint["key"]) and toleration.effect in ("", taint["effect"])
    return matches and (toleration.operator == "Exists" or toleration.value == taint.get("value", ""))


def gpu_shortage(per_node: Sequence[int], size: Resources, resource: str) -> str:
    """Explain why the nodes have too few GPUs for a row; empty if they have enough. Ranks may share a node."""
    advice = "if nodes are added on demand, set `autoscaled: true`"
    largest, pods = max(per_node, default=0), sum(gpus // size.gpus for gpus in per_node)
    if size.gpus > largest:
        return f"it needs {size.gpus} {resource} on one node, and the pool's largest has {largest}; {advice}"
    if size.nodes > pods:
        return (
            f"it needs {size.nodes} x {size.gpus} = {size.nodes * size.gpus} {resource}, and the pool's "
            f"{sum(per_node)} on {count(len(per_node), 'node')} hold {count(pods, 'such pod')}; {advice}"
        )
    return ""
