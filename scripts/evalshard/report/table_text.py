"""The table of scores as text: for a terminal, and as Markdown, LaTeX, CSV or JSON."""

import csv
import io
from collections.abc import Callable, Iterator
from functools import cache

from msgspec.structs import astuple

from evalshard.report import markdown
from evalshard.scores import records, sheet
from evalshard.scores.cell_text import format_interval, format_value, remarks
from evalshard.scores.cells import Cell
from evalshard.scores.grid import Grid, column_title
from evalshard.support import files
from evalshard.support.columns import align
from evalshard.support.errors import plain

_TERMINAL_MARKS = {"": "", "best": "*", "tied": "~"}
_LATEX_MARKS = {"": "%s", "best": r"\textbf{%s}", "tied": r"\underline{%s}"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "·": r"$\cdot$"}
    # After the `\\` that ends a line, these would be read as its arguments.
    | {"[": "{[}", "*": "{*}"}
)


def _one_line(text: str) -> str:
    return " ".join(plain(text).split())


def _after_value(cell: Cell) -> str:
    interval, found = format_interval(cell), remarks(cell)
    return (f" {interval}" if interval else "") + (f" ({'; '.join(found)})" if found else "")


def for_terminal(grid: Grid) -> str:
    known: dict[object, str] = {}

    def show(cell: Cell) -> str:
        # A rate of few samples takes the same values again and again.
        numbers = (cell.value, cell.interval, cell.bounds, cell.mark, *remarks(cell))
        if not (text := known.get(numbers)):
            rest = _after_value(cell)
            rest = rest if rest.isprintable() else f" {_one_line(rest)}"
            text = known[numbers] = format_value(cell) + _TERMINAL_MARKS[cell.mark] + rest
        return text

    header = [_one_line(name) for name in grid.header]
    notes = filter(None, [grid.caption, grid.legend("*", "~")])
    lines = [*align([header, *grid.filled(_one_line, show)]), "", *map(_one_line, notes)]
    return "\n".join([*(lines if grid.cells else ["No row has left scores."]), *map(_one_line, grid.warnings)])


def as_markdown(grid: Grid) -> str:
    return "\n".join(markdown.scores(grid, _after_value)).rstrip("\n")


def as_latex(grid: Grid) -> str:
    """A `table` for a document that uses the package booktabs."""

    def escape(text: str) -> str:
        return _one_line(text).translate(_LATEX_ESCAPES)

    def show(cell: Cell) -> str:
        value = _LATEX_MARKS[cell.mark] % format_value(cell).replace("-", "$-$")
        rest = escape(_after_value(cell))
        return rf"{value} {{\scriptsize {rest}}}" if rest else value

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    # What all columns have in common, such as the metric, is said once, so that the table fits a page.
    shared = [first for first, *rest in zip(*grid.columns, strict=True) if first and {*rest} == {first}]
    titles = [column_title(tuple(label for label in column if label not in shared)) for column in grid.columns]
    subject = f"All scores are {column_title(tuple(shared))}." if shared else ""
    caption = " ".join(filter(None, [*grid.warnings, subject, grid.caption, grid.legend("Bold", "underlined")]))
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(caption)}}}",
            rf"\begin{{tabular}}{{{'l' * len(grid.down) + 'r' * len(grid.columns) or 'l'}}}",
            r"\toprule",
            line([escape(name) for name in (*grid.down, *titles)]),
            r"\midrule",
            *map(line, grid.filled(escape, show)),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def as_csv(grid: Grid) -> str:
    """One line for each cell, with the columns of `evalshard.load(RUN).table`."""
    text, axes = cache(sheet.as_text), grid.axes

    def lines() -> Iterator[list[object]]:
        yield [*records.COLUMNS, *map(text, sheet.axis_columns(axes, records.COLUMNS))]
        for key, cell, _, _ in grid.cells:
            *values, own = astuple(records.cell_record(key, cell))
            yield [text(each) if type(each) is str else each for each in (*values, *map(own.get, axes))]

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(lines())
    return out.getvalue().removesuffix("\n")


def as_json(grid: Grid) -> str:
    return files.encode(records.table_record(grid)).decode()


FORMATS: dict[str, Callable[[Grid], str]] = {"md": as_markdown, "latex": as_latex, "csv": as_csv, "json": as_json}
