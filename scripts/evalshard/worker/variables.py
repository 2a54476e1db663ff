"""The environment variables and ports that a row gets on top of its job's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import slots
from .daemon_guard import LABELLER
from .evidence import attempt_of
from .ranks import Peers
from .redirect import STARTUP
from .reservations import Port

# The variables that Snakemake sets from a rule's threads.
THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def thread_limits(cpus: int, given: Mapping[str, str]) -> dict[str, str]:
    """Return the limits that the user has not `given`. If they gave OpenMP's, the other libraries follow that."""
    if not cpus or given.get("OMP_NUM_THREADS"):
        return {}
    return {name: str(cpus) for name in THREAD_LIMITS if not given.get(name)}


class RowVariables:
    """Prepares one row after another for a lane."""

    def __init__(self, spec: dict[str, Any], peers: Peers | None) -> None:
        self._spec, self._peers = spec, peers
        self._job = dict(os.environb)
        self._master_port, self._own_port = Port(), Port()
        self._sets_master_port = not os.environ.get("MASTER_PORT")
        # The whole environment of the row that was prepared last.
        self.environ = self._job

    def prepare(self, row: dict[str, Any], folder: str, values: dict[str, str]) -> None:
        """Set `environ` for the row, and add its port to the `values` of its placeholders."""
        master_port = self._master_port.free()
        if self._peers:
            master_port, values[slots.PORT] = self._peers.agree_on_ports([master_port, self._own_port.free()])
        elif "uses_port" in row:
            values[slots.PORT] = self._own_port.free()
        self.environ = self._job
        if self._sets_master_port:
            self._job[b"MASTER_PORT"] = master_port.encode()
        self._job[b"EVALSHARD_ATTEMPT"] = b"%d" % attempt_of(self._spec, row)
        self._job[b"EVALSHARD_ROW_ID"] = row["id"].encode()
        self._job[b"EVALSHARD_ROW_DIR"] = os.fsencode(folder)
        if "env" in row or "threads" in row:
            own = {name: slots.fill(value, values) for name, value in row.get("env", {}).items()}
            if "PYTHONPATH" in own:
                # The frozen code stays first, as it does before an inherited PYTHONPATH.
                own["PYTHONPATH"] = python_path(self._spec, own["PYTHONPATH"])
            limits = thread_limits(row.get("threads", 0), {**os.environ, **own})
            self.environ = {**self._job, **{name.encode(): text.encode() for name, text in {**limits, **own}.items()}}
        if "withheld" in row:
            withheld = {name.encode() for name in row["withheld"]}
            self.environ = {name: value for name, value in self.environ.items() if name not in withheld}


def python_path(spec: dict[str, Any], given: str) -> str:
    """Return our start-up folder and the project's import folders, followed by those that the user has `given`."""
    ours = [os.path.normpath(os.path.join(spec["cwd"], path)) for path in spec["python_path"]]
    startup = STARTUP if spec.get("code", {}).get("frozen") or LABELLER in os.environ else ""
    return os.pathsep.join(filter(None, [startup, *ours, given]))
