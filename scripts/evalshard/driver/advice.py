"""Commands for the user to paste: to resume a run, retry or redo its rows, or reuse them in a new run."""

import re
import shlex
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import count

from evalshard.driver.command_line import with_config
from evalshard.driver.request import Request
from evalshard.state.run import Run

MOST_IDS = 10


def command_line(request: Request, **config: object) -> str:
    """The `snakemake` command of this request, with the keys in `config` set."""
    return shlex.join(["snakemake", *with_config(request.options, config)])


def successor(run: Run, request: Request, **config: str) -> str:
    """The command for a new run beside this one that takes over its passed rows."""
    root = run.layout.root
    stem, _, number = root.name.rpartition("-")
    if not (run.plan.reuse and stem and number.isdecimal()):
        stem = root.name
    fresh = next(path for each in count(2) if not (path := root.with_name(f"{stem}-{each}")).exists())
    # Overwrite any earlier reuse_reason, since it explained an earlier change.
    why = {"reuse_reason": ""} if request.config.reuse_reason else {}
    return command_line(request, manifest=request.config.manifest, run_root=fresh, reuse=root, **why | config)


def after_failure(run: Run, request: Request, row_ids: Sequence[str]) -> Iterator[str]:
    """Say how to read a failed row's log and run the row again, since a resume alone does not."""
    elsewhere = any(word == "-d" or word.startswith("--directory") for word in request.options)
    root = str(run.layout.root.absolute() if elsewhere else run.layout.root)
    yield f"To read a log:\n  {shlex.join(['evalshard', 'logs', root, row_ids[0]])}"
    code = "their frozen code" if run.plan.code.snapshot_sha256 else "today's code"
    retry = shlex.join(["evalshard", "retry", root, "--reason", "WHY"])
    yield f"To run the failed rows again, with {code}:\n  {retry} && {command_line(request)}"
    if run.plan.code.snapshot_sha256 and not run.plan.stage:
        if run.plan.is_native:
            yield f"To run them with today's code:\n  {redo(run, request, row_ids)}"
        else:
            fixed = successor(run, request, reuse_reason="WHY")
            yield f"To run them with fixed code, if the fix cannot change the rows that passed:\n  {fixed}"


def after_changes(run: Run, request: Request, row_ids: Collection[str]) -> str:
    """Say how to bring these out-of-date rows up to date."""
    if not run.plan.is_native:
        return (
            f"To run the out-of-date rows again, in a new run that takes over the others:\n  {successor(run, request)}"
        )
    return f"To run the out-of-date rows again, with today's code:\n  {redo(run, request, row_ids)}"


def can_redo(run: Run, request: Request) -> bool:
    """Whether `redo` is a way on that the command has not taken already."""
    return run.plan.is_native and not (run.plan.stage or request.config.redo)


def after_code_change(request: Request) -> str:
    """Say how to apply a fix to a finished run, since editing the code runs no row again."""
    command = command_line(request, redo="*", redo_reason="WHY")
    return f"To run rows again with today's code (* is every row; give IDs or globs for fewer):\n  {command}"


def redo(run: Run, request: Request, row_ids: Collection[str]) -> str:
    return command_line(request, redo=",".join(_globs(row_ids, run.rows)), redo_reason="WHY")


def _globs(row_ids: Collection[str], among: Collection[str]) -> list[str]:
    """Patterns that match just these rows. Many rows are named by the starts of their IDs that no other row has."""
    if len(row_ids) <= MOST_IDS:
        return list(row_ids)
    others = sorted({*among} - {*row_ids})

    def is_free(start: str) -> bool:
        at = bisect_left(others, start)
        return at == len(others) or not others[at].startswith(start)

    named = (next((f"{start}*" for start in _starts(each) if is_free(start)), each) for each in row_ids)
    return list(dict.fromkeys(named))


def _starts(row_id: str) -> list[str]:
    return [row_id[: match.end()] for match in re.finditer(r"^|[-_.]|\D(?=\d)", row_id)]


def after_deletion(run: Run) -> str:
    """The message for a run folder that has vanished.

    It lists the live jobs, because without the ledger no command can find or stop them.
    """
    live = [each for each in run.history.all_attempts() if each.closed is None]
    jobs = "".join(f"\n  pool {each.opened.pool}: {each.job_id or each.opened.job_name}" for each in live)
    return (
        f"{run.layout.root} was deleted or moved while it ran. Put it back and run the same command. "
        f"Or, to start afresh, end its jobs and remove what is left of it.{jobs}"
    )
