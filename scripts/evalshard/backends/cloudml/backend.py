"""The CloudML backend. It never deletes a job or a remote file."""

import contextlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from evalshard.backends import base, images
from evalshard.backends.base import Blocked, Context, Job, Later, Status, Submitted, Unreachable, Unsure
from evalshard.backends.cloudml import calls, legacy, preflight, queries, render, submission
from evalshard.backends.cloudml.settings import CloudMLSettings
from evalshard.backends.glimpse import Glimpse
from evalshard.backends.log_heartbeat import LogHeartbeat
from evalshard.backends.transport.base import note_refused_output
from evalshard.backends.transport.juicefs import CorruptArchive, JuiceFSTransport, MountedVolume, ToolVolume, Volume
from evalshard.backends.transport.staging import Stager, output_prefix
from evalshard.manifest.rows import Row
from evalshard.model.spec import Spec
from evalshard.support import files
from evalshard.support.errors import UserError
from evalshard.worker import evidence
from evalshard.worker.bootstrap import BAD_INPUT
from evalshard.worker.supervisor import ALREADY_STARTED

LOG_LINES, BEAT_LINES = 2000, 20
DOWNLOADS = 3
# A file in the attempt's folder with the tag's digest after the pod started, or the reason why that check failed.
IMAGE_NOTE = "image.txt"


class CloudMLBackend(base.Backend):
    def __init__(self, context: Context, pool: CloudMLSettings) -> None:
        super().__init__(context)
        self.pool, self.client, self.guesses = pool, pool.client, pool.client.guesses
        self.poll_s, self.latency_s = pool.poll_s, self.guesses.visible_within_s
        storage = pool.storage
        volume: Volume = (
            MountedVolume(Path(storage.mounted_at).expanduser())
            if storage.mounted_at
            else ToolVolume(partial(calls.transfer, self.client), storage.console_url, storage.cluster, storage.volume)
        )
        self.transport = JuiceFSTransport(volume, storage.path)
        self._stager = Stager(context, pool.scratch, folder_per_job=True)
        self._one_at_a_time = threading.Lock()
        # The legacy worker runs only harness rows, so a route probe on the same pool uses our worker.
        self._is_legacy = bool(pool.legacy and legacy.roboclaws_settings(context.plan).get("entry") == "harness")
        self._evidence = dict(context.plan.preflight.get(context.name, {}))
        # By job name: its last description, when it was last fetched, and how many downloads were corrupt.
        self._described: dict[str, queries.Described] = {}
        self._fetches: dict[str, float] = {}
        self._corrupt_downloads: Counter[str] = Counter()
        self._log_heartbeat = LogHeartbeat(self._last_beat)

    def labels(self) -> dict[str, str]:
        pool = self.pool
        resource = f"{'GPU' if pool.gpus else 'CPU'}, {pool.guarantee}"
        if pool.is_preemptible:
            resource += ", preemptible"
        return {"workspace": self._evidence.get("context") or "unknown", "resource": resource}

    def preflight(self, rows: Sequence[Row]) -> base.Preflight:
        pool = self.pool
        try:
            preflight.require_usable(pool, self.context.name, self.context.plan)
            self._evidence |= preflight.inspect_pool(pool, min(map(pool.units_for, rows), default=1))
            digest = preflight.image_digest(pool, self._evidence.get("image_digest", ""))
            self._evidence |= {"image_digest": digest, "image_checked": pool.check_image}
            self.transport.stage([] if self._is_legacy else [self._stager.worker, self._stager.code])
            if not self._is_legacy:
                self._stager.warn_of_unstaged(rows)
        except (UserError, calls.NotInstalled) as error:
            return base.Preflight(self._evidence, {row.id: Blocked(str(error)) for row in rows})
        return base.Preflight(self._evidence)

    def adapt(self, spec: Spec, row: Row) -> Spec:
        out = f"{self._stager.root(spec)}/out"
        return replace(spec, out=out) if self._is_legacy else self._stager.adapt(replace(spec, contained=True), out)

    def render(self, job: Job) -> str:
        if self._is_legacy:
            return legacy.document(self.pool, job)
        return render.with_our_worker(self.pool, job, self._stager.staged_inputs(job.spec))

    def submit(self, jobs: Sequence[Job]) -> Iterable[tuple[Job, base.Answer]]:
        """Stage in parallel but submit one at a time, so that nothing is sent after a quota refusal or a lost reply."""
        rest: Later | Blocked | None = None
        with ThreadPoolExecutor(queries.AT_ONCE) as threads:
            for job, staged in [(job, threads.submit(self._stage, job)) for job in jobs]:
                answer = rest or self._prepare(job, staged) or submission.send(self.client, job)
                if isinstance(answer, Later | Unsure):
                    rest = Later(answer.reason)
                elif isinstance(answer, Blocked) and answer.whole_pool:
                    rest = answer
                yield job, answer

    def _stage(self, job: Job) -> None:
        with self._one_at_a_time:
            bundles = [] if self._is_legacy else self._stager.staged_inputs(job.spec).bundles
        self.transport.stage(bundles)
        self.transport.reserve(output_prefix(job.spec))

    def _prepare(self, job: Job, staged: "Future[None]") -> Later | Blocked | None:
        """Make the last checks before a job is sent. Its secrets are written to the volume only if all pass."""
        spec = job.spec
        try:
            self._require_limits(job)
            if absent := [name for name in spec.secrets if not os.environ.get(name)]:
                raise UserError(f"{', '.join(absent)} must be set in the environment")
            staged.result()
            preflight.image_digest(self.pool, spec.identity.expected_image_digest)
            if spec.secrets:
                values = {name: os.environ[name] for name in spec.secrets}
                self.transport.put_secrets(render.secrets_path(self.pool, spec), values)
        except (UserError, calls.NotInstalled) as error:
            return Blocked(str(error))
        except Unreachable as error:
            return Later(str(error))
        return None

    def _require_limits(self, job: Job) -> None:
        sent = render.saved(job)
        sizes = {"name_limit": len(sent["jobName"]), "command_limit": len(sent["imageConfig"]["imageCommand"].encode())}
        for key, size in sizes.items():
            if size > getattr(self.guesses, key):
                raise UserError(f"the job needs {size} bytes, and client.guesses.{key} is {getattr(self.guesses, key)}")

    def find(self, jobs: Sequence[Job]) -> Mapping[str, Submitted | Unsure]:
        return submission.find(self.client, jobs, self.context.layout.root)

    def poll(self, jobs: Sequence[Job]) -> Mapping[str, Status]:
        """Describe each job with a call of its own, since `describe` takes only one. `max_active` bounds the calls."""
        answers = queries.describe_all(self.client, [job.job_id for job in jobs])
        look_up = cache(self._look_up_image)
        statuses = {}
        for job in jobs:
            try:
                status = self._status(job, answers[job.job_id])
                statuses[job.name] = self._with_image(job, status, look_up)
            except Unreachable as error:
                statuses[job.name] = Status("unknown", str(error))
        if all(status.phase == "unknown" for status in statuses.values()):
            raise Unreachable(statuses[jobs[0].name].reason)
        return statuses

    def _status(self, job: Job, answer: queries.Described | Unreachable) -> Status:
        if isinstance(answer, Unreachable):
            status = Status("unknown", str(answer))
        elif answer.name not in ("", job.name):
            hint = "if the ID is right, then client.guesses.name_key is wrong"
            return Status("unknown", f"{job.job_id} is the job {answer.name}, not {job.name}; {hint}")
        else:
            self._described[job.name] = answer
            status = queries.status(answer, self.guesses)
        if status.phase == "unknown" and self.transport.has_output(output_prefix(job.spec)):
            return Status("ended", "its results are on the volume")
        if status.phase == "ended" and status.exit_code == BAD_INPUT:
            return Status("ended", "it could not get its inputs; task.log says why", "blocked", BAD_INPUT)
        if status.phase == "ended" and status.exit_code == ALREADY_STARTED and self.pool.is_preemptible:
            return Status("ended", "CloudML started its pod a second time", "preemption", ALREADY_STARTED)
        return status

    def _look_up_image(self, digest: str) -> str | Unreachable:
        """Return the text for IMAGE_NOTE. `Unreachable` is returned, not raised, so that a poll can cache it."""
        try:
            preflight.image_digest(self.pool, digest)
        except (images.Denied, Unreachable) as error:
            return Unreachable(str(error))
        except UserError as error:
            return str(error)
        return digest

    def _with_image(self, job: Job, status: Status, look_up: Callable[[str], str | Unreachable]) -> Status:
        """Check the tag again once the job has started, because it may have moved while the job was queued."""
        by_tag = self.pool.check_image and not self.guesses.image_by_digest
        if by_tag and not (job.folder / IMAGE_NOTE).exists() and self._has_begun(job, status):
            note = look_up(job.spec.identity.expected_image_digest)
            if isinstance(note, str):
                files.write(job.folder / IMAGE_NOTE, note.encode())
            elif status.phase == "ended":
                # Only an ended job waits for the registry. A running one must stay visible and stoppable.
                raise note
        if fault := _noted_fault(job):
            return Status(status.phase, fault, "blocked", status.exit_code, must_stop=True)
        return status

    def _has_begun(self, job: Job, status: Status) -> bool:
        if status.cause == "cancelled":
            return self.transport.has_output(output_prefix(job.spec))
        return status.phase in ("running", "ended")

    def stop(self, jobs: Sequence[Job]) -> None:
        failure = None
        for job in jobs:
            # Stop only a job that `describe` showed to be ours. A mistyped ID could be someone else's job.
            if job.name in self._described and self._described[job.name].state != "stopping":
                try:
                    calls.call(self.client, "stop", job.job_id)
                except Unreachable as error:
                    failure = error
        if failure:
            raise failure

    def _pod_log(self, job: Job, lines: int) -> str:
        described = self._described.get(job.name)
        return queries.logs(self.client, described, lines) if described else ""

    def logs(self, job: Job) -> str:
        """The pod's log, or once the pod is gone, the copy that it wrote to the volume."""
        with contextlib.suppress(Unreachable):
            if text := self._pod_log(job, LOG_LINES):
                return text
        volume, path = self.transport.volume, self.transport.path(output_prefix(job.spec), render.LOG_FOLDER)
        if not volume.present(path, [render.LOG]):
            return ""
        with volume.reading(path) as folder:
            return files.tail(folder / render.LOG, LOG_LINES, 1 << 20) + "\n"

    def heartbeat(self, job: Job) -> object:
        return self._log_heartbeat.heartbeat(job)

    def _last_beat(self, job: Job) -> str | None:
        """Return the last heartbeat line. A pod prints one as it starts, so a log without any was not really read."""
        with contextlib.suppress(Unreachable):
            return evidence.last_beat_line(self._pod_log(job, BEAT_LINES)) or None
        return None

    def stalled(self, job: Job) -> Collection[str]:
        return self._log_heartbeat.stalled(job)

    def glimpse(self, job: Job, finished_row: str = "") -> Glimpse | None:
        return self.transport.glimpse(output_prefix(job.spec), finished_row)

    def fetch(self, job: Job) -> None:
        too_soon = time.monotonic() < self._fetches.get(job.name, -math.inf) + self.poll_s[0]
        if too_soon or _noted_fault(job) or (job.folder / evidence.MARKER).exists():
            return
        try:
            self.transport.download(output_prefix(job.spec), job.folder)
            if not (job.folder / evidence.JOURNAL).exists():
                legacy.download(self.transport, job)
        except CorruptArchive as error:
            self._corrupt_downloads[job.name] += 1
            if self._corrupt_downloads[job.name] < DOWNLOADS:
                raise
            note_refused_output(job.folder, error)
        self._fetches[job.name] = time.monotonic()

    def release(self, job: Job) -> None:
        self._log_heartbeat.forget(job)
        for known in (self._described, self._fetches):
            known.pop(job.name, None)


def _noted_fault(job: Job) -> str:
    note = (files.read_if_there(job.folder / IMAGE_NOTE) or b"").decode(errors="replace")
    return "" if note == job.spec.identity.expected_image_digest else note
