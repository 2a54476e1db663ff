"""A stand-in for squeue and sacct, which prints the jobs that a test gives it. The lab tests use the real ones."""

import io
import time

from evalshard.backends.slurm.queries import _FIELDS, SEPARATOR
from sweep import trainer

_SCRIPT = """#!/bin/sh
echo "$0 $*" >> "$0.calls"
[ ! -e "$0.fault" ] || . "$0.fault"
exec cat "$0.out"
"""


def log_of(scenario):
    """Both streams in one file, as SLURM keeps them."""
    log = io.StringIO()
    bar = scenario(log, log) if callable(scenario) else trainer.train(*scenario, log, log)
    text = log.getvalue()
    bar.close()
    return text


class Slurm:
    def __init__(self, folder):
        self.bin, self.work, self.jobs = folder / "bin", folder / "work", {}
        self.bin.mkdir(parents=True)
        self.work.mkdir()
        for command in ("squeue", "sacct"):
            (self.bin / command).write_text(_SCRIPT)
            (self.bin / command).chmod(0o755)
        self.save()

    def add(self, name, state="RUNNING", log=None, *, job_id="", ago=0, elapsed=300, where=(0, 1), **fields):
        """`log` is text or a scenario's name. `where` says which of squeue and sacct know the job."""
        job_id, end = job_id or str(100 + len(self.jobs)), int(time.time() - ago)
        path = self.work / f"slurm-{job_id}.out"
        if log is not None:
            path.write_text(log_of(trainer.SCENARIOS[log]) if log in trainer.SCENARIOS else log)
        start = end if state == "PENDING" else end - elapsed
        self.jobs[job_id] = {
            "job_id": job_id,
            "raw_id": job_id,
            "name": name,
            "state": state,
            "where": where,
            "submit": start,
            "start": start,
            "end": end,
            "elapsed": f"{elapsed // 60}:{elapsed % 60:02d}",
            "stdout": path,
            "work_dir": self.work,
            "exit": "1:0" if state == "FAILED" else "0:0",
            **fields,
        }
        return job_id

    def save(self):
        for index, command in enumerate(("squeue", "sacct")):
            keys = [key for key, names in _FIELDS.items() if names[index]]
            jobs = (job for job in self.jobs.values() if index in job["where"])
            lines = ("".join(f"{job.get(key, '')}{SEPARATOR}" for key in keys) + "\n" for job in jobs)
            (self.bin / f"{command}.out").write_text("".join(lines))

    def fault(self, command, script=""):
        (self.bin / f"{command}.fault").write_text(script)

    def calls(self):
        return [line for path in self.bin.glob("*.calls") for line in path.read_text().splitlines()]
