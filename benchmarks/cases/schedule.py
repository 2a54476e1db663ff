"""How close the makespan comes to the best possible. Rows sleep, so that two cores can stand for many slots."""

import json
import random
from functools import partial
from pathlib import Path

import yaml
from harness import Bench, project, snakemake, timed

SLOTS = 8
# A refresh's shape, in seconds: a contract gate, suites, simulator and detector rows, and live rows on four providers.
REFRESH = [
    *((f"gate{n}", length, "") for n, length in enumerate([13, 20, 25, 35, 45])),
    *((f"suite{n}", length, "") for n, length in enumerate([60, 90, 120, 180, 240])),
    *((f"sim{n}", length, "") for n, length in enumerate([54, 80, 110, 238, 260])),
    ("map", 54, ""),
    ("cleanup", 150, ""),
    *((f"matrix-{name}", length, name) for name, length in zip("abcd", [2400, 2100, 1700, 1400], strict=True)),
    *((f"live{n}", length, "c") for n, length in enumerate([398, 693, 520, 610])),
]
TIME_SCALE = 100


def skewed(seed: int) -> list[float]:
    """200 lengths with a heavy tail, of which the twenty longest stand together somewhere in the list."""
    draw = random.Random(seed)
    lengths = sorted(round(min(8.0, 0.3 * draw.paretovariate(1.5)), 3) for _ in range(200))
    short, long = lengths[:180], lengths[180:]
    draw.shuffle(short)
    draw.shuffle(long)
    at = draw.randrange(180)
    return short[:at] + long + short[at:]


def makespan(folder: Path, slots: int) -> float:
    (folder / "profiles/local/site.yaml").write_text(
        yaml.dump({"pools": {"local": {"backend": "local", "cpus": slots}}})
    )
    snakemake(folder)
    return json.loads((folder / "runs/evals/ops/collection.json").read_text())["parallel"]["makespan_s"]


def ours(lengths: list[float], known: bool, folder: Path) -> float:
    rows = [{"id": f"r{n}", "command": f"sleep {each}", "expected_s": each * known} for n, each in enumerate(lengths)]
    return makespan(project(folder, *rows), SLOTS)


def one_at_a_time(lengths: list[float], folder: Path) -> float:
    (folder / "lengths").write_text("\n".join(map(str, lengths)))
    return timed(["xargs", "-a", "lengths", f"-P{SLOTS}", "-n1", "sleep"], folder)


def refresh(folder: Path) -> float:
    rows = [
        {
            "id": row_id,
            "command": f"sleep {length / TIME_SCALE}",
            "expected_s": length / TIME_SCALE,
            "provider": provider,
            "depends_on": ["map"] * (row_id == "cleanup"),
        }
        for row_id, length, provider in REFRESH
    ]
    providers = {name: {"targets": ["local", "cloudml"]} for name in "abcd"}
    return makespan(project(folder, *rows, providers=providers), SLOTS)


def run(bench: Bench) -> None:
    for seed in (1, 2, 3):
        lengths = skewed(seed)
        bound = max(max(lengths), sum(lengths) / SLOTS)
        known = {"lower bound": lambda _, bound=bound: bound, "evalshard": partial(ours, lengths, True)}
        bench.compare(f"200 skewed rows, durations known, seed {seed}", known, repeats=1)
        blind = {
            "one row at a time (xargs)": partial(one_at_a_time, lengths),
            "evalshard": partial(ours, lengths, False),
        }
        bench.compare(f"200 skewed rows, durations unknown, seed {seed}", blind, repeats=1)
    lengths = [length for _, length, _ in REFRESH]
    capped = max(sum(length for _, length, each in REFRESH if each == name) / 2 for name in "abcd")
    bound = max(max(lengths), capped, sum(lengths) / SLOTS) / TIME_SCALE
    work = f"a refresh of 25 rows, {sum(lengths) / TIME_SCALE:.0f} s of work"
    bench.compare(work, {"bound from the longest path and the caps": lambda _: bound, "evalshard": refresh}, repeats=1)
