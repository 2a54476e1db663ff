"""The Kubernetes backend. A Job's name is also its ID, so it can always be found again."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from evalshard.backends.base import (
    Answer,
    Backend,
    Blocked,
    Context,
    Job,
    Later,
    Preflight,
    Status,
    Submitted,
    Unreachable,
    Unsure,
)
from evalshard.backends.glimpse import Glimpse
from evalshard.backends.kubernetes import apply, queries, resources
from evalshard.backends.kubernetes.access_pod import VolumeAccessPod, glimpse_inside
from evalshard.backends.kubernetes.api import Cluster, Json, Rejected
from evalshard.backends.kubernetes.observer import GONE, Observer
from evalshard.backends.kubernetes.preflight import Checks, location_digests
from evalshard.backends.kubernetes.resources import dns_name
from evalshard.backends.kubernetes.secrets import Secrets
from evalshard.backends.kubernetes.settings import KubernetesSettings
from evalshard.backends.log_heartbeat import LogHeartbeat
from evalshard.backends.transport.base import Transport
from evalshard.backends.transport.disk import DiskTransport
from evalshard.backends.transport.remote import RemoteTransport
from evalshard.backends.transport.s3 import S3Transport
from evalshard.backends.transport.staging import Stager, output_prefix
from evalshard.manifest.rows import Row
from evalshard.model.spec import Spec
from evalshard.support.errors import UserError, say
from evalshard.worker import evidence

AT_ONCE = 8
LOG_LINES = 2000
_ELSEWHERE = {
    "cluster": "its jobs are in another cluster or namespace",
    "store": "its jobs write to another `claim`, `claim_folder` or `s3`",
}


@contextlib.contextmanager
def _as_unreachable() -> Iterator[None]:
    """Turn a `UserError` into `Unreachable`, since it says nothing about the job and the user can fix it meanwhile."""
    try:
        yield
    except UserError as error:
        raise Unreachable(str(error)) from None


class KubernetesBackend(Backend):
    poll_s = (0.5, 10.0)

    def __init__(self, context: Context, pool: KubernetesSettings) -> None:
        super().__init__(context)
        self.pool, self.cluster = pool, Cluster(pool.kubeconfig, pool.context, pool.namespace)
        self.builder = resources.Builder(context, pool)
        self.stager = Stager(context, resources.STAGED)
        self.observer = Observer(self.cluster, self.builder.selector("task"), pool.pull_patience_s)
        self._bucket = S3Transport(pool.s3, pool.s3_endpoint, pool.s3_pod_endpoint) if pool.s3 else None
        self.transport = self._bucket or self._claim_transport()
        self.secrets = Secrets(self.cluster, self.stager, self._bucket)
        # The claim's local mount, if any. A network file system shows new files a little late.
        self._mounted = self.transport.root if isinstance(self.transport, DiskTransport) else None
        self.latency_s = 10.0 if self._mounted else 0.0
        self._sent: set[str] = set()
        self._wrong_location = ""
        self._log_heartbeat = LogHeartbeat(self._last_log_line)

    def _claim_transport(self) -> Transport:
        is_private = not self.pool.share_outputs
        if self.pool.claim_dir:
            return DiskTransport(Path(self.pool.claim_dir).expanduser(), self.pool.claim_folder, is_private=is_private)
        return RemoteTransport(
            VolumeAccessPod(self.cluster, self.builder).connect, self.pool.claim_folder, is_private=is_private
        )

    def labels(self) -> dict[str, str]:
        if self._bucket:
            return {"storage": "s3"}
        return {"storage": "mounted claim" if self._mounted else "claim through a pod"}

    def preflight(self, rows: Sequence[Row]) -> Preflight:
        if self._wrong_location:
            raise Unreachable(self._wrong_location)
        checks = Checks(self.cluster, self.builder, self.context.plan.secrets)
        try:
            checks.for_pool()
            self.transport.stage([self.stager.worker, self.stager.code])
            self._warn(rows)
        except UserError as error:
            return Preflight(checks.evidence, {row.id: Blocked(str(error)) for row in rows})
        refused = {row.id: Blocked(reason) for row in rows if (reason := checks.row_problem(row))}
        return Preflight(checks.evidence | self.labels(), refused)

    def _warn(self, rows: Sequence[Row]) -> None:
        self.stager.warn_of_unstaged(rows)
        if self._bucket and self._bucket.has_temporary_credentials():
            say(
                "warning: the S3 credentials are temporary, so a job that outlasts them loses its results "
                "unless this command is still running and can renew them"
            )

    def adapt(self, spec: Spec, row: Row) -> Spec:
        staged = self.stager.adapt(spec, resources.OUT)
        # The rest of the deadline is for the pull, the inputs and the upload.
        return replace(staged, writable_cwd=resources.CWD, wall_s=0.9 * self.pool.deadline_s, contained=True)

    def render(self, job: Job) -> str:
        return resources.as_yaml(self.builder.for_job(job, self.stager.staged_inputs(job.spec)))

    def submit(self, jobs: Sequence[Job]) -> Iterable[tuple[Job, Answer]]:
        self.observer.watch(self.context.wake)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            sending = {}
            for job in jobs:
                try:
                    self.transport.stage(self.stager.staged_inputs(job.spec).bundles)
                    self.transport.reserve(output_prefix(job.spec))
                except UserError as error:
                    yield job, Blocked(str(error))
                except Unreachable as error:
                    yield from ((each, Later(str(error))) for each in jobs[jobs.index(job) :])
                    break
                else:
                    sending[job] = threads.submit(self._send, job)
            yield from ((job, answer.result()) for job, answer in sending.items())

    def _send(self, job: Job) -> Answer:
        k8s_job, *parts = resources.saved(job)
        self._sent.add(job.name)
        try:
            apply.apply(self.cluster, k8s_job, self.secrets.fill(job, parts))
        except Unreachable as error:
            return Unsure(str(error))
        except Rejected as error:
            if error.status in (0, 401):
                return Unsure(str(error))  # The login may have ended between the Job and its Secret.
            return Later(str(error)) if error.is_contention else Blocked(f"the cluster refuses its Job: {error}")
        except UserError as error:
            return Blocked(str(error))
        return Submitted(k8s_job["metadata"]["name"])

    def _refresh(self, jobs: Sequence[Job]) -> dict[str, queries.Workload]:
        """List the Jobs, after checking that the pool still points at the run's cluster and storage.

        Anywhere else the Jobs and results would seem to be gone, and their rows would run a second time.
        """
        earlier = self.context.plan.preflight.get(self.context.name, {})
        if any(job.name not in self._sent for job in jobs):
            for key, now in location_digests(self.cluster, self.pool).items():
                if earlier.get(key, now) != now:
                    self._wrong_location = f"{_ELSEWHERE[key]}; point the pool back there, and run again"
                    raise Unreachable(self._wrong_location)
        return self.observer.refresh()

    def find(self, jobs: Sequence[Job]) -> Mapping[str, Submitted]:
        found = {}
        with _as_unreachable():
            seen = self._refresh(jobs)
            for job in jobs:
                name = dns_name(job.name)
                if k8s_job := seen.get(name, GONE).job:
                    # The driver may have died before creating the Secret. If this fails too, the pod reports it.
                    with contextlib.suppress(UserError):
                        apply.attach(self.cluster, k8s_job, self.secrets.fill(job, resources.saved(job)[1:]))
                if name in seen or self.transport.has_output(output_prefix(job.spec)):
                    found[job.name] = Submitted(name)
        return found

    def poll(self, jobs: Sequence[Job]) -> Mapping[str, Status]:
        self.observer.watch(self.context.wake)
        with _as_unreachable():
            self._refresh(jobs)
            by_k8s_name = self.observer.statuses(dns_name(job.name) for job in jobs)
        statuses = {job.name: by_k8s_name[dns_name(job.name)] for job in jobs}
        for job in jobs:
            if statuses[job.name].phase != "ended":
                self.secrets.renew(job, queued=statuses[job.name].phase == "queued")
        return statuses

    def stop(self, jobs: Sequence[Job]) -> None:
        with _as_unreachable():
            for name in (dns_name(job.name) for job in jobs):
                if self.observer.seen.get(name, GONE).job:
                    self.cluster.delete("jobs", name)

    def _pods(self, job: Job) -> list[Json]:
        """Return the job's pods, rank 0 first."""
        return sorted(self.observer.seen.get(dns_name(job.name), GONE).pods, key=lambda pod: pod["metadata"]["name"])

    def logs(self, job: Job) -> str:
        parts = []
        for pod in self._pods(job):
            for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
                with contextlib.suppress(Rejected, Unreachable):  # It never started, or is gone.
                    text = queries.pod_log(self.cluster, pod["metadata"]["name"], container["name"], LOG_LINES)
                    parts.append(f"==> pod {pod['metadata']['name']}, container {container['name']} <==\n{text}")
        return "".join(parts)

    def heartbeat(self, job: Job) -> object:
        if self._mounted:
            folder = self._mounted / output_prefix(job.spec)
            _mirror(folder / evidence.JOURNAL, job.folder / evidence.JOURNAL)
            return evidence.last_beat(folder / evidence.HEARTBEAT)
        return self._log_heartbeat.heartbeat(job)

    def _last_log_line(self, job: Job) -> str | None:
        with contextlib.suppress(Rejected, Unreachable, IndexError):
            return queries.pod_log(self.cluster, self._pods(job)[0]["metadata"]["name"], queries.CONTAINER, 1)
        return None

    def stalled(self, job: Job) -> Collection[str]:
        return self._log_heartbeat.stalled(job)

    def glimpse(self, job: Job, finished_row: str = "") -> Glimpse | None:
        if self._mounted:
            return Glimpse(folder=str(self._mounted / output_prefix(job.spec)))
        if self._bucket:
            return self._bucket.glimpse(output_prefix(job.spec), finished_row)
        pods = self.cluster.listed(self.cluster.path("pods"), labelSelector=f"job-name={dns_name(job.name)}")
        running = [pod for pod in pods if pod["status"].get("phase") == "Running"]
        first = min(running, key=lambda pod: str(pod["metadata"]["name"]), default=None)
        return glimpse_inside(self.cluster, first, finished_row) if first else None

    def image_that_ran(self, job: Job) -> str:
        return queries.image_that_ran(self.observer.seen.get(dns_name(job.name), GONE))

    def fetch(self, job: Job) -> None:
        with _as_unreachable():
            self.transport.download(output_prefix(job.spec), job.folder)

    def release(self, job: Job) -> None:
        name = dns_name(job.name)
        self._log_heartbeat.forget(job)
        if not self.observer.seen.get(name, GONE).job:
            return
        kinds = map(apply.plural, resources.saved(job)[1:]) if self.pool.omit_job_cleanup else ["jobs"]
        with contextlib.suppress(Rejected):  # The Job's time to live removes all of it later.
            for kind in kinds:
                self.cluster.delete(kind, name)


def _mirror(source: Path, copy: Path) -> None:
    """Copy a journal's new bytes, so that progress shows before the job's files are fetched."""
    with contextlib.suppress(OSError), source.open("rb") as journal, copy.open("ab") as mirror:
        journal.seek(mirror.tell())
        mirror.write(journal.read())
