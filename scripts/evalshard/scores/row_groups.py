"""Groups the rows that measure the same thing: those that differ only in axes named as repeats or splits."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from evalshard.manifest.rows import Row
from evalshard.manifest.table import Table


class RowGroup(Struct, frozen=True, gc=False, cache_hash=True):
    """Identifies the rows whose scores are combined, by the axis values that they share."""

    axes: tuple[tuple[str, str], ...]
    # Set only if the axes do not tell groups apart: the rows' ID, with `*` for the repeat and split values.
    id_pattern: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.id_pattern, *(f"{axis}={value}" for axis, value in self.axes)]))


def axis_values(row: Row, axes: Sequence[str]) -> tuple[str, ...]:
    return tuple([row.axes.get(axis, "") for axis in axes])


def group_rows(rows: Iterable[Row], table: Table) -> dict[str, RowGroup]:
    """Map each row's ID to its group."""
    summed = (*table.repeats, *table.splits)
    alike, pairs = defaultdict(list), dict[tuple[str, str], tuple[str, str]]()
    for row in rows:
        # All groups share one object for each axis and value, which makes a large table a good deal quicker.
        shared = [pairs.setdefault(item, item) for item in row.axes.items() if item[0] not in summed]
        shared.sort()
        alike[tuple(shared)].append(row)
    found = {}
    for axes, members in alike.items():
        if (axes and len(members) == 1) or _form_one_group(members, summed):
            row_group = RowGroup(axes)
            for row in members:
                found[row.id] = row_group
        else:
            id_patterns = _id_patterns(members, summed)
            # Rows with no repeat or split axis stay alone. The others still form one group if their axes allow it.
            others = [row for row in members if any(axis_values(row, summed))]
            if len({id_patterns[row.id] for row in others}) > 1 and _form_one_group(others, summed):
                id_patterns |= {row.id: "" for row in others}
            found |= {row_id: RowGroup(axes, id_pattern) for row_id, id_pattern in id_patterns.items()}
    return found


def members_of(rows: Iterable[Row], group_of: Mapping[str, RowGroup]) -> dict[RowGroup, list[Row]]:
    members: dict[RowGroup, list[Row]] = {}
    for row in rows:
        members.setdefault(group_of[row.id], []).append(row)
    return members


def _form_one_group(rows: list[Row], summed: Sequence[str]) -> bool:
    """Whether the rows all have the same repeat and split axes, and no two have the same values on them."""
    keys = {axis_values(row, summed) for row in rows}
    shapes = {tuple(map(bool, key)) for key in keys}
    return len(keys) == len(rows) and len(shapes) == 1 and any(shapes.pop())


def _id_patterns(rows: list[Row], summed: Sequence[str]) -> dict[str, str]:
    """Map each row's ID to a pattern with `*` for its repeat and split values.

    If `a-1` and `b-1` both have seed 1, they become `a-*` and `b-*`. Where an ID allows several patterns, the one that
    most rows share wins.
    """
    readings = {row.id: _patterns(row.id, axis_values(row, summed)) for row in rows}
    usual = Counter(pattern for patterns in readings.values() for pattern in patterns)
    id_patterns = defaultdict(list)
    for row in rows:
        id_patterns[max(readings[row.id], key=usual.__getitem__)].append(row)
    found: dict[str, str] = {}
    for pattern, members in id_patterns.items():
        whole = _form_one_group(members, summed)
        found |= {row.id: pattern if whole else row.id for row in members}
    return found


def _patterns(row_id: str, summed: Sequence[str]) -> list[str]:
    patterns = [row_id]
    for value in filter(None, summed):
        blanked = (pattern for each in patterns for pattern in _blanked(each, value))
        patterns = list(itertools.islice(blanked, 16)) or patterns
    return patterns


def _blanked(text: str, value: str) -> Iterable[str]:
    at = text.find(value)
    while at >= 0:
        before, after = text[:at], text[at + len(value) :]
        if not re.fullmatch(r"\d\d", before[-1:] + value[0]) and not re.fullmatch(r"\d\d", value[-1] + after[:1]):
            yield f"{before}*{after}"
        at = text.find(value, at + 1)
