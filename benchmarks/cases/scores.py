"""Reading scores, writing the reports, and comparing two runs."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import BIN, Bench, project, snakemake, timed

from evalshard import scores
from evalshard.report import scored
from evalshard.scores.standing import check
from evalshard.state.run import Run

SEEDS = 5
ROWS = 10_000
WRITE = ["sh", "-c", """printf '{"acc": 0.%s, "loss": 1.%s}' $$ "$1" > "$2/scores.json" """, "sh"]


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        home = Path(name)
        _reading(bench, home)
        matrix = {"model": {"range": [0, ROWS // SEEDS]}, "seed": {"range": [0, SEEDS]}}
        row = {"id": "{model}-{seed}", "matrix": matrix, "command": [*WRITE, "{seed}", "{row_dir}"]}
        (home / "large").mkdir()
        folder = project(home / "large", row | {"scores": "scores.json"}, table={"repeats": ["seed"]})
        snakemake(folder)
        root = folder / "runs/evals"
        time_reports(bench, root)
        bench.compare(
            f"compare a run of {ROWS:,} rows with itself",
            {
                "evalshard compare": lambda _: timed(
                    [BIN / "evalshard", "compare", root, root, "--threshold", "0"], home
                ),
                "evalshard check, for one run": lambda _: timed([BIN / "evalshard", "check", root], home),
            },
        )
        (home / "small").mkdir()
        small = project(home / "small", {"id": "one", "command": [*WRITE, "1", "{row_dir}"]})
        snakemake(small)
        argv = [BIN / "evalshard", "compare", "runs/evals", "runs/evals"]
        bench.compare(
            "compare a run of 1 row with itself",
            {
                "evalshard compare": lambda _: timed(argv, small),
                "import scipy.stats alone": lambda _: timed([sys.executable, "-c", "import scipy.stats"], small),
            },
        )


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _reading(bench: Bench, home: Path) -> None:
    results = {f"task{number}": {"acc,none": 0.5, "acc_stderr,none": 0.01} for number in range(60)}
    configs = {task: {"description": "words " * 200, "metric_list": [{"metric": "acc"}]} for task in results}
    path = home / "results.json"
    path.write_text(json.dumps({"results": results, "configs": configs}, indent=2))
    bench.compare(
        "read an lm-eval file of 60 tasks 500 times",
        {
            "evalshard.scores.read": lambda _: _seconds(lambda: [scores.read(path) for _ in range(500)]),
            "json.loads alone": lambda _: _seconds(lambda: [bool(json.loads(path.read_bytes())) for _ in range(500)]),
        },
    )


def time_reports(bench: Bench, root: Path) -> None:
    collected = check(Run.open(root))
    work = f"reports of {len(collected.results):,} rows"
    bench.compare(work, {"writing them": lambda _: _seconds(lambda: scored.render(collected))})
    bench.note(work, "size of report.html", f"{collected.run.layout.html.stat().st_size / 1e6:.2f} MB")
