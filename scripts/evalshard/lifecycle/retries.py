"""Decides whether a failed row runs again by itself, and after what pause."""

import re

from evalshard.state.history import MORE_MEMORY, Attempt
from evalshard.state.run import Run
from evalshard.worker.last_error import OUT_OF_MEMORY
from evalshard.worker.outcomes import KILLED_DETAIL

# Unless a row's `retries` names them, these failure classes share the automatic retries.
OF_A_LOST_JOB = ("preemption", "infrastructure")
# What a row's attempt counts against, once, if its shared job was lost before any row had started.
UNSTARTED = "unstarted"
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 300
# How the worker, Kubernetes and SLURM say it. SLURM may cut its word short.
_OUT_OF_MEMORY = re.compile(rf"{OUT_OF_MEMORY}|OOMKilled|OUT_OF_ME|[Ee]xceeded (job |step )?memory limit|oom.kill")


def grounds(run: Run, row_id: str, failure_class: str, detail: str, automatic: int) -> str:
    """What the row's next attempt would count against: a failure class or MORE_MEMORY. Empty if it gets none."""
    row, used = run.rows[row_id], run.history.retries_used.get(row_id, [])
    is_out_of_memory = ran_out_of_memory(failure_class, detail)
    # Many machines do not say why they sent SIGKILL, so that too earns the next `mem_mb`.
    if (is_out_of_memory or KILLED_DETAIL in detail) and run.history.memory_steps[row_id] < len(row.more_mem_mb):
        return MORE_MEMORY
    if is_out_of_memory:
        return ""
    if failure_class in row.retries:
        return failure_class if used.count(failure_class) < row.retries[failure_class] else ""
    shared = sum(each in OF_A_LOST_JOB and each not in row.retries for each in used)
    return failure_class if failure_class in OF_A_LOST_JOB and shared < automatic else ""


def is_spared(run: Run, row_id: str, failure_class: str, detail: str) -> bool:
    """Whether the row keeps its retries after its shared job was lost with no row started, as while a model loads."""
    is_first_time = UNSTARTED not in run.history.retries_used.get(row_id, [])
    return is_first_time and failure_class in OF_A_LOST_JOB and not ran_out_of_memory(failure_class, detail)


def ran_out_of_memory(failure_class: str, detail: str) -> bool:
    return failure_class == "infrastructure" and bool(_OUT_OF_MEMORY.search(detail))


def with_hint(failure_class: str, detail: str) -> str:
    """The detail of a final failure, with what to do if memory ran out."""
    if ran_out_of_memory(failure_class, detail) and "`mem_mb`" not in detail:
        return f"{detail}; give it more memory with `mem_mb`"
    return detail


def pauses_s(run: Run, attempt: Attempt) -> dict[str, float]:
    """How long rows wait before their next attempt. The pause doubles with each retry that `retries` grants."""
    grounds = attempt.closed.retry_grounds if attempt.closed else {}
    return {
        row_id: min(LONGEST_PAUSE_S, FIRST_PAUSE_S << run.history.retries_used[row_id].count(ground) - 1)
        for row_id, ground in grounds.items()
        if row_id not in attempt.superseded and ground in run.rows[row_id].retries
    }
