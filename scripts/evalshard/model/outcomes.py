"""How a row or a run can end, and the stored result of one row."""

from typing import Literal

from msgspec import Struct

Outcome = Literal["passed", "failed", "blocked", "skipped"]
FailureClass = Literal[
    "", "preemption", "infrastructure", "provider_outage", "quota_exhausted", "harness", "timeout", "agent_behavior"
]
Verdict = Literal["passed", "failed", "incomplete", "rejected"]


class OutcomeOverride(Struct, frozen=True, kw_only=True):
    """An outcome other than passed, as the ledger holds it. It overrides what the worker saw."""

    row_ids: tuple[str, ...]
    outcome: Outcome
    failure_class: FailureClass = ""
    blocker_category: str = ""
    detail: str = ""
    original_class: str = ""


class RowResult(Struct, frozen=True, kw_only=True, gc=False):
    """row_result.json. A row that never ended by itself has no times and no exit code."""

    row_id: str
    shard_id: str
    attempt: int
    outcome: Outcome
    failure_class: FailureClass
    exit_code: int | None
    detail: str = ""
    blocker_category: str = ""
    original_class: str = ""
    command: tuple[str, ...]
    resolved_command: tuple[str, ...] = ()
    started_at: str | None = None
    finished_at: str | None = None
    duration_s: float = 0
    host: str = ""
    reused_from: str = ""
    artifacts: dict[str, str] = {}


def failed(row_id: str, failure_class: FailureClass, detail: str) -> OutcomeOverride:
    return OutcomeOverride(row_ids=(row_id,), outcome="failed", failure_class=failure_class, detail=detail)
