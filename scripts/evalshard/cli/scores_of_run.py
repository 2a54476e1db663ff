"""`evalshard scores RUN`: prints the table of a run, also of one that is going or was stopped."""

import argparse
import gc
import sys
import time

from evalshard.support.errors import say
from evalshard.support.locks import Lease
from evalshard.support.memory import leave_to_exit

WATCH_S = 1.0


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="for a run: print again as rows end, until snakemake ends")
    parser.add_argument("--format", choices=["md", "latex", "csv", "json"], help="for a run: how to print its table")


def main(args: argparse.Namespace) -> int:
    from evalshard.live.scores import LiveScores
    from evalshard.report import revision_notes, table_text
    from evalshard.state.run import Run

    if not args.watch:
        gc.disable()  # Nothing is freed before the one table is printed.
    run = Run.open(args.path)
    live, shown, has_errors = LiveScores(run), "", False
    render = table_text.FORMATS.get(args.format, table_text.for_terminal)
    while True:
        # Look for the driver first, so that the last table has all that it wrote.
        has_driver = Lease(run.layout.lock).is_held()
        if live.refresh():
            grid = live.table()
            has_errors = any(cell.error for _, cell, _, _ in grid.cells)
            if (text := run.mask.whole(render(grid).encode(errors="backslashreplace")).decode()) != shown:
                clear = "\x1b[H\x1b[2J" if args.watch and sys.stdout.isatty() else ""
                print(clear + (shown := text), flush=True)
                # CSV has no place for them.
                for warning in grid.warnings if args.format == "csv" else ():
                    say(run.masked(warning))
        if not (args.watch and has_driver):
            if mixed := revision_notes.mixed_code(run):
                say(mixed)
            leave_to_exit(live, grid)
            return int(has_errors)
        time.sleep(WATCH_S)
