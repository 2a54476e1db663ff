"""Formats a cell of the table as text."""

import math
from functools import lru_cache

from evalshard.scores.cells import Cell
from evalshard.scores.intervals import Bounds
from evalshard.support.errors import abbreviate, count


def format_number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def remarks(cell: Cell) -> list[str]:
    """The warnings to show next to the cell's value."""
    found = [] if cell.complete else ["incomplete"]
    if cell.lacking:
        found.append(f"lacks {abbreviate(cell.lacking, 3)}")
    if cell.error:
        found.append(cell.error)
    if cell.short:
        found.append(f"only {cell.n:,} of {cell.planned:,} samples")
    if cell.failed:
        found.append(f"includes {count(cell.failed, 'failed row')}")
    found += cell.notes
    return found


def format_value(cell: Cell) -> str:
    return ("error" if cell.error else "missing") if cell.value is None else format_number(cell.value)


def format_interval(cell: Cell) -> str:
    """`± 0.1`, or `[0.8, 1]` if the interval is lopsided or meets an end of the range. Empty if there is none."""
    if cell.interval is None or cell.value is None:
        return ""
    return _interval_text(cell.value, cell.interval, cell.bounds)


@lru_cache(maxsize=4096)
def _interval_text(value: float, interval: Bounds, bounds: Bounds) -> str:
    low, high = interval
    is_cut_off = low == bounds[0] or high == bounds[1]
    if math.isclose(value - low, high - value, rel_tol=1e-3) and not is_cut_off:
        return f"± {format_number((high - low) / 2, 3)}"
    return f"[{format_number(low)}, {format_number(high)}]"


def basis(cell: Cell) -> str:
    """What the value was computed from."""
    if cell.parts:
        return f"mean of {len(cell.parts):,}"
    rows = f"{len(cell.scored)}/{cell.expected} rows"
    return rows if cell.n is None or cell.short else f"{rows}; n={cell.n:,}"


def format_details(cell: Cell) -> str:
    """All that follows the value in a report: its interval, its basis and any warning."""
    return f" {format_interval(cell)}".rstrip() + f" ({'; '.join([basis(cell), *remarks(cell)])})"
