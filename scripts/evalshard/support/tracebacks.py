"""Finds the first real Python traceback in a log, and not a launcher's summary of it.

A sweep takes this module to login hosts, so it keeps to Python 3.8's standard library and to what is taken with it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from evalshard.worker.colours import without_colours

HEADER = "Traceback (most recent call last):"
MOST_LINES = 60
MOST_CHARACTERS = 500
# How many lines one traceback may span among other ranks' output, and how many tracebacks are tried.
_REACH, _MOST_TRIED = 2000, 50
# A status or an error number tells failures apart. Any other number, such as an address or a size, does not.
_NUMBER = re.compile(
    r"(?P<code>(?i:\b(?:http(?:/[\d.]+)?|status|code|status_code|errno|signal)|error)\W{1,4}\d{1,3}\b"
    r"|\b[45]\d\d (?=[A-Z]))|0x[0-9a-f]+|\b(?=[a-f-]*\d)[0-9a-f-]{16,}\b|\d+(?:\.\d+)?"
)
_DIGITS = re.compile(r"\d")
# The prefix that torchrun, Ray, vLLM or srun puts on a process's lines, or Python on those of an exception group.
_LABEL = re.compile(r"(?:\[\w+\]: ?|\([^()]*pid=\d+[^()]*\) | *\d+: | +\| )+(?:ERROR [^\]]*\] )?$|ERROR [^\]]*\] $")
# An exception's line must start like a class name, since other output such as `INFO: x` can land among the frames.
_EXCEPTION = re.compile(
    r"(?:(?:[\w<>]+\.)+(?:_?[A-Z]\w*|\w*error|timeout)|_?[A-Z]\w*[A-Z][a-z]\w*|Exception|Error|Failed)"
    r"(?:\(\w+\))?(?::(?: .*)?)?$"
)
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Python prints these and carries on.
_HARMLESS = re.compile(r"Exception ignored|--- Logging error ---")
# These only say that some other process failed.
_SUMMARY = re.compile(
    r"(?:[\w.]+\.)?(?:ChildFailedError|SignalException|ProcessExitedException|ProcessRaisedException|CalledProcessError"
    r"|RayTaskError|RayActorError|ActorDiedError|WorkerCrashedError|TrainingFailedError|EngineDeadError)\b"
    r"|RuntimeError: Engine core initialization failed"
)


class Traceback(NamedTuple):
    text: str
    # Its last line, such as `ValueError: bad shape`.
    exception: str

    @property
    def name(self) -> str:
        return self.exception.partition(":")[0].rpartition(".")[2]


def first_traceback(log: str, expected: Collection[str] = ()) -> Traceback | None:
    """The log's first traceback. A launcher's summary, or an exception in `expected`, is only a last resort."""
    if HEADER not in log:
        return None
    lines = without_colours(log).splitlines()
    headers = (index for index, line in enumerate(lines) if line.rstrip().endswith(HEADER))
    # Skip the header of an exception group. The tracebacks of its members follow it.
    starts = [index for index in headers if f"Exception Group {HEADER}" not in lines[index]]
    summary = None
    for start in starts[:_MOST_TRIED]:
        if start and _HARMLESS.search(lines[start - 1]):
            continue
        found = _read(_own_lines(lines[start : start + _REACH]))
        if found and not _SUMMARY.match(found.exception) and found.name not in expected:
            return found
        summary = summary or found
    return summary


def first_traceback_in(path: Path, limit: int = 1 << 19) -> Traceback | None:
    """Reads at most `limit` bytes from each end of the log."""
    try:
        with path.open("rb") as file:
            head = file.read(limit)
            rest = max(len(head), path.stat().st_size - limit)
            file.seek(rest)
            gap = b"\n" if rest > len(head) else b""
            return first_traceback((head + gap + file.read(limit)).decode(errors="replace"))
    except OSError:
        return None


def signature(exception: str) -> str:
    """The exception without its sizes and addresses, so that repeats of one failure compare equal."""
    return _NUMBER.sub(lambda match: match["code"] or "…", exception)


def _own_lines(lines: list[str]) -> Iterator[str]:
    """The lines of the process that printed the first one, without its label."""
    match = _LABEL.search(lines[0].rpartition(HEADER)[0][-200:])
    label = match[0] if match else ""
    # Match any digits in the label's timestamp, which changes. The part before it identifies the process.
    process, _, stamp = label.partition("ERROR ")
    timed = re.compile("ERROR " + _DIGITS.sub(r"\\d", re.escape(stamp.rstrip())) + " ?" if stamp else "")
    yield HEADER
    for line in lines[1:]:
        if line.startswith(process) and (own := timed.match(line, len(process))):
            yield line[own.end() :].rstrip()


def _read(lines: Iterator[str]) -> Traceback | None:
    """One traceback with those chained to it. Other output between its lines is left out."""
    kept: list[str] = []
    exception, inside = "", True
    for line in lines:
        if not line:
            continue
        if line.startswith(_CHAINED):
            kept += ["", line, ""]
            inside = True
        elif not inside:
            break
        elif line == HEADER or line.startswith(" "):
            kept.append(line)
        elif _EXCEPTION.match(line):
            kept.append(line)
            if not (exception and _SUMMARY.match(line)):
                exception = line
            # Ray follows its own error with the frames and the exception of the remote task.
            inside = line.startswith("ray.exceptions.RayTaskError")
    if not exception:
        return None
    if len(kept) > MOST_LINES:
        kept = [*kept[:10], f"  [{len(kept) - MOST_LINES} lines left out]", *kept[10 - MOST_LINES :]]
    return Traceback("\n".join(line[:MOST_CHARACTERS] for line in kept), exception[:MOST_CHARACTERS])
