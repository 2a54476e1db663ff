"""Queries SLURM about jobs, and interprets their states. Works without a run, on SLURM 20.11 or later."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from evalshard.backends.base import Cause, Phase, Status, Unreachable

STATES: dict[str, tuple[Phase, Cause]] = {
    "PENDING": ("queued", ""),
    "CONFIGURING": ("queued", ""),
    "POWER_UP_NODE": ("queued", ""),
    "EXPEDITING": ("queued", ""),
    "REQUEUED": ("queued", ""),
    "REQUEUE_FED": ("queued", ""),
    "REQUEUE_HOLD": ("queued", ""),
    "RESV_DEL_HOLD": ("queued", ""),
    "SPECIAL_EXIT": ("queued", ""),
    # Suspended and stopped jobs count as queued, so that their silence is not taken for a stall.
    "SUSPENDED": ("queued", ""),
    "STOPPED": ("queued", ""),
    "RUNNING": ("running", ""),
    "COMPLETING": ("running", ""),
    "RESIZING": ("running", ""),
    "SIGNALING": ("running", ""),
    "STAGE_OUT": ("running", ""),
    # Another cluster of the federation has taken the job, and only that cluster knows its state.
    "REVOKED": ("unknown", ""),
    "COMPLETED": ("ended", ""),
    "FAILED": ("ended", ""),
    "BOOT_FAIL": ("ended", "infrastructure"),
    "NODE_FAIL": ("ended", "infrastructure"),
    "OUT_OF_MEMORY": ("ended", "infrastructure"),
    "PREEMPTED": ("ended", "preemption"),
    "TIMEOUT": ("ended", "timeout"),
    "DEADLINE": ("ended", "timeout"),
    "CANCELLED": ("ended", "cancelled"),
}
# Reasons for which a pending job will never start. PartitionNodeLimit and PartitionConfig are left out, because SLURM
# also gives them while nodes or the partition are down.
NEVER_STARTS = re.compile(
    r"DependencyNeverSatisfied|BadConstraints|PartitionTimeLimit|(Account|QOS)NotAllowed|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|Job's (account|QOS) not permitted to use this partition.*"
)
# Separates fields, which may hold any character. It needs no quoting in a remote shell.
SEPARATOR = "@@f0e1@@"
# Field names of squeue and of sacct. sacct knows StdOut only from 24.05, and dependencies not at all.
_FIELDS = {
    "job_id": ("JobArrayID", "JobID"),
    "raw_id": ("JobID", "JobIDRaw"),
    "name": ("Name", "JobName"),
    "state": ("State", "State"),
    "reason": ("Reason", "Reason"),
    "elapsed": ("TimeUsed", "Elapsed"),
    "stdout": ("STDOUT", ""),
    "stderr": ("STDERR", ""),
    "work_dir": ("WorkDir", "WorkDir"),
    "dependency": ("Dependency", ""),
    "comment": ("Comment", "Comment"),
    "exit": ("exit_code", "ExitCode"),
    "submit": ("SubmitTime", "Submit"),
    "start": ("StartTime", "Start"),
    "end": ("EndTime", "End"),
    "restarts": ("RestartCnt", ""),
    "partition": ("Partition", "Partition"),
    "nodes": ("NodeList", "NodeList"),
    "user": ("UserName", "User"),
    "cluster": ("Cluster", "Cluster"),
    "preempted": ("PreemptTime", ""),
}
_JOB_ID = re.compile(r"\d+(\+\d+|_\d+|_\[[\d,:%.-]+\]?)?")
_NO_ANSWER = re.compile(
    r"^(\w+: )?(error: )?slurm_load_\w+( error)?:.*"
    r"|^(\w+: )?error: .*(timed out|Connection re|Unable to contact|Zero Bytes|Problem talking|persist_conn).*",
    re.MULTILINE,
)
# The SQUEUE_* variables to unset, because a user's own filters would hide jobs from us.
_FILTERS = ("ACCOUNT", "LICENSES", "NAMES", "PARTITION", "PRIORITY", "QOS", "STATES", "USERS")


class NoAccounting(Unreachable):
    """The site keeps no record of jobs, so asking again will not help."""


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    """One job, or one element of an array. What SLURM did not say is empty or None; times are Unix seconds."""

    # 12, or 12_3 in an array; sacct gives elements that never started as one, 12_[4-9].
    job_id: str
    name: str = ""
    # As printed, such as "CANCELLED by 123".
    state: str
    reason: str = ""
    elapsed_s: int | None = None
    stdout: str = ""
    stderr: str = ""
    work_dir: str = ""
    dependency: str = ""
    comment: str = ""
    # 128 plus the signal, if one ended it.
    exit_code: int | None = None
    submitted_at: int | None = None
    started_at: int | None = None
    ended_at: int | None = None
    restarts: int = 0
    partition: str = ""
    nodes: str = ""
    cluster: str = ""
    # SLURM preempted it. It may still have exited by itself within the grace time.
    preempted: bool = False

    @property
    def status(self) -> Status:
        phase, cause = meaning(self.state)
        if phase == "queued":
            reason = self.reason if self.state == "PENDING" else self.state
            # With several partitions, the reason is that of whichever was tried last.
            never_starts = bool(NEVER_STARTS.fullmatch(reason)) and "," not in self.partition
            return Status(phase, reason, "blocked" if never_starts else "", must_stop=never_starts)
        if phase == "ended" and self.preempted and self.state != "COMPLETED":
            return Status(phase, "PREEMPTED", "preemption", self.exit_code)
        return Status(phase, "" if phase == "running" else self.state, cause, self.exit_code)

    def elements(self) -> list["SlurmJob"]:
        """One job for each element that this record stands for."""
        array, _, spans = self.job_id.partition("_[")
        jobs = []
        for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?(?=[,%\]])", spans.partition("%")[0] + "]"):
            numbers = range(int(first), int(last or first) + 1, int(step or 1))
            jobs += [replace(self, job_id=f"{array}_{number}") for number in numbers]
        return jobs if spans else [self]


def meaning(state: str) -> tuple[Phase, Cause]:
    """Map a state to a phase and cause. A truncated state such as `OUT_OF_ME+` counts if it is unambiguous."""
    word = next(iter(state.upper().split()), "")
    if word.endswith("+"):
        meanings = {each for name, each in STATES.items() if name.startswith(word[:-1])}
        return meanings.pop() if len(meanings) == 1 else ("unknown", "")
    return STATES.get(word, ("unknown", ""))


@dataclass(frozen=True)
class Cluster:
    """How SLURM's commands are reached. Every method raises `Unreachable` when it gets no answer."""

    # Goes before each command, such as ("ssh", "login"). Nothing is quoted, so `user` and `name` must be plain words.
    prefix: Sequence[str] = ()
    timeout_s: float = 60
    # One cluster of a multi-cluster site.
    name: str = ""

    def run(
        self, command: str, *arguments: str, environ: Mapping[str, str] | None = None, keep_open: Sequence[int] = ()
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end, whatever its exit code."""
        argv = list(self.prefix)
        if command in ("squeue", "sacct"):
            argv += ["env", *(f"-uSQUEUE_{name}" for name in _FILTERS), "SLURM_TIME_FORMAT=%s", "SLURM_BITSTR_LEN=0"]
        argv += [command, f"--clusters={self.name}"] if self.name else [command]
        argv += arguments
        try:
            done = subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environ,
                pass_fds=keep_open,
                timeout=self.timeout_s,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{command} did not answer within {self.timeout_s:g} s") from None
        except OSError as error:
            raise Unreachable(f"cannot run {argv[0]}: {error.strerror}") from None
        out, err = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        return subprocess.CompletedProcess(argv, done.returncode, out, err)

    def ask(self, command: str, *arguments: str) -> str:
        done = self.run(command, *arguments)
        if "accounting storage is disabled" in done.stderr:
            raise NoAccounting("the site has no accounting")
        # Some versions exit 0 after failing to reach their daemon, even with a part of the answer. A site's wrapper
        # may print the error on either stream, so look before and after the records too.
        first, *later = done.stdout.split(SEPARATOR)
        if lost := _NO_ANSWER.search("\n".join([done.stderr, first, *later[-1:]])):
            raise Unreachable(lost[0].strip())
        if done.returncode or (f"{command}: error:" in done.stderr and not done.stdout.strip()):
            lines = done.stderr.strip().splitlines()
            raise Unreachable(lines[-1] if lines else f"{command} exited with {done.returncode}")
        return done.stdout

    def queue(self, user: str = "") -> list[SlurmJob]:
        """The jobs that the controller knows, by default the caller's. It forgets one MinJobAge after its end."""
        fields = {key: name for key, (name, _) in _FIELDS.items()}
        layout = ",".join(f"{name}:{SEPARATOR}" for name in fields.values())
        whose = f"--user={user}" if user else "--me"
        arguments = [whose, "--all", "--sibling", "--array", "--noheader", "--states=all", f"--Format={layout}"]
        return _without_revoked(list(_parse(self.ask("squeue", *arguments), list(fields))))

    def accounting(self, *, since_s: float = 0, job_ids: Sequence[str] = (), user: str = "") -> list[SlurmJob]:
        """Recorded jobs, by ID or from the last `since_s` seconds. A requeued job appears once for each of its runs."""
        fields = {key: name for key, (_, name) in _FIELDS.items() if name}
        arguments = ["--allocations", "--duplicates", "--federation", "--noheader", "--parsable"]
        arguments += [f"--delimiter={SEPARATOR}", f"--format={','.join(fields.values())}"]
        arguments.append(f"--jobs={','.join(job_ids)}" if job_ids else f"--starttime=now-{int(since_s) + 1}")
        if user:
            arguments.append(f"--user={user}")
        return _without_revoked(list(_parse(self.ask("sacct", *arguments), list(fields))))


def _without_revoked(jobs: list[SlurmJob]) -> list[SlurmJob]:
    """Drop a federation's REVOKED record if the cluster that took the job has a record too."""
    taken = {job.job_id for job in jobs if job.state != "REVOKED"}
    return [job for job in jobs if job.state != "REVOKED" or job.job_id not in taken]


def _parse(text: str, keys: Sequence[str]) -> Iterator[SlurmJob]:
    """Parse records by the separator that ends each field. Fields may hold line breaks, and banners are skipped."""
    values, index = text.split(SEPARATOR)[:-1], 0
    while index + len(keys) <= len(values):
        _, line_break, job_id = values[index].rpartition("\n")
        if _JOB_ID.fullmatch(job_id) and (line_break or not index):
            yield _job(dict(zip(keys, [job_id, *values[index + 1 : index + len(keys)]], strict=True)))
            index += len(keys)
        else:
            index += 1


def _job(fields: Mapping[str, str]) -> SlurmJob:
    def text(key: str) -> str:
        value = fields.get(key, "")
        return "" if value in ("(null)", "None", "None assigned", "N/A") else value

    def number(key: str) -> int | None:
        return int(fields[key]) if fields.get(key, "").isdecimal() else None

    phase = meaning(fields["state"])[0]
    return SlurmJob(
        job_id=fields["job_id"],
        name=fields["name"],
        state=fields["state"],
        reason=text("reason"),
        elapsed_s=seconds(fields["elapsed"]),
        stdout=_log_path(text("stdout"), fields),
        stderr=_log_path(text("stderr"), fields),
        work_dir=text("work_dir"),
        dependency=text("dependency"),
        comment=text("comment"),
        exit_code=_exit_code(fields["exit"]) if phase == "ended" else None,
        submitted_at=number("submit"),
        # Before a job has started or ended, SLURM prints estimates for these two.
        started_at=number("start") if fields["state"] != "PENDING" else None,
        ended_at=number("end") if phase == "ended" else None,
        restarts=number("restarts") or 0,
        partition=text("partition"),
        nodes=text("nodes"),
        cluster=text("cluster"),
        preempted=bool(number("preempted")),
    )


def seconds(duration: str) -> int | None:
    """[days-][hours:]minutes:seconds, as SLURM prints it; None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    if not match:
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def _exit_code(text: str) -> int | None:
    """sacct prints code:signal, and squeue the status as wait(2) gives it."""
    if not re.fullmatch(r"\d+(:\d+)?", text):
        return None
    code, signal = map(int, text.split(":")) if ":" in text else (int(text) >> 8 & 0xFF, int(text) & 0x7F)
    return 128 + signal if 0 < signal < 65 else code


def _log_path(pattern: str, fields: Mapping[str, str]) -> str:
    """Fill in sbatch's file name pattern, which squeue prints as it was given."""
    array, _, element = fields["job_id"].partition("_")
    numbers = {"A": array, "a": element or "4294967294", "j": fields["raw_id"], "n": "0", "t": "0"}
    numbers["r"] = fields.get("restarts", "")
    if element.isdecimal():
        numbers["b"] = element[-1]
    words = {"%": "%", "u": fields["user"], "x": fields["name"]}
    # The script runs on the first node, as in gpu07 of gpu[07-09].
    if first := re.match(r"([\w.-]+)(?:\[(\d+))?", fields["nodes"]):
        words["N"] = first[1] + (first[2] or "")

    def fill(match: re.Match[str]) -> str:
        if match[2] in numbers:
            return numbers[match[2]].zfill(min(10, int(match[1] or 0)))
        return words.get(match[2], match[0])

    # A backslash anywhere turns patterns off, and two stand for one.
    path = re.sub(r"\\(\\?)", r"\1", pattern) if "\\" in pattern else re.sub(r"%(\d{0,2})(.)", fill, pattern)
    return path and os.path.join(fields["work_dir"], path)
