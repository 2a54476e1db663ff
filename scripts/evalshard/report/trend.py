"""Says whether a curve is improving. Only a change that passes the table's own test counts as one."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from evalshard.scores import significance
from evalshard.scores.cell_text import format_number, format_value
from evalshard.scores.cells import Cell
from evalshard.scores.intervals import ALPHA


class Trend(NamedTuple):
    verdict: str
    evidence: str


Point = tuple[float, Cell]


class Course:
    """The complete points of a curve, in the order of their steps, and the best of them."""

    def __init__(self, points: Iterable[Point]) -> None:
        self._points = [point for point in points if point[1].may_win]
        self._peak = max(self._points, key=_height, default=None)

    def update(self, point: Point) -> None:
        """Take in a point whose cell has changed. Only a change of the peak itself needs a look at all the others."""
        at = bisect_left(self._points, point[0], key=itemgetter(0))
        was_complete = at < len(self._points) and self._points[at][1] is point[1]
        self._points[at : at + was_complete] = [point] if point[1].may_win else []
        if self._peak is None or self._peak[1] is point[1]:
            self._peak = max(self._points, key=_height, default=None)
        elif point[1].may_win:
            self._peak = max(self._peak, point, key=_height)

    def trend(self, axis: str) -> Trend | None:
        """None without two complete points, or if neither direction is better."""
        if len(self._points) < 2 or not self._peak or self._peak[1].better == "neither":
            return None
        return _trend(self._points, self._peak, axis)


def _height(point: Point) -> tuple[float, float]:
    """Of equal points, the earliest is the peak."""
    step, cell = point
    return (cell.value or 0) * (1 if cell.better == "higher" else -1), -step


def _trend(points: list[Point], peak: Point, axis: str) -> Trend:
    first, last = points[0], points[-1]
    sign = 1 if last[1].better == "higher" else -1

    def at(point: Point) -> str:
        return f"{format_value(point[1])} at {axis} {format_number(point[0], 15)}"

    def gain_since(point: Point, alpha: float = ALPHA) -> float | None:
        """How much better the last point is: 0 if chance may explain it, and None if that cannot be tested."""
        found = significance.compare_cells(point[1], last[1])
        change = sign * significance.difference(point[1].value or 0, last[1].value or 0)
        return None if found is None else change * found.test.is_significant(alpha)

    whole, gain = f"From {at(first)} to {at(last)}.", gain_since(first)
    if gain is None:
        change = sign * significance.difference(first[1].value or 0, last[1].value or 0)
        verdict = "Ends better" if change > 0 else "Ends worse" if change else "Ends the same"
        return Trend(verdict, f"{whole} Not tested: these scores have no standard error.")
    # The peak is the best of many, so its test is corrected for their number.
    if peak is not first and (gain_since(peak, ALPHA / (len(points) - 1)) or 0) < 0:
        return Trend("Past its peak", f"{whole} It was best with {at(peak)}.")
    if gain <= 0:
        return Trend("Getting worse", whole) if gain else Trend("No clear change", f"{whole} Chance may explain that.")
    recent = points[(len(points) - 1) * 3 // 4]
    if recent is not first and (gain_since(recent) or 0) <= 0:
        return Trend("Improved, then no clear gain", f"{whole} No significant gain since {at(recent)}.")
    return Trend("Improving", whole)
