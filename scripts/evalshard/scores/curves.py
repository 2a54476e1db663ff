"""Curves of a score against a numeric axis, such as a checkpoint's step."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from evalshard.manifest.globs import last_number
from evalshard.scores.cells import Cell, Key
from evalshard.scores.row_groups import RowGroup
from evalshard.support.errors import abbreviate


class Curve(NamedTuple):
    # What its points share: their key without the axis.
    key: Key
    # In the order of their steps. A cell's interval is the band at that step.
    points: list[tuple[float, Cell]]


@lru_cache(maxsize=4096)
def step_of(value: str) -> float | None:
    """An axis value as a number, or else the last whole number in it: `step-500` gives 500."""
    try:
        step = float(value)
    except ValueError:
        number = last_number(value)
        # Through text, since a number too large for a float then gives infinity instead of an error.
        step = math.nan if number is None else float(str(number))
    return step if math.isfinite(step) else None


def curves(cells: Iterable[tuple[Key, Cell]], axis: str) -> list[Curve]:
    """The curves over `axis`. There are none if two of its values have the same step."""
    points: dict[tuple[tuple[tuple[str, str], ...], str, str, str], list[tuple[float, Cell]]] = defaultdict(list)
    values = set()
    for key, cell in cells:
        axes = key.row_group.axes
        for at, (name, value) in enumerate(axes):
            if name == axis and key.metric and (step := step_of(value)) is not None:
                values.add(value)
                points[axes[:at] + axes[at + 1 :], key.row_group.id_pattern, key.task, key.metric].append((step, cell))
    if len(set(map(step_of, values))) < len(values):
        return []
    return [
        Curve(Key(RowGroup(shared, id_pattern), task, metric), sorted(own, key=itemgetter(0)))
        for (shared, id_pattern, task, metric), own in points.items()
    ]


def step_cautions(axis: str, values: Iterable[str]) -> list[str]:
    """Say which of an axis' values have no place on its curves."""
    by_step = defaultdict(list)
    for value in values:
        by_step[step_of(value)].append(value)
    numberless = by_step.pop(None, None)
    if alike := next((names for names in by_step.values() if len(names) > 1), None):
        return [f"There are no curves: {abbreviate(alike)} of table.x end in the same number."]
    if numberless:
        return [f"The curves leave out {axis}={abbreviate(numberless)}: table.x needs a number in each value."]
    return []
