"""Sends jobs to SLURM, as arrays where they are alike, and follows them."""

import io
import math
import os
import py_compile
import shutil
import threading
import time
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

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
    worker_zip,
)
from evalshard.backends.slurm import limits, plugin, request, sbatch, scripts, steps
from evalshard.backends.slurm.account_limits import AccountLimits
from evalshard.backends.slurm.image import ImageWatch
from evalshard.backends.slurm.preflight import PartitionChooser
from evalshard.backends.slurm.queries import Cluster
from evalshard.backends.slurm.request import PartitionChoice
from evalshard.backends.slurm.settings import SlurmSettings
from evalshard.backends.slurm.watch import JobWatcher, by_job_name
from evalshard.manifest.rows import Row
from evalshard.model.spec import Spec
from evalshard.support import files
from evalshard.support.filesystem import lacks_symlinks
from evalshard.worker import evidence, ranks

# How long a busy controller may still act on a request after sbatch gave up: SLURM's default MessageTimeout.
LATE_S = 10.0
# Guards the run's copy of the worker, which the threads of all pools share.
_STAGING = threading.Lock()


class SlurmBackend(Backend):
    suffix = ".sh"

    def __init__(self, context: Context, pool: SlurmSettings) -> None:
        super().__init__(context)
        self.pool, self.layout, self.latency_s = pool, context.layout, pool.latency_wait
        self.cluster = Cluster(timeout_s=pool.command_timeout_s, name=pool.clusters)
        self._watch = JobWatcher(self.cluster, self._log)
        lock = self.layout.shard_lock(f"sbatch-{evidence.sha256(context.name.encode())[:8]}")
        self._sbatch = sbatch.Sbatch(lock, pool.command_timeout_s)
        self._image = ImageWatch(pool.image_name)
        self._chooser: PartitionChooser | None = None
        self._places: dict[str, PartitionChoice] = {}
        # The largest array to send. A submit limit refuses a whole array, so this halves after each refusal.
        self._array_limit = self.batch
        self._unsure_at = -math.inf

    def _log(self, job: Job) -> Path:
        return self.layout.job_log(job.shard_id, job.attempt).absolute()

    @cached_property
    def _worker(self) -> Path:
        return self.layout.source.absolute() / f"worker-{evidence.sha256(worker_zip())[:12]}"

    def _stage_worker(self) -> None:
        """Copy the worker into the run folder and compile it, which halves its start-up time."""
        with _STAGING, zipfile.ZipFile(io.BytesIO(worker_zip())) as archive:
            for name in archive.namelist():
                if not (self._worker / name).exists():
                    files.write(self._worker / name, archive.read(name))
                    py_compile.compile(str(self._worker / name))
            steps.stage_wrapper(self._worker)

    @cached_property
    def _first_cluster(self) -> Cluster:
        """The first of the pool's clusters, because scontrol can query only one at a time."""
        first = self.pool.clusters.partition(",")[0]
        return replace(self.cluster, name="" if first == "all" else first)

    @cached_property
    def _config(self) -> dict[str, str]:
        return limits.read_config(self._first_cluster)

    def preflight(self, rows: Sequence[Row]) -> Preflight:
        if block_reason := self._block_reason():
            return Preflight(refused={row.id: Blocked(block_reason) for row in rows})
        pool = self.pool
        partitions = limits.read_partitions(self._first_cluster, AccountLimits(pool, self._config))
        secrets = tuple({name for row in rows for name in row.env_names})
        self._chooser, refused = PartitionChooser(pool, partitions, secrets), {}
        with_others = {shard.row_ids[0] for shard in self.context.plan.shards if len(shard.row_ids) > 1}
        for row in rows:
            # Ignore the timeout of a shard's sample row, because its other rows may have shorter ones that do fit.
            place = self._chooser.place(row, 1 if row.id in with_others else row.timeout_s)
            if isinstance(place, Blocked):
                refused[row.id] = place
        found = {
            "slurm_version": self._config.get("SLURM_VERSION", ""),
            "max_array_size": int(self._config["MaxArraySize"]),
            "accounting": "slurmdbd" in self._config.get("AccountingStorageType", ""),
        }
        if digest := self._image.now():
            found["image_digest"] = digest
        return Preflight(found, refused)

    def _block_reason(self) -> str:
        """Why the pool can run nothing at all."""
        image, account = self.pool.image_name, self.pool.slurm_account
        if not shutil.which("sbatch"):
            return "sbatch is not on the PATH; run this on a login node of the cluster, or use profiles/local"
        if "\\" in str(self.layout.root.absolute()):
            return "SLURM drops backslashes from the path of a job's log; use a run_root that has none"
        if os.path.isabs(image) and not os.path.exists(image):
            return f"the container image {image} does not exist"
        try:
            self._config  # noqa: B018
        except Unreachable as error:
            if "configuration source" not in str(error):
                raise
            return f"SLURM is installed here but not set up ({error}); run this on a login node of the cluster"
        return plugin.account_problem(account, self.pool.command_timeout_s) if account else ""

    def adapt(self, spec: Spec, row: Row) -> Spec:
        timeouts = [each.timeout_s for each in spec.rows]
        place = self._places[spec.job_name] = self._place(row, max(timeouts))
        loading_s = sum(each.timeout_s for each in spec.services if each.health_url)
        minutes = request.wall_minutes(self.pool, place, timeouts, loading_s, spec.lanes)
        if spec.nodes > 1 and steps.starts_own_ranks(row) and not scripts.uses_pyxis(self.pool):
            # One worker runs the command on the first node, and the row's own srun takes it to the others.
            shape = ranks.rendezvous({"nodes": spec.nodes, "gpus": spec.gpus})
            spec = msgspec.structs.replace(spec, nodes=1, environ=spec.environ | shape)
        return msgspec.structs.replace(spec, wall_s=request.worker_seconds(minutes), asks_slurm=True)

    def _place(self, row: Row, longest_s: float) -> PartitionChoice:
        """Choose a partition that fits the longest row, or else one that fits shorter rows. A dry run chooses none."""
        if self._chooser:
            with suppress(Unreachable):
                for timeout_s in (longest_s, 1):
                    if isinstance(place := self._chooser.place(row, timeout_s), PartitionChoice):
                        return place
        return PartitionChoice()

    def render(self, job: Job) -> str:
        argv = request.options(
            self.pool,
            job.row,
            self._places.get(job.name, PartitionChoice()),
            math.ceil(job.spec.wall_s / 60),
            name=job.name,
            log=scripts.log_pattern(self._log(job)),
            comment=f"evalshard {self.context.plan.run_id}",
            workdir=job.spec.cwd,
        )
        return scripts.job_script(self.pool, job, argv, self._worker)

    def submit(self, jobs: Sequence[Job]) -> Iterable[tuple[Job, Answer]]:
        commands = {job: scripts.command(os.fsdecode(job.rendered_path.read_bytes())) for job in jobs}
        self._stage_worker()
        waiting = deque(self._arrays(commands))
        while waiting:
            array = waiting.popleft()
            room = min(self._array_limit, limits.most_in_array(self._config))
            if len(array) > 1 and lacks_symlinks(self.layout.ops):
                room = 1  # An array's logs reach their attempts through links.
            if len(array) > room:
                waiting.appendleft(array[room:])
                array = array[:room]
            answer = self._send(array, commands[array[0]])
            if isinstance(answer, Submitted):
                self._array_limit = min(self.batch, self._array_limit * 2)
                yield from zip(array, self._element_ids(array, answer), strict=True)
                continue
            affects_all_jobs = not isinstance(answer, Blocked) and sbatch.affects_all_jobs(answer)
            if affects_all_jobs:
                self._array_limit = max(1, len(array) // 2)
            if answer.reason.startswith(sbatch.SUBMIT_LIMIT) and len(array) > 1:
                waiting.appendleft(array)
                continue
            yield from ((job, answer) for job in array)
            if affects_all_jobs:
                yield from ((job, Later(answer.reason)) for each in waiting for job in each)
                return

    def _arrays(self, commands: Mapping[Job, list[str]]) -> Iterator[list[Job]]:
        groups = defaultdict(list)
        for job, argv in commands.items():
            groups[scripts.shared_options(argv), job.spec.withheld].append(job)
        for members in groups.values():
            yield from scripts.arrays(members, int(self._config["MaxArraySize"]))

    def _send(self, array: Sequence[Job], argv: list[str]) -> Answer:
        script = array[0].rendered_path
        if len(array) > 1:
            script, argv = self._save_array(array, argv)
        answer = self._sbatch.send(argv, script, array[0].spec.withheld)
        if isinstance(answer, Blocked):
            # A site's wrapper around sbatch may fail after the job was accepted, so look in the queue first.
            with suppress(Unreachable):
                if not self._watch.slurm_jobs(array):
                    return Blocked(f"sbatch refused it: {answer.reason}")
            answer = Unsure(answer.reason)
        if isinstance(answer, Unsure):
            self._unsure_at = time.monotonic()
        return answer

    def _save_array(self, array: Sequence[Job], argv: list[str]) -> tuple[Path, list[str]]:
        """Write an array's script, with links that send each element's log to its attempt's folder."""
        first = array[0]
        logs = self.layout.rendered(first.shard_id, first.attempt, ".array").absolute()
        logs.mkdir(exist_ok=True)
        for index, job in zip(scripts.indices(array), array, strict=True):
            with suppress(FileExistsError):
                (logs / f"{index}.log").symlink_to(os.path.relpath(self._log(job), logs))
        text = scripts.array_script(self.pool, array, argv, logs)
        path = logs / f"{evidence.sha256(os.fsencode(text))[:8]}.sh"
        files.write(path, os.fsencode(text))
        return path, scripts.command(text)

    def _element_ids(self, array: Sequence[Job], answer: Submitted) -> list[Submitted]:
        job_id, _, cluster = answer.job_id.partition(";")
        ids = [f"{job_id}_{index}" for index in scripts.indices(array)] if len(array) > 1 else [job_id]
        return [self._submitted(each, cluster) for each in ids]

    def _submitted(self, job_id: str, cluster: str) -> Submitted:
        """Build the job ID, with `;cluster` added if the job may be on another cluster than the local one."""
        elsewhere = cluster and (self.pool.clusters or cluster != self._config.get("ClusterName"))
        return Submitted(f"{job_id};{cluster}" if elsewhere else job_id)

    def find(self, jobs: Sequence[Job]) -> Mapping[str, Submitted]:
        if self._sbatch.is_running():
            raise Unreachable("an earlier sbatch has not finished")
        slurm_jobs = self._watch.slurm_jobs(jobs)
        if missing := [job for job in jobs if job.name not in slurm_jobs]:
            age_s = time.time() - min(job.spec_path.stat().st_mtime for job in missing)
            with suppress(Unreachable):
                slurm_jobs |= by_job_name(missing, self.cluster.accounting(since_s=max(0, age_s) + 600))
        found = {name: self._submitted(each[0].job_id, each[0].cluster) for name, each in slurm_jobs.items()}
        for job in jobs:
            # A job that has started wrote its ID to its log, which counts even if squeue does not list it.
            if job.name not in found and (job_id := scripts.job_in_log(files.read_if_there(self._log(job)) or b"")):
                found[job.name] = Submitted(job_id)
        if len(found) < len(jobs) and time.monotonic() - self._unsure_at < LATE_S:
            raise Unreachable("sbatch lost its answer, and the job may still appear")
        return found

    def poll(self, jobs: Sequence[Job]) -> Mapping[str, Status]:
        return self._watch.poll(jobs)

    def image_that_ran(self, job: Job) -> str:
        return self._image.after_job(job.folder / evidence.JOURNAL)

    def stop(self, jobs: Sequence[Job]) -> None:
        """Cancel only the SLURM jobs that the last poll matched to these jobs, because SLURM reuses IDs."""
        by_cluster = defaultdict(list)
        for job in jobs:
            for slurm_job in self._watch.live.get(job.name, ()):
                by_cluster[slurm_job.cluster if self._watch.home(job).name else ""].append(slurm_job.job_id)
        environ = {name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")}
        for name, job_ids in by_cluster.items():
            # Ignore the exit code: scancel fails for a job that has just ended, and the next poll checks anyway.
            replace(self.cluster, name=name).run("scancel", *job_ids, environ=environ)

    def fetch(self, job: Job) -> None:
        # NFS remembers that a file was missing until its folder is read again.
        with suppress(FileNotFoundError):
            os.listdir(job.folder)
