"""The one row type that every manifest form becomes."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from evalshard.manifest.forms import Resources
from evalshard.manifest.outside import Outside
from evalshard.manifest.score_mapping import ScoreMapping
from evalshard.worker import slots

MAX_ROWS = 1_000_000
MAX_COMMAND_BYTES = 1 << 30
Selection = Literal["selected", "unselected", "out_of_scope"]


class ProviderUse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A row's use of a provider."""

    name: str
    targets: tuple[str, ...]
    env: tuple[str, ...] = ()
    max_active: int | None = None
    external: bool = False

    @property
    def local_only(self) -> bool:
        return self.external or self.targets == ("local",)


class Service(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """A service as one row has filled it in. Rows whose services are equal can share a copy of each."""

    name: str
    # Empty for one that is already running at `url`. NULs enclose placeholders, as in a row.
    argv: tuple[str, ...] = ()
    url: str = ""
    health_url: str = ""
    health_status: tuple[int, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    reads: tuple[str, ...] = ()
    timeout_s: float = 600
    silence_s: float = 30
    # The limit on its threads; 0 is none.
    threads: int = 0
    # What a copy occupies. One with a `url` has no copy, and occupies nothing.
    resources: Resources = Resources()
    max_rows: int = 1
    # 0 is no limit.
    max_copies: int = 0
    secrets: tuple[str, ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        return (*self.argv, *(value for _, value in self.env))


class Row(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A row with its matrix and defaults applied. In `argv` and `env`, NULs enclose placeholders filled at launch."""

    id: str
    argv: tuple[str, ...]
    env: dict[str, str] = {}
    axes: dict[str, str] = {}
    # All rows that it waits for, and those among them that need not pass.
    depends_on: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    # The rows that each GLOB or @GLOB of a `${GLOB:FILE}` matches, in the manifest's order.
    globbed: dict[str, tuple[str, ...]] = {}
    # The paths and the globs of the manifest's `inputs`.
    reads: tuple[str, ...] = ()
    ignored_inputs: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    services: tuple[Service, ...] = ()
    scene: str = ""
    scores: str = ""
    # How to read the files that `scores` matches, if the manifest says.
    score_mapping: ScoreMapping | None = None
    resources: Resources | None = None
    # The memory of its further attempts, one after each time that it runs out.
    more_mem_mb: tuple[int, ...] = ()
    # How many automatic attempts it gets, by failure class.
    retries: dict[str, int] = {}
    # Whether the manifest states its `cpus`, which then limit its threads.
    states_cpus: bool = False
    timeout_s: float = 0
    expected_s: float = 0
    provider: ProviderUse | None = None
    secrets: tuple[str, ...] = ()
    concurrency_group: str = ""
    optional: bool = False
    selection: Selection = "selected"
    # The path of its match on each `glob` axis.
    matched: tuple[str, ...] = ()
    # Why the row cannot run on any site, if the manifest shows that.
    unrunnable: str = ""

    @property
    def size(self) -> Resources:
        return self.resources or SMALLEST

    @property
    def started_services(self) -> tuple[Service, ...]:
        """The services of which its job starts a copy."""
        return tuple(each for each in self.services if not each.url) if self.services else ()

    def as_job(self, lanes: int) -> "Row":
        """The row with the resources of a whole job in place of its own, which is what a pool is asked for."""
        if lanes == 1 and not self.services:
            return self
        size = self.job_size(lanes)
        needs = (*self.needs, "gpu") if size.gpus and "gpu" not in self.needs else self.needs
        return replace(self, resources=size, needs=needs)

    def job_size(self, lanes: int) -> Resources:
        """What a job needs to hold the row's services and to run `lanes` such rows at once."""
        if lanes == 1 and not self.services:
            return self.size
        parts = [(self.size, lanes), *((each.resources, 1) for each in self.started_services)]
        return Resources(
            cpus=sum(size.cpus * times for size, times in parts),
            gpus=sum(math.ceil(size.gpu_share * times) for size, times in parts),
            mem_mb=sum(size.mem_mb * times for size, times in parts),
            nodes=self.size.nodes,
        )

    @property
    def command(self) -> list[str]:
        return [slots.fill(argument) for argument in self.argv]

    @property
    def texts(self) -> tuple[str, ...]:
        """All that may name a file or hold a placeholder: the arguments and variables of it and of its services."""
        own = (*self.argv, *self.env.values()) if self.env else self.argv
        return (*own, *(text for each in self.services for text in each.texts)) if self.services else own

    @property
    def uses_port(self) -> bool:
        return f"{slots.PORT}\0" in "".join((*self.argv, *self.env.values()))

    @property
    def uses_state_dir(self) -> bool:
        return f"{slots.STATE_DIR}\0" in "".join(self.texts)

    def at_memory_step(self, step: int) -> "Row":
        """The row as it is sent after it has run out of memory `step` times."""
        steps = self.more_mem_mb[:step]
        return replace(self, resources=replace(self.size, mem_mb=steps[-1])) if steps else self

    @property
    def service_reads(self) -> tuple[str, ...]:
        return tuple(path for each in self.services for path in each.reads) if self.services else ()

    @property
    def all_reads(self) -> tuple[str, ...]:
        return self.reads + self.service_reads

    @property
    def own_env_names(self) -> tuple[str, ...]:
        """The declared variables that its command gets."""
        return self.secrets + self.provider.env if self.provider else self.secrets

    @property
    def service_secrets(self) -> tuple[str, ...]:
        return tuple(name for each in self.services for name in each.secrets) if self.services else ()

    @property
    def env_names(self) -> tuple[str, ...]:
        """The declared variables that its job needs."""
        return self.own_env_names + self.service_secrets

    @property
    def must_pass(self) -> tuple[str, ...]:
        """The producers without which it is blocked."""
        return tuple(filterfalse(set(self.after).__contains__, self.depends_on)) if self.after else self.depends_on

    @property
    def summed_up(self) -> set[str]:
        """The producers that it names by `after` or `${GLOB:FILE}`. It runs again when one of them does."""
        return set(self.after).union(*self.globbed.values())

    @property
    def gathered(self) -> dict[str, tuple[tuple[str, ...], str]]:
        """The matching rows and the file of each `${GLOB:FILE}` and `${@GLOB:FILE}`."""
        named = self._references if self.globbed else ()
        return {input_name(glob, file): (self.globbed[glob], file) for glob, file in named if glob in self.globbed}

    @property
    def inputs(self) -> list[tuple[str, str]]:
        """The producer and file of each `${ROW:FILE}`."""
        return [each for each in self._references if each[0] not in self.globbed] if self.depends_on else []

    @property
    def gathered_files(self) -> list[tuple[str, str]]:
        """The producer and file of each row that a `${GLOB:FILE}` matches."""
        return [(each, file) for producers, file in self.gathered.values() for each in producers]

    @property
    def _references(self) -> list[tuple[str, str]]:
        names = [name for text in self.texts for name in slots.names(text)]
        return [name[2:-1].partition(":")[::2] for name in names if name.startswith("${")]


SMALLEST = Resources()


def input_name(producer: str, file: str) -> str:
    return f"${{{producer}:{file}}}"


def narrow(rows: list[Row], keep: set[str]) -> list[Row]:
    return [
        row if row.id in keep or row.selection != "selected" else replace(row, selection="out_of_scope") for row in rows
    ]


@dataclass(frozen=True)
class Manifest:
    path: Path
    data: bytes
    kind: str
    document: dict[str, Any]
    rows: list[Row]
    # The run folder that the manifest itself names, if its kind does.
    run_root: str = ""
    outside: Outside = field(default_factory=Outside)
    # The rows that are left out of `rows` until a watch has ended.
    postponed: Collection[str] = ()
