"""Lists the CloudML jobs of evalshard runs.

The runs' ledgers name the jobs, and CloudML gives the live ones' states.
"""

import shlex
from collections.abc import Sequence

import msgspec

from evalshard.backends.base import Unreachable
from evalshard.backends.cloudml import queries
from evalshard.state.history import Attempt
from evalshard.support import files
from evalshard.support.errors import abbreviate
from evalshard.sweep.model import LIVE, Job, Listing, State
from evalshard.sweep.settings import CloudML
from evalshard.sweep.sources.base import Log, Query, Source, parse_timestamped_log, state_of

LOG_LINES = 500
_CAUSES: dict[str, State] = {
    "": "completed",
    "preemption": "preempted",
    "timeout": "timeout",
    "cancelled": "cancelled",
    "user": "cancelled",
    "moved": "cancelled",
}


class CloudMLSource(Source[CloudML]):
    def __init__(self, cluster: CloudML) -> None:
        super().__init__(cluster)
        self._client = msgspec.structs.replace(cluster.client, timeout_s=cluster.timeout_s / 2)
        self._meanings = queries.STATES | cluster.client.guesses.states
        self.most_logs = cluster.most_tasks

    def list_jobs(self, query: Query) -> Listing:
        jobs = {
            attempt.job_id: _from_ledger(attempt)
            for run in query.runs.using("cloudml", query.since_unix)
            for attempt in run.history.all_attempts()
            if attempt.job_id and run.plan.pools[attempt.opened.pool].backend == "cloudml"
        }
        live, most = [job for job in jobs.values() if not job.ended], self.cluster.most_tasks
        # List the jobs even if none is live, so that an unreachable CloudML is not reported as ok.
        if not live or len(live) > most:
            self._read_states_from_list(live)
        live.sort(key=lambda job: job.state != "unknown")
        problems = list(query.runs.problems)
        if any(job.state == "unknown" for job in live[most:]):
            problems.append(f"CloudML's list gives no clear state for more than {most} live jobs; raise `most_tasks`")
        for job_id, described in queries.describe_all(self._client, [job.job_id for job in live[:most]]).items():
            if isinstance(described, Unreachable):
                problems.append(f"{job_id}: {described}")
                continue
            job, status = jobs[job_id], queries.status(described, self._client.guesses)
            job.state, job.reason = state_of(status, self._meanings.get(described.state) == "finished"), status.reason
            job.exit_code, job.elapsed_s, job.pod = described.exit_code, described.run_time_s, described.pod
        detail = "" if query.runs.found else f"`runs` matches no run folder: {abbreviate(self.cluster.runs)}"
        return Listing(jobs=list(jobs.values()), problem=next(iter(problems), ""), detail=detail)

    def _read_states_from_list(self, jobs: Sequence[Job]) -> None:
        """Set the jobs' states from one list call.

        The list's format is undocumented, so a line counts only if it names exactly one state, and a live one.
        """
        lines = queries.listed(self._client)
        for job in jobs:
            said = {self._meanings.get(word.lower()) for word in lines.get(job.job_id, ())} - {None}
            for state in LIVE:
                if said == {state}:
                    job.state = state

    def fetch_log(self, job: Job) -> Log:
        described = queries.Described(job.job_id, job.state, pod=job.pod)
        try:
            return parse_timestamped_log(queries.logs(self._client, described, LOG_LINES), whole=False)
        except Unreachable:
            if job.ended:
                return Log("", None, False)  # The log was deleted with the pod.
            raise

    def _command_line(self, *arguments: str) -> str:
        return shlex.join([*(self.cluster.client.cml or ["cml"]), "custom_train", *arguments])

    def cancel(self, jobs: Sequence[Job]) -> list[str]:
        return [self._command_line("kill", job.job_id) for job in jobs]

    def inspect(self, job: Job) -> str:
        return self._command_line("describe", job.job_id)

    def show_log(self, job: Job) -> str:
        return self._command_line("logs", job.job_id, "--pod_name", job.pod, "--lines", "100") if job.pod else ""


def _from_ledger(attempt: Attempt) -> Job:
    submitted = files.seconds(attempt.opened.at)
    job = Job(job_id=attempt.job_id, name=attempt.opened.job_name, state="unknown", submitted_unix=submitted)
    if closed := attempt.closed:
        job.state, job.reason, job.exit_code = _CAUSES.get(closed.cause, "failed"), closed.reason, closed.exit_code
        job.ended_unix = files.seconds(closed.at)
    return job


SOURCE = CloudMLSource
