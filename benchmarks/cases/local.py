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


def with_credentials(bench: Bench) -> None:
    """Most users have some in their environment, and then every file is searched for them."""

    def searched(folder: Path) -> float:
        return snakemake(echo_project(folder, 10_000), "--cores", CORES, env=KEYS)

    bench.compare("10,000 /bin/echo rows", {"no credential": partial(ours, 10_000), "three credentials": searched})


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


def run(bench: Bench) -> None:
    releases(bench)
    parallel = partial(piped, "parallel --will-cite -j2 --joblog joblog --results results /bin/echo {} > /dev/null")
    xargs = partial(piped, "xargs -P2 -n1 /bin/echo > /dev/null")
    many = {"evalshard": ours, "xargs -P2, keeps nothing": xargs, "GNU parallel": parallel, "HyperQueue": hyperqueue}
    bench.compare("10,000 /bin/echo rows", {name: partial(each, 10_000) for name, each in many.items()})
    with_credentials(bench)
    few = {"evalshard": ours, "GNU parallel": parallel, "rule-per-row Snakemake": rule_per_row}
    bench.compare("1,000 /bin/echo rows", {name: partial(each, 1_000) for name, each in few.items()})
    bench.compare(
        "dry run",
        {
            "evalshard, 100,000 rows": lambda folder: ours(100_000, folder, "-n"),
            "rule-per-row Snakemake, 10,000 rows": lambda folder: rule_per_row(10_000, folder, "-n"),
        },
    )
    bench.compare("resume of a finished 10,000-row run", {"a one-job Snakemake run": one_job, "evalshard": resumed})
