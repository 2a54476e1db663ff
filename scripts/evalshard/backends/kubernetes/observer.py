"""Follows the Jobs of one role: their statuses, and which of their troubles have lasted too long."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import monotonic, sleep

from evalshard.backends.base import Status, Unreachable
from evalshard.backends.kubernetes import queries
from evalshard.backends.kubernetes.api import Cluster, Rejected
from evalshard.backends.kubernetes.queries import Workload

# How long a Job may show as running without a live pod.
NO_PODS_S = 30.0
# How long a new Job may have no pod, or a pod that is still being created, before events are read to say why.
NEW_S, SLOW_S = 3.0, 20.0
# Changes come in bursts, and one list answers a whole burst.
BURST_S, REWATCH_S = 0.25, 5.0
GONE = Workload({}, [])


class Observer:
    def __init__(self, cluster: Cluster, selector: str, patience_s: float) -> None:
        self.cluster, self.selector, self.patience_s = cluster, selector, patience_s
        self.seen: dict[str, Workload] = {}
        self._since: dict[tuple[str, str], float] = {}
        self._watching = False

    def refresh(self) -> dict[str, Workload]:
        self.seen = queries.workloads(self.cluster, self.selector)
        return self.seen

    def statuses(self, names: Iterable[str]) -> dict[str, Status]:
        """As of the last `refresh`."""
        now, before, self._since = monotonic(), self._since, {}

        def lasted(name: str, trouble: str) -> float:
            return now - self._since.setdefault((name, trouble), before.get((name, trouble), now))

        workloads = {name: self.seen.get(name, GONE) for name in names}
        podless = [lasted(name, "no pods") for name, each in workloads.items() if each.job and not each.pods]
        failures: dict[str, str] = {}
        with contextlib.suppress(Rejected):  # Events only explain, so a user who may not list them can still run.
            failures = queries.creation_failures(self.cluster) if max(podless, default=0) > NEW_S else {}
        statuses = {}
        for name, workload in workloads.items():
            status = queries.status_of(workload, failures.get(workload.job.get("metadata", {}).get("uid"), ""))
            limit_s = self.patience_s if status.cause == "blocked" else NO_PODS_S
            if status.phase != "ended" and status.cause and lasted(name, status.cause) >= limit_s:
                status = replace(status, must_stop=True)
            statuses[name] = status
        if silent := [name for name in statuses if statuses[name] == Status("queued") and lasted(name, "") > SLOW_S]:
            with contextlib.suppress(Rejected):
                warnings = queries.pod_warnings(self.cluster)
                for name in silent:
                    said = (warnings.get(pod["metadata"]["uid"], "") for pod in workloads[name].pods)
                    statuses[name] = Status("queued", max(said, default=""))
        return statuses

    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` after each change. The lists stay the only truth, so a watch that fails costs only time."""
        if self._watching:
            return
        self._watching, changed = True, threading.Event()

        def listen(kind: str) -> None:
            while True:
                with contextlib.suppress(Unreachable, Rejected):
                    for _ in self.cluster.changes(self.cluster.path(kind), labelSelector=self.selector):
                        changed.set()
                sleep(REWATCH_S)

        def relay() -> None:
            while changed.wait():
                changed.clear()
                wake()
                sleep(BURST_S + len(self.seen) / 100)

        for kind in ("jobs", "pods"):
            threading.Thread(target=listen, args=(kind,), daemon=True).start()
        threading.Thread(target=relay, daemon=True).start()
