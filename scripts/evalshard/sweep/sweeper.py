"""One sweep from start to end, and what is kept of it: the dated log, and the memory that moves each window on."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from evalshard import files
from evalshard.errors import Refusal
from evalshard.sweep import output
from evalshard.sweep.conclude import conclude
from evalshard.sweep.gather import Gathered, Gatherer, open_flags
from evalshard.sweep.harvest import Tracker
from evalshard.sweep.hosts import Deadline
from evalshard.sweep.judge import judge
from evalshard.sweep.model import Job, Memory, Sweep
from evalshard.sweep.settings import Settings
from evalshard.worker.credentials import Mask, credentials

FIRST_WINDOW_S = 86400
# How long an ended job still lends signals to its chain, and counts towards a recurring failure.
REMEMBER_S = 7 * 86400
# A query that keeps to its own limit gets to say what went wrong.
GRACE_S = 1.0


def default_folder(clusters_file: Path | None) -> Path:
    """Two files may give one name to different clusters, so each has a folder of its own."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    if clusters_file is None:
        return state / "evalshard/sweep/default"
    return state / "evalshard/sweep" / f"{clusters_file.stem}-{files.digest(os.fsencode(clusters_file.resolve()))[:8]}"


class Sweeper:
    def __init__(self, settings: Settings, folder: Path, base: Path) -> None:
        """`folder` holds the logs and the memory. `base` is where the globs of `runs` start."""
        self.settings, self.folder, self.base = settings, folder, base
        self._memory_path = folder / "memory.json"
        self._memories: dict[str, Memory] = {}
        self.log = folder / f"{datetime.now(UTC):%Y-%m-%d}.md"

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for a sweep that is under way. Windows move on only if this one gets to its end."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                data = files.read_if_there(self._memory_path) or b"{}"
                self._memories = msgspec.json.decode(data, type=dict[str, Memory])
            except (msgspec.DecodeError, UnicodeError) as error:
                raise Refusal(f"{self._memory_path} is damaged ({error}); delete it, and sweep with --since") from None
            yield
            files.write(self._memory_path, files.encode(self._memories), durable=True, mode=0o600)

    def sweep(self, since_s: float | None = None, tracker: Tracker | None = None) -> Sweep:
        now = time.time()
        for name in self.settings.clusters:
            self._memories.setdefault(name, Memory(since_unix=now - FIRST_WINDOW_S))
        clusters = self._gather(float("inf") if since_s is None else now - since_s, tracker)
        mask = Mask(credentials(os.environ))
        for found in clusters.values():
            for job in found.jobs:
                if job.traceback:
                    job.exception, job.traceback = _masked(mask, job.exception), _masked(mask, job.traceback)
            judge(found, self.settings)
        attention, notes = conclude(clusters, self.settings)
        if tracker:
            troubles, harvested = tracker.harvest(clusters)
            attention, notes = attention + troubles, notes + harvested
        sweep = Sweep(
            at=datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds"),
            clusters={name: found.report for name, found in clusters.items()},
            jobs=[job for found in clusters.values() for job in found.jobs],
            attention=attention,
            notes=notes,
        )
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write("\n".join(output.markdown(sweep, self.settings)) + "\n")
        for name, found in clusters.items():
            if found.report.state == "ok":
                self._memories[name] = Memory(since_unix=now, jobs=_worth_keeping(found, now))
        return sweep

    def _gather(self, relist_unix: float, tracker: Tracker | None) -> Mapping[str, Gathered]:
        gatherers = {}
        for name in self.settings.clusters:
            wanted = tracker.wanted(name) if tracker else []
            gatherers[name] = Gatherer(name, self.settings, self._memories[name], relist_unix, wanted, self.base)
        done: dict[str, Gathered] = {}

        def work(name: str) -> None:
            try:
                done[name] = gatherers[name].gather()
            except Exception as error:
                # An answer that nobody foresaw must not cost the other clusters their sweep.
                done[name] = gatherers[name].unknown(f"its answer could not be understood: {error!r}")

        # Daemons, since a client that hangs cannot be interrupted.
        threads = {name: threading.Thread(target=work, args=(name,), daemon=True) for name in gatherers}
        limits = {name: cluster.timeout_s for name, cluster in self.settings.clusters.items()}
        deadlines = {name: Deadline(limit + GRACE_S) for name, limit in limits.items()}
        for thread in threads.values():
            thread.start()
        for name, thread in threads.items():
            thread.join(deadlines[name].left_s)
        return {
            name: done.get(name) or gatherer.unknown(f"no answer within {limits[name]:g} s")
            for name, gatherer in gatherers.items()
        }


def _masked(mask: Mask, text: str) -> str:
    return mask.whole(text.encode()).decode(errors="replace")


def _worth_keeping(found: Gathered, now: float) -> list[Job]:
    kept = []
    for job in found.jobs + found.earlier:
        ended_unix = job.ended_unix or now
        if not job.ended or now - ended_unix < REMEMBER_S or open_flags(job):
            kept.append(msgspec.structs.replace(job, traceback="", ended_unix=ended_unix if job.ended else 0))
    return kept
