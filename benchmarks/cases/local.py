"""Many tiny rows on this machine, beside the tools that people use for that today. Needs GNU parallel."""

from functools import partial
from pathlib import Path

from harness import BIN, LAST_RELEASE, Bench, commit_all, installed, peers, project, snakemake, timed

CORES = "2"
KEYS = {f"KEY{number}_TOKEN": f"bench-{number}-0123456789abcdef" for number in range(3)}
TUNED = [
    "--cores",
    CORES,
    "--scheduler",
    "greedy",
    "--max-jobs-per-timespan",
    "100000/1s",
    "--nolock",
    "--drop-metadata",
    "--quiet",
    "all",
]
RULE_PER_ROW = """
rule all:
    input: expand("out/{i}.log", i=range(%d))
rule row:
    output: "out/{i}.log"
    shell: "/bin/echo {wildcards.i} > {output} 2>&1"
"""
HYPERQUEUE = """
import sys
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster() as cluster:
    cluster.start_worker(WorkerConfig(cores=2))
    client, job, before = cluster.client(), Job(), []
    for i in range(int(sys.argv[1])):
        task = job.program(["/bin/echo", str(i)], stdout=f"out/{i}.out", stderr=f"out/{i}.err", deps=before)
        before = [task] if sys.argv[2] == "True" else []
    assert client.wait_for_jobs([client.submit(job)])
"""


def echo_project(folder: Path, rows: int) -> Path:
    return project(folder, {"id": "r{i}", "matrix": {"i": {"range": [0, rows]}}, "command": "/bin/echo {i}"})


def ours(rows: int, folder: Path, *arguments: str) -> float:
    return snakemake(echo_project(folder, rows), "--cores", CORES, *arguments)


def with_inputs(folder: Path) -> Path:
    """Rows whose commands are as long as a harness's, and name a model and a data folder, which are then watched."""
    matrix = {"model": [*"abcd"], "task": {"range": [0, 25]}, "seed": {"range": [0, 100]}}
    command = (
        "/bin/echo --model_args pretrained=models/{model},dtype=bfloat16 --tasks task_{task} --include_path data "
        "--gen_kwargs temperature=0.7,top_p=0.95 --seed={seed} --output_path {row_dir}/out.json"
    )
    project(folder, {"id": "{model}-{task}-{seed}", "matrix": matrix, "command": command})
    for name in ("data", *(f"models/{model}" for model in matrix["model"])):
        (folder / name).mkdir(parents=True)
        (folder / name / "contents").write_text(name)
    return folder


def further_checks(bench: Bench) -> None:
    """Most users have credentials in their environment, for which each file is searched, and rows that read files."""
    contenders = {
        "evalshard": partial(ours, 10_000),
        "with three credentials": lambda folder: snakemake(echo_project(folder, 10_000), "--cores", CORES, env=KEYS),
        "and two inputs for each row": lambda folder: snakemake(with_inputs(folder), "--cores", CORES, env=KEYS),
    }
    bench.compare("10,000 /bin/echo rows", contenders)


def piped(command: str, rows: int, folder: Path) -> float:
    return timed(["sh", "-c", f"seq {rows} | {command}"], folder)


def rule_per_row(rows: int, folder: Path, *arguments: str) -> float:
    """In an environment of its own, so that it does not pay for importing our plugins."""
    (folder / "Snakefile").write_text(RULE_PER_ROW % rows)
    return timed([peers("snakemake==9.27.*") / "snakemake", *arguments, *TUNED], folder)


def hyperqueue(rows: int, folder: Path, is_chain: bool = False) -> float:
    return timed([peers("hyperqueue") / "python", "-c", HYPERQUEUE, str(rows), str(is_chain)], folder)


def one_job(folder: Path) -> float:
    (folder / "Snakefile").write_text('rule one:\n    output: "one"\n    shell: "touch {output}"\n')
    return timed([BIN / "snakemake", *TUNED], folder)


def resumed(folder: Path) -> float:
    ours(10_000, folder)
    return snakemake(folder)


def in_git(commit: str, folder: Path) -> float:
    programs = installed(commit)
    timed([programs / "evalshard", "init", "."], folder)
    (folder / "evals.yaml").write_text(
        "rows: [{id: 'r{i}', matrix: {i: {range: [0, 10000]}}, command: '/bin/echo {i}'}]"
    )
    commit_all(folder)
    return timed([programs / "snakemake", "--profile", "profiles/local", "--cores", CORES], folder)


def releases(bench: Bench) -> None:
    """Both are installed alike, since what else is installed changes how long Snakemake takes to start."""
    contenders = {"release 0.2.0": partial(in_git, LAST_RELEASE), "the last commit": partial(in_git, "HEAD")}
    bench.compare("10,000 /bin/echo rows in a git project", contenders)


def parallel(rows: int, folder: Path) -> float:
    return piped("parallel --will-cite -j2 --joblog joblog --results results /bin/echo {} > /dev/null", rows, folder)


def few_rows(bench: Bench) -> None:
    """Such a run is mostly start-up, which the development packages would slow. So it uses the last commit."""

    def last_commit(rows: int, folder: Path) -> float:
        return snakemake(echo_project(folder, rows), "--cores", CORES, programs=installed("HEAD"))

    few = {"evalshard": last_commit, "GNU parallel": parallel, "rule-per-row Snakemake": rule_per_row}
    bench.compare("1,000 /bin/echo rows", {name: partial(each, 1_000) for name, each in few.items()})


def run(bench: Bench) -> None:
    releases(bench)
    xargs = partial(piped, "xargs -P2 -n1 /bin/echo > /dev/null")
    many = {"evalshard": ours, "xargs -P2, keeps nothing": xargs, "GNU parallel": parallel, "HyperQueue": hyperqueue}
    bench.compare("10,000 /bin/echo rows", {name: partial(each, 10_000) for name, each in many.items()})
    further_checks(bench)
    few_rows(bench)
    bench.compare(
        "dry run",
        {
            "evalshard, 100,000 rows": lambda folder: ours(100_000, folder, "-n"),
            "rule-per-row Snakemake, 10,000 rows": lambda folder: rule_per_row(10_000, folder, "-n"),
        },
    )
    bench.compare("resume of a finished 10,000-row run", {"a one-job Snakemake run": one_job, "evalshard": resumed})
