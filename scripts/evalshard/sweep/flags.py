"""Flags jobs by their state, their tags and their restart chain.

A restart chain is the jobs that share a name, and each job in it is a link.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from evalshard.support import files
from evalshard.sweep.gather import ClusterState
from evalshard.sweep.model import LIVE, Job
from evalshard.sweep.settings import OTHER, JobType, Settings, Tag

# A job submitted this long after the previous link ended starts afresh, and inherits no signals.
CHAIN_GAP_S = 86400
# A successor may start this long before its predecessor's recorded end, while that one is cleaned up.
SUCCESSOR_OVERLAP_S = 5
FAILURES = ("failed", "timeout", "preempted", "vanished")


def flag_jobs(found: ClusterState, settings: Settings) -> None:
    """Set the flags and the successors of one cluster's jobs."""
    jobs = found.fresh
    listed = {job.job_id for job in jobs}
    for chain in _chains(found.jobs + found.earlier, settings):
        _link_chain(chain, listed, settings)
    _link_dependents(found.jobs)
    for job in jobs:
        _flag_by_state(job, settings.types[job.type])
    _flag_over_cap(found, settings)
    for job in found.jobs:
        _apply_tags(job, settings)


def _chains(jobs: Iterable[Job], settings: Settings) -> list[list[Job]]:
    """Group jobs into restart chains, oldest first.

    Each index of an array is its own chain, since elements run side by side.
    """
    suffix, chains = re.compile(settings.link_suffix), defaultdict(list)
    for job in jobs:
        if not job.ours:
            chains[suffix.sub("", job.name), job.job_id.partition("_")[2]].append(job)
    return [
        sorted(chain, key=lambda job: (job.submitted_unix, len(job.job_id), job.job_id))
        for chain in chains.values()
        if len(chain) > 1
    ]


def _can_take_over(later: Job, job: Job) -> bool:
    if later.state == "queued":
        return "stuck" not in later.details
    ran = later.state == "running" or (later.ended and later.state != "cancelled")
    return ran and later.started_unix >= job.ended_unix - SUCCESSOR_OVERLAP_S


def _link_chain(chain: list[Job], listed: set[str], settings: Settings) -> None:
    """Set each link's successor, and pass signals on to live links that have none yet."""
    # A link succeeds at most one earlier link, so that one retry does not hide ten parallel failures.
    waiting: list[Job] = []
    signal_source: Job | None = None
    for job in chain:
        if waiting and _can_take_over(job, waiting[-1]):
            before = waiting.pop()
            before.successor = job.job_id
        if job.ended and job.state != "cancelled":
            waiting.append(job)
        if signal_source and signal_source.ended and job.submitted_unix - signal_source.ended_unix > CHAIN_GAP_S:
            signal_source = None
        kind, own = settings.types[job.type], _has_signals(job)
        if signal_source and job.job_id in listed and job.state in LIVE and kind.rules:
            _inherit_signals(job, signal_source, kind)
        if own:
            signal_source = job


def _has_signals(job: Job) -> bool:
    """Whether the job logged progress itself.

    A bar at step 0 does not count: a link shows that while it loads a checkpoint.
    """
    return not job.signals_from and any(value for key, value in job.signals.items() if key != "total")


def _inherit_signals(job: Job, signal_source: Job, kind: JobType) -> None:
    if not any(name in job.signals for name in kind.signals):
        own = job.signals if job.signals.get("done") else {}
        job.signals, job.signals_from = signal_source.signals | own, signal_source.job_id
        if job.state == "running" or signal_source.ended:
            for flag in kind.rules.keys() & signal_source.details.keys():
                job.flag(flag, f"{signal_source.details[flag]}, in {signal_source.job_id}")
    done, total = signal_source.signals.get("done"), signal_source.signals.get("total")
    # Trust a full bar only if a signal was logged too. Otherwise it may belong to an evaluation before training.
    trained = any(name in signal_source.signals for name in kind.signals)
    if job.state == "queued" and trained and isinstance(done, int) and isinstance(total, int) and done >= total > 0:
        job.flag("queued_past_end", f"{signal_source.job_id} already reached {kind.counts} {done:,} of {total:,}")


def _link_dependents(jobs: list[Job]) -> None:
    """Make a job the successor of any ended job of the same type that it waits for, whatever their names."""
    by_id = {job.job_id: job for job in jobs}
    for later in jobs:
        for job in filter(None, map(by_id.get, later.waits_for)):
            if job.ended and not job.successor and job.type == later.type and _can_take_over(later, job):
                job.successor = later.job_id


def _flag_by_state(job: Job, kind: JobType) -> None:
    if job.state == "unknown":
        job.flag("unknown", job.reason or "its state is not known")
    elif job.state in FAILURES:
        _flag_failure(job, kind)
    elif job.ours:
        return  # Its rows say whether it is stalled, and whether it has scores.
    elif job.state == "running" and kind.silence_s:
        _flag_running(job, kind)
    elif job.state == "completed":
        _flag_completed(job, kind)


def _flag_failure(job: Job, kind: JobType) -> None:
    # A successor excuses a timeout or a preemption, but not a crash. It excuses any end of evalshard's own jobs, which
    # are sent again only after a fault of the infrastructure.
    if job.successor and (job.ours or job.state in ("timeout", "preempted")):
        return
    elapsed = files.duration(job.elapsed_s or 0)
    code = f", exit {job.exit_code}" if job.exit_code and "exit code" not in job.reason else ""
    job.flag(job.state, f"{job.reason or job.state}{code}, after {elapsed}")
    if job.state == "failed" and job.elapsed_s is not None and job.elapsed_s < kind.quick_failure_s:
        job.flag("failed_at_once", f"failed after {elapsed}")


def _flag_running(job: Job, kind: JobType) -> None:
    if job.silent_s is not None:
        if job.silent_s > kind.silence_s:
            silent, usual = files.duration(job.silent_s), files.duration(kind.silence_s)
            job.flag("stalled", f"no output for {silent}, and its type's limit is {usual}")
    # A job of no known type may be an interactive one, which has no log.
    elif job.type != OTHER and "log_unread" not in job.details and job.elapsed_s and job.elapsed_s > kind.silence_s:
        elapsed = files.duration(job.elapsed_s)
        job.flag("no_log", f"has run for {elapsed}, and no log was found; give the cluster a pattern under `logs`")


def _flag_completed(job: Job, kind: JobType) -> None:
    scored = isinstance(job.signals.get(kind.score), int | float)
    if kind.score and not scored and not kind.results and "log_unread" not in job.details:
        job.flag("no_score", "its log shows none" if job.read_unix else "no log was found")
    if job.successor and job.signals.get("done") != job.signals.get("total"):
        # The link handed unfinished work to its successor, so no next step is due yet.
        job.unflag("next_step")
        job.next_step = None


def _flag_over_cap(found: ClusterState, settings: Settings) -> None:
    for name, cap in settings.clusters[found.name].caps.items():
        running = [job for job in found.jobs if job.type == name and job.state == "running"]
        running = [job for job in running if not any("over_cap" in tag.exempt for tag in _tags(job, settings))]
        running.sort(key=lambda job: (*_cancel_priority(job, settings), job.started_unix, job.submitted_unix))
        for job in running[cap:]:
            job.flag("over_cap", f"{len(running):,} {name} jobs are running, and the cap is {cap:,}")


def _cancel_priority(job: Job, settings: Settings) -> tuple[bool, bool]:
    """Whether the job is stalled, and whether it breaks a rule of its type. Such jobs are the first to give way."""
    excused = {flag for tag in _tags(job, settings) for flag in (*tag.exempt, *tag.observe)}
    flags = job.details.keys() - excused
    return "stalled" in flags, not flags.isdisjoint(settings.types[job.type].rules)


def _tags(job: Job, settings: Settings) -> list[Tag]:
    return [settings.tags[name] for name in job.tags if name in settings.tags]


def observed_flags(job: Job, settings: Settings) -> set[str]:
    """The job's flags that its tags mark as needing no action."""
    return {flag for tag in _tags(job, settings) for flag in tag.observe if flag in job.details}


def _apply_tags(job: Job, settings: Settings) -> None:
    for tag in _tags(job, settings):
        for flag in tag.exempt:
            job.unflag(flag)
        if tag.closer_look:
            job.flag("closer_look", f"tagged {', '.join(job.tags)}")
    if job.tags and observed_flags(job, settings):
        job.flag("observation", f"tagged {', '.join(job.tags)}")
