"""The CloudML tasks of evalshard runs. Their ledgers say which there are, and CloudML how the live ones stand."""

import shlex
from collections.abc import Sequence

import msgspec

from evalshard import files
from evalshard.backends.base import Unreachable
from evalshard.backends.cloudml import queries
from evalshard.backends.cloudml.settings import Client
from evalshard.history import Attempt
from evalshard.sweep.model import Job, Listing, State
from evalshard.sweep.settings import CloudML
from evalshard.sweep.sources.base import Log, Query, Source, stamped_log, state_of

LOG_LINES = 500
_CAUSES: dict[str, State] = {
    "": "completed",
    "preemption": "preempted",
    "timeout": "timeout",
    "cancelled": "cancelled",
    "user": "cancelled",
}


class CloudMLSource(Source[CloudML]):
    _client: Client

    @property
    def most_logs(self) -> int:
        return self.cluster.most_tasks

    def list_jobs(self, query: Query) -> Listing:
        self._client = msgspec.structs.replace(self.cluster.client, timeout_s=query.deadline.left_s / 2)
        runs = query.runs.using("cloudml", query.since_unix)
        jobs = {
            attempt.task_id: _from_ledger(attempt)
            for run in runs
            for attempt in run.history.all_attempts()
            if attempt.task_id and run.plan.pools[attempt.pending.pool].backend == "cloudml"
        }
        live = [task_id for task_id, job in jobs.items() if not job.ended]
        problems = list(query.runs.problems)
        if len(live) > self.cluster.most_tasks:
            problems.append(f"{len(live):,} tasks are live, and `most_tasks` is {self.cluster.most_tasks}")
        if not live:
            # So that a platform which does not answer is not called ok.
            queries.listed(self._client)
        for task_id, task in queries.describe_all(self._client, live[: self.cluster.most_tasks]).items():
            job = jobs[task_id]
            if isinstance(task, Unreachable):
                problems.append(f"{task_id}: {task}")
                continue
            status = queries.status(task, self._client.guesses)
            meaning = (queries.STATES | self._client.guesses.states).get(task.state)
            job.state, job.reason = state_of(status, meaning == "finished"), status.reason
            job.exit_code, job.elapsed_s, job.pod = task.exit_code, task.run_time_s, task.pod
        return Listing(jobs=list(jobs.values()), problem=next(iter(problems), ""))

    def fetch_log(self, job: Job) -> Log:
        task = queries.Described(job.job_id, job.state, pod=job.pod)
        try:
            return stamped_log(queries.logs(self._client, task, LOG_LINES), whole=False)
        except Unreachable:
            if job.ended:
                return Log("", None, False)  # It went with the pod.
            raise

    def _line(self, *arguments: str) -> str:
        return shlex.join([*(self.cluster.client.cml or ["cml"]), "custom_train", *arguments])

    def cancel(self, jobs: Sequence[Job]) -> list[str]:
        return [self._line("kill", job.job_id) for job in jobs]

    def inspect(self, job: Job) -> str:
        return self._line("describe", job.job_id)

    def show_log(self, job: Job) -> str:
        return self._line("logs", job.job_id, "--pod_name", job.pod, "--lines", "100") if job.pod else ""


def _from_ledger(attempt: Attempt) -> Job:
    submitted = files.seconds(attempt.pending.at)
    job = Job(job_id=attempt.task_id, name=attempt.pending.task_name, state="unknown", submitted_unix=submitted)
    if closed := attempt.collected:
        job.state, job.reason, job.exit_code = _CAUSES.get(closed.cause, "failed"), closed.reason, closed.exit_code
        job.ended_unix = files.seconds(closed.at)
    return job


SOURCE = CloudMLSource
