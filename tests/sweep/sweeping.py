"""Runs `evalshard sweep` in this process, and picks things out of its JSON."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import pytest
import yaml

from evalshard import cli


class Result(dict):
    code = None

    def job(self, job_id, cluster=None):
        (job,) = [job for job in self["jobs"] if job["job_id"] == job_id and cluster in (None, job["cluster"])]
        return job

    def flags(self):
        return {job["job_id"]: job["flags"] for job in self["jobs"] if job["flags"]}

    def findings(self, flag, section="attention"):
        return [finding for finding in self[section] if finding["flag"] == flag]

    def finding(self, flag, section="attention"):
        (finding,) = self.findings(flag, section)
        return finding


class Sweeps:
    def __init__(self, folder):
        self.file, self.logs = folder / "clusters.yaml", folder / "sweeps"
        self.configure()

    def configure(self, clusters=None, *, main=None, **more):
        clusters = clusters or {"main": {"backend": "slurm", **(main or {})}}
        self.file.write_text(yaml.safe_dump({"clusters": clusters, **more}, sort_keys=False))

    def run(self, *arguments):
        out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
            cli.main(["sweep", *map(str, ("--clusters", self.file, "--log-dir", self.logs, *arguments))])
        return stop.value.code, out.buffer.getvalue().decode() + err.getvalue()

    def __call__(self, *arguments):
        code, text = self.run("--json", *arguments)
        assert code != 2, text
        result = Result(json.loads(text))
        result.code = code
        return result
