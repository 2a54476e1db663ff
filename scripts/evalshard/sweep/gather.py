"""Everything that is asked of one cluster: its jobs, their logs, its disks and checkouts."""

import glob
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from evalshard.backends.base import Unreachable
from evalshard.errors import Refusal, explain
from evalshard.sweep import hosts, housekeeping, ours, results
from evalshard.sweep.hosts import Answer, Deadline, Question
from evalshard.sweep.logtext import Reader
from evalshard.sweep.model import ClusterReport, Job, Listing, Memory
from evalshard.sweep.settings import EVAL, PLACEHOLDER, Cluster, Settings, argv
from evalshard.sweep.sources import source_of
from evalshard.sweep.sources.base import Query, Source

# Accounting learns of an end late, and clocks differ. What was already reported is not reported again.
OVERLAP_S = 600
LOGS_AT_ONCE = 8
PUT_OFF = "its turn did not come, within the time limit or `most_logs`"


class Wanted(NamedTuple):
    """A result that a tracker waits for."""

    job_id: str
    result_path: str
    # Where a relative path starts, if the cluster's files are on this machine.
    local_folder: str


@dataclass
class Gathered:
    name: str
    source: Source[Any]
    report: ClusterReport
    # What this sweep lists, and ended jobs that it does not.
    jobs: list[Job] = field(default_factory=list)
    earlier: list[Job] = field(default_factory=list)
    # Listed only because something was left open, so the rest has been said before.
    repeated: set[str] = field(default_factory=set)
    # For the tracker: the probe's answer for a job ID and a result path.
    results: dict[tuple[str, str], Answer | None] = field(default_factory=dict)


def open_flags(job: Job) -> list[str]:
    """A job with any of these is listed again by the next sweep."""
    return ["next_step"] * ("next_step" in job.details) + ["log_unread"] * (job.details.get("log_unread") == PUT_OFF)


def fill(template: str, job: Job, quote: Callable[[str], str] = str) -> str:
    return PLACEHOLDER.sub(lambda match: quote(getattr(job, match[1])), template)


def path_of(template: str, job: Job) -> str:
    """From the job's working directory, unless the template itself is absolute."""
    path = fill(template, job)
    absolute = template.startswith(("/", "~", "{workdir}"))
    return path if absolute or not template or not job.workdir else f"{job.workdir}/{path}"


class Gatherer:
    def __init__(
        self, name: str, settings: Settings, memory: Memory, relist_unix: float, wanted: list[Wanted], base: Path
    ) -> None:
        """Jobs that ended after `relist_unix` are listed even if they were before. `base` anchors `runs`."""
        self.name, self.settings, self.memory, self.wanted = name, settings, memory, wanted
        self.cluster: Cluster = settings.clusters[name]
        self.relist_unix = relist_unix
        self.since_unix = min(memory.since_unix, relist_unix)
        self.source = source_of(self.cluster)
        self.runs = ours.Runs(base, self.cluster.runs)
        self._asked: list[tuple[Question, Callable[[Answer | None], None]]] = []

    def unknown(self, why: str) -> Gathered:
        """Jobs that were live are still shown, as what they now are: unknown."""
        found = self._blank()
        found.report.state, found.report.detail = "unknown", why
        for job in self.memory.jobs:
            if not job.ended:
                lost = Job(job_id=job.job_id, name=job.name, state="unknown", reason=f"last seen {job.state}")
                lost.cluster, lost.type = self.name, self._type(job)
                found.jobs.append(lost)
        return found

    def _blank(self) -> Gathered:
        since = datetime.fromtimestamp(self.since_unix, UTC).isoformat(timespec="milliseconds")
        report = ClusterReport(backend=self.cluster.backend, state="ok", paused=self.cluster.paused, since=since)
        return Gathered(self.name, self.source, report)

    def gather(self) -> Gathered:
        if self.cluster.paused:
            return self.unknown("paused in the clusters file")
        deadline = Deadline(self.cluster.timeout_s)
        job_ids = {job.job_id for job in self.memory.jobs if not job.ended} | {each.job_id for each in self.wanted}
        try:
            listing = self.source.list_jobs(Query(deadline, self.since_unix - OVERLAP_S, job_ids, self.runs))
        except (Unreachable, Refusal, OSError) as error:
            return self.unknown(explain(error))
        found = self._blank()
        self._sort(listing, found)
        unread = [job for job in found.jobs if self._needs_log(job, found)]
        unread = self._fetch_logs(unread, deadline)
        self._prepare(found, unread)
        problem = self._ask(deadline)
        self.runs.describe(found.jobs, self.settings.types[EVAL])
        report = found.report
        report.host = self.source.host
        report.state = "unknown" if listing.problem or problem else "ok"
        report.detail = "; ".join(dict.fromkeys(filter(None, [listing.problem, problem, listing.detail])))
        report.drained = report.state == "ok" and all(job.ended for job in found.jobs)
        return found

    def _type(self, job: Job) -> str:
        return EVAL if ours.NAME.match(job.name) else self.settings.type_of(job.name)

    def _sort(self, listing: Listing, found: Gathered) -> None:
        """Tell what is news from what earlier sweeps have seen."""
        remembered = {job.job_id: job for job in self.memory.jobs}
        for job in listing.jobs:
            before = remembered.pop(job.job_id, None)
            job.tags = self.settings.tags_of((job.name, *job.tags))
            if before and before.name == job.name:
                job.log, job.waits_for = job.log or before.log, job.waits_for or before.waits_for
                job.tags, job.read_unix = job.tags or before.tags, before.read_unix
            # An ID can come round again, and a job can be requeued after its end.
            seen = before and before.state == job.state and before.submitted_unix == job.submitted_unix
            if not job.ended or job.ended_unix >= self.relist_unix:
                found.jobs.append(job)
            elif before and seen:
                self._carry(before, found)
            elif before or not job.ended_unix or job.ended_unix >= self.since_unix - OVERLAP_S:
                found.jobs.append(job)
            else:
                found.earlier.append(job)
        for job in remembered.values():
            if job.ended:
                self._carry(job, found)
                continue
            gone = msgspec.structs.replace(job, flags=[], details={}, silent_s=None, pod="")
            if listing.problem:
                gone.state, gone.reason = "unknown", f"last seen {job.state}"
            else:
                gone.state, gone.reason, gone.ended_unix = "vanished", f"last seen {job.state}", time.time()
            found.jobs.append(gone)
        for job in found.jobs + found.earlier:
            job.cluster, job.type, job.ours = self.name, self._type(job), bool(ours.NAME.match(job.name))

    def _carry(self, job: Job, found: Gathered) -> None:
        still_open = open_flags(job)
        if not still_open and job.ended_unix < self.relist_unix:
            found.earlier.append(job)
            return
        # A copy, so that the memory stays as it was if this cluster turns out unknown.
        job = msgspec.structs.replace(job, flags=list(job.flags), details=dict(job.details))
        found.jobs.append(job)
        if still_open == ["next_step"] and job.ended_unix < self.relist_unix:
            found.repeated.add(job.job_id)
        for flag in still_open:
            job.unflag(flag)

    def _needs_log(self, job: Job, found: Gathered) -> bool:
        if job.job_id in found.repeated or job.state in ("queued", "unknown"):
            return False
        return not job.ours or job.state == "failed" or (bool(job.pod) and not job.ended)

    def _fetch_logs(self, jobs: list[Job], deadline: Deadline) -> list[Job]:
        """Ask the scheduler for the logs that only it has, and return the jobs that still lack one."""
        readers = {name: Reader(kind) for name, kind in msgspec.to_builtins(self.settings.types).items()}
        # Failures first; then whichever has waited longest, so that over several sweeps each gets its turn.
        with_pods = sorted((job for job in jobs if job.pod), key=lambda job: (job.state != "failed", job.read_unix))
        pending, until = iter(with_pods[: self.source.most_logs]), Deadline(deadline.left_s * 0.7)
        answers: dict[str, Answer] = {}

        def work() -> None:
            for job in pending:
                try:
                    log = self.source.fetch_log(job)
                except (Unreachable, Refusal) as error:
                    answers[job.job_id] = {"error": str(error)}
                    continue
                answer = readers[job.type].read([log.text], log.whole)
                answer |= readers[job.type].cause(log.text) if job.state == "failed" else {}
                silent_s = max(0, time.time() - log.last_unix) if log.last_unix else None if log.text else job.elapsed_s
                answers[job.job_id] = answer | {"silent_s": silent_s}

        threads = [threading.Thread(target=work, daemon=True) for _ in with_pods[:LOGS_AT_ONCE]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(until.left_s)
        settled = dict(answers)
        for job in with_pods:
            _take_log(job, settled.get(job.job_id))
        return [job for job in jobs if not job.pod or "log_unread" in job.details]

    def _prepare(self, found: Gathered, unread: Sequence[Job]) -> None:
        """Questions are answered in order, so the few go before the many."""
        self._asked += housekeeping.questions(self.cluster, found.report)
        known = {job.job_id: job for job in found.earlier + found.jobs}
        for job_id, result_path, local_folder in self.wanted:
            if (job := known.get(job_id)) and job.state == "completed":
                folder = "" if result_path.startswith("~") else job.workdir if self.cluster.ssh else local_folder
                take = partial(found.results.__setitem__, (job_id, result_path))
                self._asked.append((("results", {"path": os.path.join(folder, result_path)}), take))
        for job in unread:
            places = [[job.log]] if job.log else []
            places += [_place(pattern, job) for pattern in self.cluster.logs + self.source.default_logs]
            if places:
                question = {"kind": job.type, "places": places, "failed": job.state == "failed"}
                self._asked.append((("log", question), partial(_take_log, job)))
        for job in found.jobs:
            kind = self.settings.types[job.type]
            if job.state != "completed" or job.ours:
                continue
            if kind.results and job.job_id not in found.repeated:
                self._asked.append((("results", {"path": path_of(kind.results, job)}), partial(_take_score, job)))
            if kind.next:
                steps = [
                    {
                        "check": [fill(word, job) for word in argv(step.check)],
                        "exists": path_of(step.exists, job),
                        "folder": path_of(step.folder, job),
                        "cwd": job.workdir,
                    }
                    for step in kind.next
                ]
                self._asked.append((("steps", {"steps": steps}), partial(_take_step, job)))

    def _ask(self, deadline: Deadline) -> str:
        """Put the questions to the first host that answers, and return the problem if none does."""
        questions, problem = [question for question, _ in self._asked], ""
        answers: list[Answer | None] = [None] * len(questions)
        for host in dict.fromkeys([self.source.host, *self.cluster.ssh]) if questions else ():
            try:
                answers = hosts.ask(self.settings, self.cluster, host, questions, deadline.left_s)
            except Unreachable as error:
                problem = problem or str(error)
            else:
                self.source.host, problem = host, ""
                break
        for (_, take), answer in zip(self._asked, answers, strict=True):
            take(answer)
        return problem


def _place(pattern: str, job: Job) -> list[str]:
    if "*" not in pattern:
        return [path_of(pattern, job)]
    folder, name = os.path.split(pattern)
    return [path_of(folder or ".", job), fill(name, job, glob.escape)]


def _take_log(job: Job, answer: Answer | None) -> None:
    if answer is None or "error" in answer:
        job.flag("log_unread", answer["error"] if answer else PUT_OFF)
    elif answer:
        job.unflag("log_unread")
        job.log, job.read_unix = answer.get("path", ""), time.time()
        job.signals = job.signals if job.ours else answer.get("signals", {})
        job.exception, job.traceback = answer.get("exception", ""), answer.get("traceback", "")
        if job.state == "running" and answer["silent_s"] is not None:
            # A log that an earlier link left is older than the job.
            job.silent_s = round(min(answer["silent_s"], float("inf") if job.elapsed_s is None else job.elapsed_s), 1)
        for flag, detail in answer.get("flags", {}).items():
            job.flag(flag, detail)


def _take_score(job: Job, answer: Answer | None) -> None:
    if answer is None:
        job.flag("log_unread", PUT_OFF)
        return
    try:
        score = results.scores_in(answer)[0]
    except Refusal as error:
        job.flag("no_score", str(error))
    else:
        job.signals = job.signals | {"score": score.value, "metric": f"{score.task} {score.metric}".strip()}


def _take_step(job: Job, answer: Answer | None) -> None:
    if answer is None or "error" in answer:
        answer = {"index": 0, "why": f"it could not be checked: {answer['error'] if answer else 'no answer in time'}"}
    job.next_step = answer.get("index")
    if answer:
        job.flag("next_step", answer["why"])
