import json
import os
import subprocess
import sys

import pytest

from evalshard.backends.base import worker_argv, worker_zip
from evalshard.model.spec import AttemptIdentity, Spec, SpecRow
from evalshard.support import files
from evalshard.worker import slots


class Worker:
    """The worker alone, as a node gets it: one zip file and a spec."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        (folder / "worker.zip").write_bytes(worker_zip())

    def prepare(self, *scripts, timeout_s=0, targets=(), views=(), **more):
        rows = tuple(
            SpecRow(
                id=f"r{number}",
                argv=("bash", "-c", script, "bash", slots.slot(slots.ROW_DIR)),
                timeout_s=timeout_s,
                targets=targets,
                views=dict(views),
            )
            for number, script in enumerate(scripts)
        )
        known = {"shard_id": "s01", "attempt": 1, "row_ids": tuple(row.id for row in rows)}
        identity = AttemptIdentity(**dict.fromkeys(AttemptIdentity.__struct_fields__, "") | known)
        values = {"job_name": "job", "target": "local", "stall_s": 60, "heartbeat_s": 1} | more
        spec = Spec(identity=identity, cwd=str(self.folder), out=str(self.out), rows=rows, **values)
        (self.folder / "spec.json").write_bytes(files.encode(spec))

    def start(self, python=sys.executable, **environ):
        argv = worker_argv(python, str(self.folder / "worker.zip"), str(self.folder / "spec.json"))
        return subprocess.Popen(argv, env=os.environ | environ, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    def run(self, *scripts, environ=None, **more):
        self.prepare(*scripts, **more)
        assert self.start(**environ or {}).wait() == 0
        return self.result()

    def text(self, name, row="r0"):
        return (self.out / "rows" / row / name).read_text()

    def result(self, row="r0"):
        return json.loads(self.text("row_result.json", row))

    def marker(self):
        return json.loads((self.out / "marker.json").read_text())


@pytest.fixture
def worker(tmp_path):
    return Worker(tmp_path)
