"""Fills a tracker sheet with the scores of its completed jobs. Every other cell stays as it is."""

import codecs
import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from evalshard.manifest.sheet import key_of, read_table
from evalshard.manifest.table import Table
from evalshard.scores import Score
from evalshard.scores.metrics import better_of, matches
from evalshard.scores.sheet import as_text
from evalshard.support import documents, files
from evalshard.support.errors import UserError, abbreviate, count, suggest
from evalshard.sweep import results
from evalshard.sweep.gather import ClusterState, PendingResult
from evalshard.sweep.model import Finding, Job

REQUIRED = ("job_id", "result_path")


@dataclass
class Line:
    number: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")


class TrackerSheet:
    def __init__(self, path: Path, clusters: Sequence[str], target: Path | None = None) -> None:
        self.path, self.target, self._data = path, target or path, documents.read_bytes(path)
        self._header, lines = read_table(self._data, path, REQUIRED)
        if not self._header:
            raise UserError(f"{path}: found no header with the columns `job_id` and `result_path`; add one")
        self._columns = [key_of(title) for title in self._header]
        for index, column in enumerate(self._columns):
            if column and column in self._columns[:index]:
                raise UserError(f"{path}: the column `{column}` is given twice; keep one")
        every = (Line(number, dict(zip(self._columns, cells, strict=True))) for number, cells in lines)
        self._lines = [line for line in every if line["job_id"] and _is_pending(line)]
        self._changes: dict[int, dict[str, str]] = {}
        for line in self._lines:
            where = f"{path}: line {line.number}"
            # pandas writes a column of IDs that has a gap as 4821.0.
            line.cells["job_id"] = re.sub(r"^(\d+)\.0+$", r"\1", line["job_id"])
            if not line["result_path"]:
                raise UserError(f"{where}: job {line['job_id']} has no `result_path`")
            if line["cluster"] and line["cluster"] not in clusters:
                raise UserError(f"{where}: no cluster `{line['cluster']}`; {suggest(line['cluster'], clusters)}")
            for column in ("score", "stderr", "earlier_score", "earlier_stderr"):
                try:
                    _number(line[column])
                except ValueError:
                    raise UserError(f"{where}: `{column}` is `{line[column]}`; write a number such as 0.52") from None

    def wanted(self, cluster: str) -> list[PendingResult]:
        folder = str(self.path.absolute().parent)
        lines = (line for line in self._lines if line["cluster"] in ("", cluster))
        return [PendingResult(line["job_id"], line["result_path"], folder) for line in lines]

    def harvest(self, clusters: Mapping[str, ClusterState]) -> tuple[list[Finding], list[Finding]]:
        """Write the sheet. Returns the findings that need attention, and the notes."""
        jobs = {name: {job.job_id: job for job in each.earlier + each.jobs} for name, each in clusters.items()}
        harvested, drops, problems = [], [], []
        for line in self._lines:
            job_id = line["job_id"]
            try:
                cluster_name = _completed_on(line, clusters, jobs)
                if not cluster_name:
                    continue
                if (answer := clusters[cluster_name].results.get((job_id, line["result_path"]))) is None:
                    problems.append(f"{job_id}: its results could not be read in time")
                    continue
                cells = _result_cells(line, _matching_score(line, results.scores_in(answer)))
            except UserError as error:
                problems.append(f"{job_id}: {error}")
                self._changes[line.number] = {"flag": as_text(str(error))}
                continue
            self._changes[line.number] = cells
            change = f", a change of {cells['change']}" if cells["change"] else ""
            harvested.append(f"{job_id}: {cells['score']}{change}")
            if cells["flag"]:
                drops.append(f"{harvested[-1]}: {cells['flag']}")
        self._write()
        groups = [("score_drop", "dropped", drops), ("not_harvested", "not harvested", problems)]
        return self._findings(groups), self._findings([("harvested", "harvested", harvested)])

    def _findings(self, groups: list[tuple[str, str, list[str]]]) -> list[Finding]:
        return [
            Finding(flag=flag, title=f"{self.target}: {count(len(lines), 'score')} {what}", lines=lines)
            for flag, what, lines in groups
            if lines
        ]

    def _write(self) -> None:
        target = self.target.resolve()
        data = self._updated() if self._changes else self._data
        current = files.read_if_there(target)
        if target == self.path.resolve() and current != self._data:
            raise UserError(f"{self.path} was changed during the sweep, so it is left as it is; sweep again")
        if data != current:
            files.write(target, data, mode=self.path.stat().st_mode & 0o777)

    def _updated(self) -> bytes:
        """The sheet with the changed cells.

        Its delimiter, line ends, titles, blank lines and other columns are kept.
        """
        text = self._data.decode("utf-8-sig")
        changed = dict.fromkeys(column for cells in self._changes.values() for column in cells)
        added = [column for column in changed if column not in self._columns]
        columns, width = self._columns + added, len(self._columns)
        source = io.StringIO(text, newline="").readlines()
        delimiter, header_end = self._locate_header(source)
        reader, out, start = csv.reader(source, delimiter=delimiter, skipinitialspace=True), io.StringIO(), 0
        writer = csv.writer(out, delimiter=delimiter, lineterminator="\r\n" if "\r\n" in text else "\n")
        for cells in reader:
            changes = self._changes.get(reader.line_num, {})
            if added and reader.line_num == header_end:
                writer.writerow(cells + added)
            elif changes or (added and reader.line_num > header_end and any(cells)):
                pairs = zip_longest(columns, cells[:width], fillvalue="")
                writer.writerow(changes.get(column, cell) for column, cell in pairs)
            else:
                out.writelines(source[start : reader.line_num])
            start = reader.line_num
        return out.getvalue().encode("utf-8-sig" if self._data.startswith(codecs.BOM_UTF8) else "utf-8")

    def _locate_header(self, source: list[str]) -> tuple[str, int]:
        for delimiter in ",;\t":
            reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
            if any([cell.strip() for cell in cells] == self._header for cells in reader):
                break
        return delimiter, reader.line_num


def _completed_on(line: Line, clusters: Mapping[str, ClusterState], jobs: Mapping[str, Mapping[str, Job]]) -> str:
    """The name of the cluster where the line's job completed, or "" if it may still complete."""
    asked = [line["cluster"]] if line["cluster"] else list(clusters)
    cluster_names = [name for name in asked if line["job_id"] in jobs[name]]
    if len(cluster_names) > 1:
        raise UserError(f"{abbreviate(cluster_names)} each have this job ID; say which in a `cluster` column")
    if not cluster_names:
        if all(clusters[name].report.state == "ok" for name in asked):
            raise UserError("no cluster knows this job")
        return ""
    job = jobs[cluster_names[0]][line["job_id"]]
    if job.ended and job.state != "completed":
        raise UserError(f"the job did not complete: {job.state}")
    return cluster_names[0] if job.ended else ""


def _is_pending(line: Line) -> bool:
    return not line["score"] or line["status"].lower() == "pending"


def _number(text: str) -> float | None:
    value = float(text) if text.lower() not in ("", "-", "n/a", "na") else math.nan
    return value if math.isfinite(value) else None


def _matching_score(line: Line, scores: list[Score]) -> Score:
    """The one score that the line's `task` and `metric` select. Several matches are an error, never an average."""
    fitting = [score for score in scores if line["task"] in ("", score.task)]
    exact = [score for score in fitting if score.metric == line["metric"]]
    fitting = exact or [score for score in fitting if matches(score.metric, [line["metric"] or "*"])]
    if len(fitting) != 1:
        names = [f"{score.task} {score.metric}".strip() for score in fitting or scores]
        raise UserError(
            f"{len(fitting)} scores fit; pick one of {abbreviate(names)} with the columns `task` and `metric`"
        )
    return fitting[0]


def _result_cells(line: Line, score: Score) -> dict[str, str]:
    cells = {"status": "harvested", "score": _text(score.value), "stderr": _text(score.stderr), "n": _text(score.n)}
    cells |= {"change": "", "flag": ""}
    earlier, earlier_error = _number(line["earlier_score"]), _number(line["earlier_stderr"])
    if earlier is None and (earlier := _number(line["score"])) is not None:
        # A pending line that has a score is a rerun, so move that score to `earlier_score`.
        earlier_error = _number(line["stderr"])
        cells |= {"earlier_score": line["score"], "earlier_stderr": line["stderr"]}
    if earlier is None:
        return cells
    change = round(score.value - earlier, 12)
    better = better_of(score.metric, score.better, Table(), score.task)
    worse_by = {"higher": -change, "lower": change, "neither": 0}[better]
    error = earlier_error if score.stderr is None else score.stderr
    cells["change"] = _text(change)
    if worse_by > (error or 0):
        cells["flag"] = "drop, with no standard error known" if error is None else "drop beyond one standard error"
    return cells


def _text(value: float | None) -> str:
    return "" if value is None else f"{value:.10g}"
