"""One run of 100,000 rows. Its table must print in under 3 s, and the viewer must show a new result within 2 s.

The viewer is watched in Chromium. BENCH_STEPS makes the run smaller, with 100 rows for each step.
"""

import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import yaml
from cases.scores import time_reports
from harness import BIN, ENVIRON, Bench, project, snakemake, timed

STEPS, TASKS = int(os.environ.get("BENCH_STEPS", 1000)), 10
WRITE = """printf '{"acc": 0.%s, "n": 100}' $(($$ % 90 + 10)) > {row_dir}/scores.json"""
ROWS = {
    "id": "{step}-{task}-{seed}",
    "matrix": {"step": {"range": [0, STEPS]}, "task": {"range": [0, TASKS]}, "seed": {"range": [0, 10]}},
    "shell": WRITE,
    "scores": "scores.json",
}
# Whether the page shows this many complete cells. The last result adds two, since it completes the average.
SHOWS = '(number) => document.querySelectorAll("#scores tbody td.number:not(.incomplete, .quiet)").length >= number'
NEWEST = '(document.querySelector("#latest tbody a")?.textContent ?? "")'


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name, "project")
        folder.mkdir()
        snakemake(project(folder, ROWS, table={"repeats": ["seed"], "x": "step"}))
        _print_table(bench, folder, "seeds as repeats")
        time_reports(bench, folder / "runs/evals")
        _watch_one_more_step(bench, folder, "each with its own cell", {"x": "step"})
        _print_table(bench, folder, "a cell for each row")
        _watch_one_more_step(bench, folder, f"in {TASKS} cells", {"repeats": ["step", "seed"]})
        new_metric = WRITE.replace("acc", "metric{task}")
        _watch_one_more_step(bench, folder, "each result with a new metric", {"x": "step"}, new_metric, tasks=3)
    checkpoints(bench)


def _print_table(bench: Bench, folder: Path, layout: str) -> None:
    scores = [BIN / "evalshard", "scores", "runs/evals"]
    bench.compare(
        f"the table of {STEPS:,} steps, {TASKS} tasks and 10 seeds, with {layout}",
        {
            "evalshard scores": lambda _: timed(scores, folder),
            "evalshard scores --format json": lambda _: timed([*scores, "--format", "json"], folder),
        },
    )


def _watch_one_more_step(
    bench: Bench, folder: Path, work: str, table: dict[str, Any], write: str = WRITE, tasks: int = TASKS
) -> None:
    """Grow the run by a row for each task, and time each new result's way to the page."""
    gates, manifest = folder.with_name("gates"), folder / "evals.yaml"
    gates.mkdir(exist_ok=True)
    (gates / "waiting").unlink(missing_ok=True)
    rows = yaml.safe_load(manifest.read_text())["rows"]
    step, common = STEPS + len(rows) // 2, {"inputs": {"ignore": [str(gates)]}}
    wait = f"touch {gates}/waiting; until rm {gates}/next 2> /dev/null; do sleep 0.05; done"
    matrix = {"step": [step], "task": {"range": [0, tasks]}, "seed": [0]}
    rows.append(ROWS | common | {"matrix": matrix, "shell": f"{wait}; {write}"})
    # This row keeps the run going until the last result has been seen.
    rows.append(common | {"id": f"last-{step}", "after": [f"{step}-*"], "shell": wait})
    manifest.write_text(yaml.dump({"table": table, "rows": rows}, Dumper=yaml.CSafeDumper))
    with _started([BIN / "snakemake", "--profile", "profiles/local"], folder, subprocess.DEVNULL) as driver:
        while not (gates / "waiting").exists():
            if driver.poll() is not None:
                raise RuntimeError(f"the driver exited {driver.returncode} before its new rows ran")
            time.sleep(0.1)
        with _viewer(folder) as (process, address, page):
            began = time.perf_counter()
            page.goto(f"{address}#scores.step={step}")
            page.wait_for_selector("#scores tbody td")
            load_s, listed, tabled = time.perf_counter() - began, [], []
            cpu_s = sum(process.cpu_times()[:2])
            for number in range(1, tasks + 1):
                # Pauses of different lengths let the results come at any point between two of the page's requests.
                time.sleep(1 + number / 13)
                newest, began = page.evaluate(NEWEST), time.perf_counter()
                (gates / "next").touch()
                page.wait_for_function(f"(before) => {NEWEST} !== before", arg=newest, polling=20)
                listed.append(time.perf_counter() - began)
                page.wait_for_function(SHOWS, arg=number + (number == TASKS), polling=20)
                tabled.append(time.perf_counter() - began)
            cpu_s = sum(process.cpu_times()[:2]) - cpu_s
        (gates / "next").touch()
        if driver.wait():
            raise RuntimeError(f"the driver exited {driver.returncode}")
    work = f"the viewer on {STEPS * 100:,} rows, {work}"
    bench.note(work, "opening the page", f"{load_s:.2f} s")
    bench.note(work, "from a row's last step to its score under Latest results", _median(listed))
    bench.note(work, "to its cell of the table", _median(tabled))
    bench.note(work, "the viewer's CPU time for each result, with marks and trends", f"{cpu_s / tasks:.3f} s")


def checkpoints(bench: Bench) -> None:
    """Time the way of a new checkpoint to the page, while a watch goes on."""

    def save(step: int) -> None:
        (folder / f"ckpts/{step}").mkdir(parents=True)
        (folder / f"ckpts/{step}/DONE").touch()

    def wait_for_rows_of(step: int) -> None:
        while not any(f'"{step}-0-0"' in path.read_text() for path in folder.glob("runs/evals/ops/revisions/*.json")):
            if driver.poll() is not None:
                raise RuntimeError(f"the driver exited {driver.returncode}")
            time.sleep(0.02)

    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        rows = ROWS | {"matrix": ROWS["matrix"] | {"step": {"glob": "ckpts/*", "ready": ["DONE"]}}}
        folder, lines, scores = project(Path(name), rows, table={"repeats": ["seed"]}), [], []
        for step in range(STEPS):
            save(step)
        snakemake(folder)
        argv = [BIN / "snakemake", "--profile", "profiles/local", "--config", "watch={until: FINISHED}"]
        with _started(argv, folder, subprocess.DEVNULL) as driver:
            # The first checkpoint may come with the start of the driver. After the second, the watch is under way.
            for step in (STEPS, STEPS + 1):
                save(step)
                wait_for_rows_of(step)
            with _viewer(folder) as (_, address, page):
                page.goto(f"{address}#scores.step={STEPS + 1}")
                page.wait_for_function(SHOWS, arg=TASKS + 1)
                for step in range(STEPS + 2, STEPS + 7):
                    page.goto(f"{address}#scores.step={step}")
                    save(step)
                    wait_for_rows_of(step)
                    began = time.perf_counter()
                    page.wait_for_function("() => document.querySelector('#scores tbody td.number')", polling=20)
                    lines.append(time.perf_counter() - began)
                    page.wait_for_function(SHOWS, arg=TASKS + 1, polling=20)
                    scores.append(time.perf_counter() - began)
    work = f"the viewer on a watch of {STEPS * 100:,} rows"
    bench.note(work, "from a checkpoint's revision to its line on the page", _median(lines))
    bench.note(work, "to a score for each task and their average, with the rows' own time", _median(scores))


def _median(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}, n={len(seconds)})"


@contextmanager
def _viewer(folder: Path) -> Iterator[tuple[psutil.Process, str, Any]]:
    """The viewer's process, its address, and an empty page of Chromium."""
    from playwright.sync_api import sync_playwright

    with _started([BIN / "evalshard", "view", "runs/evals"], folder) as viewer, sync_playwright() as playwright:
        address = re.search(r"http://\S+", viewer.stdout.readline() + viewer.stdout.readline())[0]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(120_000)
        yield psutil.Process(viewer.pid), address, page


@contextmanager
def _started(argv: list[Path | str], folder: Path, out: int = subprocess.PIPE) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        argv, cwd=folder, env=ENVIRON, stdin=subprocess.DEVNULL, stdout=out, stderr=out, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
