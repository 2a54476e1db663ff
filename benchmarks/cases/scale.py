"""Each feature through its command, small and large: time, memory and files."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml
from cases.local import KEYS, echo_project
from harness import BIN, ENVIRON, Bench, project, snakemake, timed

SIZES = (10_000, 100_000)


def peak_mb(argv: list[str | Path], folder: Path) -> int:
    """From a small process, since a child's peak starts at the size of its parent."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([BIN / "python", "-c", measure, *argv], cwd=folder, env=ENVIRON)) >> 10


def evalshard(folder: Path, *arguments: str, env: dict[str, str] | None = None) -> float:
    return timed([BIN / "evalshard", *arguments], folder, env or {})


def write_forms(folder: Path, count: int) -> list[str]:
    rows = [
        {"id": f"r{n}", "command": f"run --model 'm {n % 7}' --seed {n} --out {{row_dir}}", "timeout_s": 60}
        for n in range(count)
    ]
    lines = ["id,command,timeout_s", *(",".join(map(str, row.values())) for row in rows)]
    harness_rows = [{"row_id": row["id"], "command": ["run", f"output_dir=out/rows/{row['id']}"]} for row in rows]
    forms = {
        "listed.yaml": yaml.dump({"rows": rows}, Dumper=yaml.CSafeDumper),
        "listed.json": json.dumps({"rows": rows}),
        "sheet.csv": "\n".join(lines),
        "roboclaws.json": json.dumps(
            {"schema": "roboclaws_eval_harness_manifest_v1", "output_dir": "out", "rows": harness_rows}
        ),
    }
    for name, text in forms.items():
        (folder / name).write_text(text)
    return ["evals.yaml", *forms]


def many_rows(folder: Path, count: int) -> dict[str, str]:
    echo_project(folder, count)
    times = {
        f"dry run, {name}": snakemake(folder, "-n", "--config", f"manifest={name}")
        for name in write_forms(folder, count)
    }
    memory = peak_mb([BIN / "snakemake", "--profile", "profiles/local", "-n"], folder)
    times |= {"run": snakemake(folder), "resume": snakemake(folder)}
    times |= {command: evalshard(folder, command, "runs/evals") for command in ("status", "check")}
    times["check, scanning for three credentials"] = evalshard(folder, "check", "runs/evals", env=KEYS)
    inodes = {path.lstat().st_ino for path in (folder / "runs").rglob("*")}
    figures = {name: f"{seconds:.2f} s" for name, seconds in times.items()}
    return figures | {"dry run, memory": f"{memory} MB", "inodes for each row": f"{len(inodes) / count:.2f}"}


def large_files(bench: Bench, folder: Path) -> None:
    with (folder / "weights.bin").open("wb") as file:
        for _ in range(1024):
            file.write(os.urandom(1 << 20))
    project(folder, {"id": "a", "command": "cp weights.bin {row_dir}"})
    times = {
        "cp and sha256sum, for scale": timed(["sh", "-c", "cp weights.bin copy && sha256sum copy"], folder),
        "run that leaves it": snakemake(folder),
        "check": evalshard(folder, "check", "runs/evals"),
        "check, scanning for three credentials": evalshard(folder, "check", "runs/evals", env=KEYS),
    }
    for name, seconds in times.items():
        bench.note("1 GB of artifacts", name, f"{seconds:.2f} s")
    loud = {"id": "loud", "shell": "head -c 768M weights.bin | base64; grep VmHWM /proc/$PPID/status >&2"}
    (folder / "loud.yaml").write_text(yaml.dump({"rows": [loud]}))
    seconds = snakemake(folder, "--config", "manifest=loud.yaml", env=KEYS)
    peak_kb = int((folder / "runs/loud/rows/loud/stderr.log").read_text().split()[-2])
    bench.note("a row that prints 1 GB", "masking three credentials", f"{seconds:.2f} s, worker at {peak_kb >> 10} MB")


def run(bench: Bench) -> None:
    figures = []
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            figures.append(many_rows(Path(folder), count))
    for name in figures[0]:
        bench.note("10,000 and 100,000 rows", name, " and ".join(each[name] for each in figures))
    with tempfile.TemporaryDirectory() as folder:
        large_files(bench, Path(folder))
    unpacked = {"evalshard": lambda folder: snakemake(echo_project(folder, 2000), "--config", "packing=none")}
    bench.compare("2,000 one-row shards", unpacked, repeats=1)
    bench.compare("evalshard --help", {"evalshard": lambda folder: evalshard(folder, "--help")})
