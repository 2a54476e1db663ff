"""Adds averages over tasks to the table's cells. Every task weighs the same, however many samples it has."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from evalshard.manifest.table import Table
from evalshard.scores import combine, intervals, metrics
from evalshard.scores.cells import Cell, Key, ScoreName
from evalshard.scores.row_groups import RowGroup
from evalshard.support.errors import abbreviate, suggest

DEFAULT_NAME = "average"
# The cells of one line, by task and metric. A line is what the rows share apart from their task.
Line = dict[ScoreName, Cell]


def task_axes(keys: Collection[Key]) -> set[str]:
    """The axes that choose the task: `task`, `benchmark`, and any whose values begin the harness's task names."""
    seen = {(pair, key.task) for key in keys if key.task for pair in key.row_group.axes}
    owners: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for (axis, value), task in seen:
        owners[axis][task].add(value)
    found = {"task", "benchmark"}
    for axis, tasks in owners.items():
        named = all(len(values) == 1 and task.startswith(tuple(values)) for task, values in tasks.items())
        if named and len(set().union(*tasks.values())) > 1:
            found.add(axis)
    return found


def averages(cells: Mapping[Key, Cell], table: Table, axes: Collection[str]) -> tuple[dict[Key, Cell], list[str]]:
    """The cells of the default and the named averages, and cautions about `table.average`. `axes` choose the task."""
    lines: dict[tuple[tuple[tuple[str, str], ...], str], Line] = defaultdict(dict)
    for key, cell in cells.items():
        row_group, chosen, own = key.row_group, "", []
        for pair in row_group.axes:
            if pair[0] in axes:
                chosen = f"{chosen} {pair[1]}" if chosen else pair[1]
            else:
                own.append(pair)
        if task := joined_name(chosen, key.task):
            lines[tuple(own), row_group.id_pattern][task, key.metric] = cell
    # Lines with the same axes are expected to have the same tasks.
    alike: dict[tuple[str, ...], dict[RowGroup, Line]] = defaultdict(dict)
    for (shared, id_pattern), line in lines.items():
        alike[tuple([axis for axis, _ in shared])][RowGroup(shared, id_pattern)] = line
    named, cautions = _named(table, _examples(lines.values())) if table.average else ([], [])
    found = {}
    for members in alike.values():
        examples = _examples(members.values())
        for name, listed in [*_defaults(examples, table), *named]:
            parts = tuple(listed)
            metric = parts[0][1] if len({metric for _, metric in parts}) == 1 else DEFAULT_NAME
            for row_group, line in members.items():
                own_cells = list(map(line.get, parts))
                # Rows that have no scores yet may turn out to have further tasks.
                unknown = [(task, cell) for (task, own_metric), cell in line.items() if not own_metric]
                if (any(own_cells) or unknown) and (name, metric) not in line:
                    cell = _average(parts, own_cells, unknown if name not in table.average else [])
                    found[Key(row_group, name, metric)] = cell
    return found, cautions


def average_again(cell: Cell) -> Cell:
    """An average as it is now that the cells of its parts have changed."""
    return _average(cell.parts, cell.part_cells, cell.unknown)


def joined_name(chosen: str, own: str) -> str:
    """One name for a task or a metric, from the value of the axis that chose it and the harness's own name."""
    return f"{chosen}: {own}" if chosen and own and chosen != own else own or chosen


def _examples(lines: Collection[Line]) -> Line:
    """One cell of each task and metric, with a score if any has one."""
    found: Line = {}
    for line in lines:
        for name, cell in line.items():
            if not (example := found.get(name)) or not example.scored:
                found[name] = cell
    return found


def _defaults(examples: Line, table: Table) -> Iterator[tuple[str, list[ScoreName]]]:
    """An average for each metric that several tasks share, unless it is a count, a spread or on different scales."""
    by_metric = defaultdict(list)
    for (task, metric), cell in examples.items():
        # A harness's group of tasks would count those tasks twice.
        if metric and not (cell.scored and cell.scored[0][1].group):
            by_metric[metric].append((task, metric))
    for metric, parts in by_metric.items():
        scores = [examples[part].scored[0][1] for part in parts if examples[part].scored]
        if (
            len(parts) > 1
            and DEFAULT_NAME not in table.average
            and metrics.names_a_measure(metric)
            and len({score.range for score in scores} - {None}) <= 1
            and not any(metrics.merge_of(score, table) in ("sum", "min", "max") for score in scores)
            and {examples[part].better for part in parts} in ({"higher"}, {"lower"})
        ):
            yield DEFAULT_NAME, parts


def _named(table: Table, examples: Line) -> tuple[list[tuple[str, list[ScoreName]]], list[str]]:
    """The parts of each average in `table.average`. A glob that is no good stays as a part that is always missing."""
    paths = {f"{task}/{metric}": (task, metric) for task, metric in examples if metric}
    found, cautions = [], []
    for name, globs in table.average.items():
        parts: dict[ScoreName, None] = {}
        for glob in globs:
            matched = [part for part in paths.values() if _matches(part, glob)]
            fault = "" if matched else f"matches no score; {suggest(glob, paths)}"
            if len({task for task, _ in matched}) < len(matched) and "*" not in glob.rpartition("/")[2]:
                fault = f"matches {abbreviate(['/'.join(part) for part in matched])}; name one"
            if fault and paths:
                cautions.append(f"`{glob}` in table.average.{name} {fault}")
            task, _, metric = glob.rpartition("/")
            parts |= dict.fromkeys([(task, metric)] if fault else matched)
        if any(task == name for task, _ in examples):
            cautions.append(f"table.average.{name} has the name of a task; give it another")
        elif parts:
            found.append((name, list(parts)))
    return found, cautions


def _matches(part: ScoreName, glob: str) -> bool:
    task, metric = part
    names = {task, *task.split(": ", 1)}
    return any(metrics.matches(f"{name}/{metric}", [glob]) for name in names)


def _average(parts: tuple[ScoreName, ...], own: Sequence[Cell | None], unknown: Sequence[tuple[str, Cell]]) -> Cell:
    present, rows, lacking, short = list[Cell](), {}, [], []
    total = low = high = 0.0
    valued = failed = stopped_early = 0
    # One pass, since a large table has very many averages.
    for (task, _), each in zip(parts, own, strict=True):
        if each is None:
            lacking.append(task)
            continue
        present.append(each)
        for pair in each.scored:
            rows[pair[0].id] = pair
        if not each.complete:
            lacking.append(task)
        if each.short:
            short.append(task)
        if each.value is not None:
            total, low, high, valued = total + each.value, low + each.bounds[0], high + each.bounds[1], valued + 1
        failed += each.failed
        stopped_early += each.is_stopped_early
    directions = {each.better for each in present}
    better = directions.pop() if len(directions) == 1 else "neither"
    cell = Cell(
        expected=len(rows), scored=list(rows.values()), parts=parts, part_cells=own, unknown=unknown, better=better
    )
    if lacking or unknown:
        cell.lacking = tuple(dict.fromkeys([*lacking, *(task for task, _ in unknown)]))
    # A mean of some of the tasks would be read beside means of all of them.
    if valued < len(parts) or unknown or not math.isfinite(total):
        return cell
    cell.value, cell.bounds = total / valued, (low / valued, high / valued)
    if short:
        cell.note(f"too few samples in {abbreviate(short, 3)}")
    if failed:
        cell.note("includes failed rows")
    if stopped_early:
        cell.is_stopped_early = True
        cell.note("stopped early, so no interval")
        return cell
    repeats = present[0].repeats or {}
    if len(repeats) > 1 and all(each.repeats and each.repeats.keys() == repeats.keys() for each in present):
        # Average within each repeat first, since one seed may raise or lower all tasks together.
        columns = [each.repeats or {} for each in present]
        combine.set_repeats(
            cell, {repeat: sum(column[repeat] for column in columns) / len(columns) for repeat in repeats}
        )
    if cell.interval is None:
        _add_errors(cell, [task for task, _ in parts], present)
    return cell


def _add_errors(cell: Cell, tasks: Sequence[str], parts: Sequence[Cell]) -> None:
    """Give an average the interval of a mean of independent tasks. For rates it is that of Price and Bonett."""
    if cell.value is None or not all(part.interval for part in parts):
        return
    # Metrics of one task come from the same samples, so add their errors as if they moved together.
    errors: dict[str, float] = defaultdict(float)
    freedoms = dict.fromkeys(tasks, math.inf)
    centre, size = 0.0, len(parts)
    for task, part in zip(tasks, parts, strict=True):
        if part.rate:
            low, high = part.bounds
            share, error = part.rate.padded(2 / size)
            centre += (low + share * (high - low)) / size
            errors[task] += error * (high - low) / size
        else:
            centre += (part.value or 0) / size
            errors[task] += (part.stderr or 0) / size
            freedoms[task] = min(part.freedom, freedoms[task])
    cell.stderr, cell.freedom = intervals.error_of_sum(list(errors.values()), list(freedoms.values()))
    low, high = intervals.student(centre, cell.stderr, cell.freedom, cell.bounds)
    cell.interval = min(low, cell.value), max(high, cell.value)
