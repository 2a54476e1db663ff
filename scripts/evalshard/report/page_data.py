"""Builds the data from which the scripts in web/ draw the page. `evalshard view` sends the same parts as a run goes."""

import shlex
from collections.abc import Collection
from functools import cache
from itertools import islice
from typing import Any

from evalshard.decide.trial import trial_of
from evalshard.evidence.collect import Collected
from evalshard.manifest.rows import Row
from evalshard.report import decision_notes, row_details, samples, score_data, summary
from evalshard.report.causes import Cause
from evalshard.report.columns import coded
from evalshard.report.speed import speed
from evalshard.report.timeline import Span, Timeline, timeline
from evalshard.scores.grid import Grid
from evalshard.scores.sheet import axes_of
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.errors import count, plain

# Times are stored as whole ticks. This many make a second.
TICKS = 10_000
MAX_NOTES, MAX_CAUSES, MAX_NAMED_ROWS = 100, 100, 10
# In a command, these control characters stand for the values of the first axes. web/row_view.js fills them in.
_AXIS_MARKS = [chr(code) for code in range(0x0E, 0x20)]


def build(collected: Collected, grid: Grid, failures: list[Cause]) -> dict[str, Any]:
    run, collection, times = collected.run, collected.collection, timeline(collected)
    began = min((each.start for each in times.waits), default=0)
    decided, status = list(decision_notes.sentences(collected)), summary.baseline_status(collection)
    notes = [note for note in summary.notes(collected, MAX_NOTES) if note not in decided]
    return {
        "head": head(run, collection.verdict, summary.headline(collection), status, notes),
        "decision": _decision(run, decided) if decided else None,
        "scores": score_data.build(grid, {row_id: place for place, row_id in enumerate(run.all_rows)}),
        "failures": causes(failures),
        "rows": named_rows(run.all_rows.values()) | _ended_rows(collected, times, failures, began),
        "time": _time(collected, times, began) if times.rows or times.waits else None,
        "identities": identities(run),
    }


def _decision(run: Run, sentences: list[str]) -> dict[str, Any]:
    # Imported here, since they load numpy.
    from evalshard.report.decision_chart import chart
    from evalshard.scores.decision_evidence import Assessor

    trial = trial_of(run)
    return {"sentences": sentences, "chart": trial and chart(Assessor(run, trial).assess())}


def head(run: Run, state: str, headline: str, status: str, notes: list[str]) -> dict[str, Any]:
    return {
        "run": run.plan.run_id,
        "state": state,
        "headline": headline,
        "status": status,
        "stage": summary.engineering_check(run.plan),
        "notes": notes,
    }


def identities(run: Run) -> list[tuple[str, str]]:
    return [("Run", f"{run.plan.run_uid}, planned {run.plan.created_at}"), *summary.identities(run).items()]


def causes(failures: list[Cause]) -> dict[str, Any]:
    shown = [
        {
            "number": cause.number,
            "outcome": cause.outcome,
            "words": cause.words,
            "class": cause.failure_class,
            "error": ": ".join(filter(None, [cause.detail, cause.error])),
            "excerpt": cause.excerpt,
            "excerpt_of": cause.excerpt_of,
            "count": len(cause.errors),
            "rows": list(islice(cause.errors, MAX_NAMED_ROWS)),
        }
        for cause in failures[:MAX_CAUSES]
    ]
    return {"causes": shown, "more": len(failures) - len(shown)}


def failure_note(cause: Cause, row_id: str) -> str:
    return ": ".join(filter(None, [cause.words, cause.detail, cause.errors[row_id]]))


def named_rows(rows: Collection[Row]) -> dict[str, Any]:
    """The columns that never change."""
    return {
        "id": [row.id for row in rows],
        "axes": [(axis, coded(row.axes.get(axis, "") for row in rows)) for axis in axes_of(rows)],
    }


def _ended_rows(collected: Collected, times: Timeline, failures: list[Cause], began: float) -> dict[str, Any]:
    run, rows, results = collected.run, collected.run.all_rows, collected.results
    notes, numbers = summary.row_notes(collected), {}
    for cause in failures:
        for row_id in cause.errors:
            notes[row_id] = f"{notes.get(row_id, '')} {failure_note(cause, row_id)}".strip()
            numbers[row_id] = cause.number
    for problem in collected.collection.problems:
        notes |= dict.fromkeys(problem.row_ids, summary.describe(problem))
    folder_of = cache(lambda attempt: run.layout.relative(run.layout.attempt_rows(*attempt.key)))

    def last_attempt(row_id: str) -> tuple[str, int, str] | None:
        """Its pool, its number among the row's own attempts, and the folder of its rows."""
        if not (attempt := summary.attempt_of(run, row_id)):
            return None
        return attempt.opened.labels["pool"], _own_number(run, row_id, attempt), folder_of(attempt)

    spans, files_of = [times.rows.get(row_id) for row_id in rows], cache(samples.files_of)
    return {
        "state": coded(collected.states[row_id] for row_id in rows),
        "note": coded(notes.get(row_id, "") for row_id in rows),
        "cause": coded(map(numbers.get, rows)),
        "attempt": coded(map(last_attempt, rows)),
        "command": coded(_commands(run)),
        "files": coded(
            files_of(*row_details.recorded_names(results[each])) if each in results else () for each in rows
        ),
        "start": [span and round((span[0] - began) * TICKS) for span in spans],
        "length": [span and round((span[1] - span[0]) * TICKS) for span in spans],
    }


def _own_number(run: Run, row_id: str, attempt: Attempt) -> int:
    attempts = run.history.attempts_of.get(row_id, [])
    return attempts.index(attempt) + 1 if attempt in attempts else 1


def _commands(run: Run) -> list[str]:
    """Each row's command with marks for its axis values, so that the rows of a matrix share one text."""
    rows, quote = run.all_rows.values(), cache(shlex.quote)
    marks = dict(zip(axes_of(rows), _AXIS_MARKS, strict=False))
    # Mask first, since a mark could split a credential.
    commands = run.masked("\0".join([" ".join(map(quote, row.command)) for row in rows])).split("\0")
    found = []
    for row, command in zip(rows, map(plain, commands), strict=True):
        for axis, value in row.axes.items():
            if value and axis in marks and value.isprintable():
                command = command.replace(value, marks[axis])
        found.append(command)
    return found


def _span(span: Span, began: float) -> list[object]:
    start, length = round((span.start - began) * TICKS), round((span.end - span.start) * TICKS)
    return [span.name, "{}.{}".format(*span.attempt.key), span.attempt.opened.labels["pool"], start, length]


def _time(collected: Collected, times: Timeline, began: float) -> dict[str, Any]:
    parallel, found = collected.collection.parallel, speed(collected)
    best_s = min(times.best_s, found.working_s)
    best = f"best possible {parallel.summed_s / best_s:.2f}×, set by {times.bottleneck}" if best_s > 0 else ""
    work = ", ".join(filter(None, [f"for {files.duration(parallel.summed_s)} of work", found.pause]))
    overlap = "" if parallel.proven else "no independent rows overlapped"
    retries = f"in {count(parallel.retries, 'job')}; {count(parallel.preemptions, 'preemption')}"
    return {
        "figures": [
            ("Time taken", files.duration(found.working_s), work),
            ("Speedup", f"{found.speedup:.2f}×", best),
            ("Most rows at once", f"{parallel.peak_concurrency:,}", overlap),
            ("Queue wait", files.duration(parallel.queue_wait_s), f"summed over {count(len(times.waits), 'job')}"),
            ("Rows retried", f"{found.retried_rows:,}", retries),
            ("CPU hours", f"{times.hours['CPU']:,.4f}", "as requested, failed attempts included"),
            ("GPU hours", f"{times.hours['GPU']:,.4f}", ""),
        ],
        "ticks": TICKS,
        "waits": [_span(each, began) for each in times.waits],
        "loads": [_span(each, began) for each in times.loads],
        "discarded": [_span(each, began) for each in times.discarded],
        "critical": times.critical,
    }
