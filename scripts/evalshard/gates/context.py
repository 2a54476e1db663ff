"""What the gates know about one manifest: its rows, its gate records and its current inputs."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from evalshard.driver.locate import locate
from evalshard.driver.request import Request
from evalshard.gates import catalog, conditions, environment
from evalshard.gates.data import DataFile, FileDigestCache, read_data_manifest
from evalshard.gates.options import PER_RUN_KEYS, Options
from evalshard.gates.programs import Program, programs
from evalshard.gates.record_store import GateRecordStore
from evalshard.gates.records import Finding, Gate, Inputs, Record, unchecked
from evalshard.gates.settings import Gates
from evalshard.manifest.forms import Resources
from evalshard.manifest.rows import Manifest, Row
from evalshard.manifest_kinds import NATIVE, kind_named, read_manifest
from evalshard.model import snapshot
from evalshard.model.config import Config
from evalshard.model.layout import Layout
from evalshard.model.named_paths import Project
from evalshard.placement import planner
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.support.errors import UserError, abbreviate
from evalshard.worker.credentials import Mask, key_files_of, within_reach
from evalshard.worker.evidence import now, sha256

SUBJECTS = {
    "protocol": "the protocol",
    "code": "the code",
    "environment": "the environment",
    "data": "the data",
    "access": "the pools or secrets",
    **conditions.SUBJECTS,
}
# Config keys that are left out of the protocol: they cannot change a result, or another subject covers them.
_NOT_PROTOCOL = (*PER_RUN_KEYS, "manifest", "stall", "table", "pathvars", "secrets", "sections")


class RowKind(NamedTuple):
    """What similar rows share; one of them is expected to work and to take as long as the others.

    `pool` is empty if no pool can take them.
    """

    pool: str
    provider: str
    size: Resources
    needs: tuple[str, ...]
    programs: tuple[Program, ...]


class GateContext:
    def __init__(self, request: Request, options: Options) -> None:
        self.options, self.settings = options, request.config.section("gates", Gates)
        if any(pool.RUN_BY_SNAKEMAKE for pool in request.site.pools.values()):
            raise UserError("stock executors cannot enforce approved limits; give a staged run --profile profiles/NAME")
        base, data, manifest = locate(override_config(request, run_root=""), parse=False)
        if data is None:
            request = _as_frozen_in(base, request)
            base, data, manifest = locate(override_config(request, run_root=""), parse=False)
        assert data is not None
        config = request.config
        # The gates folder and each stage's folder are named after this path, which ignores `run_root`.
        self.default_root = base
        self.store = GateRecordStore.at(Path(f"{base}-gates"))
        # The run that the rows were taken from, if the manifest itself can no longer be read.
        self.frozen_in: Path | None = None
        try:
            self.manifest = manifest or read_manifest(Path(config.manifest), data, config.providers)
        except UserError:
            # A run that has started keeps its rows, although a later release may refuse the manifest's text.
            if (frozen := self._frozen_manifest(config, data)) is None:
                raise
            self.manifest = frozen
        self.rows = {row.id: row for row in self.manifest.rows if row.selection == "selected"}
        described = [Path(name).expanduser() for name in (self.settings.environment, self.settings.data) if name]
        not_code = (*request.settings, *described, *catalog.tracked_files(self.settings.results_folder))
        self.request = replace(request, settings=not_code)
        self.digest_cache = FileDigestCache(request.workdir, self.store.folder / "digests.json")

    def _frozen_manifest(self, config: Config, data: bytes) -> Manifest | None:
        """The manifest with the rows that it gave this stage's latest run, if that has the same bytes."""
        started = [each.root for each in reversed(self.store.of(config.stage or "formal", "started"))]
        for root in (Path(each).expanduser() for each in ([config.run_root] if config.run_root else started)):
            if Layout(root).plan.exists() and (run := Run.open(root)).plan.source_manifest_sha256 == sha256(data):
                # The gates look at the whole manifest, whatever the run's scope.
                selection = {"out_of_scope": "selected"} if run.plan.only else {}
                rows = [
                    msgspec.structs.replace(row, selection=selection.get(row.selection, row.selection))
                    for row in run.all_rows.values()
                ]
                self.frozen_in = root
                return Manifest(Path(config.manifest), data, run.plan.manifest_kind, {}, rows)
        return None

    def fresh_root(self, stage: str) -> Path:
        suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
        paths = (Path(f"{self.default_root}-{stage}{suffix}") for suffix in suffixes)
        return next(path for path in paths if not Layout(path).plan.exists() and not Layout(path).attempts.exists())

    @cached_property
    def rows_by_kind(self) -> dict[RowKind, list[Row]]:
        grouped, choice_for = defaultdict(list), planner.chooser(self.request.site.pools)
        for row in self.rows.values():
            pool, provider = "" if row.unrunnable else choice_for(row)[0], row.provider.name if row.provider else ""
            grouped[pool, provider, row.job_size(1), row.needs, programs(row.argv)].append(row)
        return {RowKind(*key): rows for key, rows in grouped.items()}

    @cached_property
    def pools_used(self) -> set[str]:
        """The pools on which rows are placed, and those to which they may overflow."""
        pools = self.request.site.pools
        placed = [(row_kind.pool, rows[0]) for row_kind, rows in self.rows_by_kind.items() if row_kind.pool]
        return {name for pool, row in placed for name in (pool, *planner.overflow_pools(row, pool, pools))}

    @cached_property
    def code_listing(self) -> snapshot.Listing:
        return snapshot.survey(self.request.workdir, self.store.folder, self.request.settings)

    @cached_property
    def environment_spec(self) -> environment.Spec:
        name = self.settings.environment
        return environment.read_spec(Path(name).expanduser()) if name else environment.Spec()

    @cached_property
    def data_files(self) -> list[DataFile]:
        """The data manifest's entries, and the assets."""
        listed = read_data_manifest(Path(self.settings.data).expanduser()) if self.settings.data else []
        frozen = kind_named(self.manifest.kind).assets(
            self.request.config, self.manifest, self.rows, self.request.workdir
        )
        return listed + [DataFile(path=asset.path, sha256=asset.sha256) for asset in frozen.values()]

    @cached_property
    def pythons(self) -> list[environment.Python]:
        """Probe the Python interpreters of the rows that use this machine's files.

        Rows in an image use the image's own Python, which cannot be probed from here.
        """
        pools, workdir = self.request.site.pools, self.request.workdir
        here = [row_kind for row_kind in self.rows_by_kind if row_kind.pool and not pools[row_kind.pool].image_name]
        modules: dict[str, set[str]] = defaultdict(set)
        for row_kind in here:
            for program in row_kind.programs:
                if program.is_python and environment.locate(program.name, workdir):
                    modules[program.name].update(filter(None, [program.module]))
        # A wrapper script most likely calls the Python on the PATH.
        wanted = (
            self.environment_spec.python or self.environment_spec.packages or environment.locate("python3", workdir)
        )
        if fallback := self.environment_spec.interpreter or ("python3" if here and wanted and not modules else ""):
            modules.setdefault(fallback, set())
        return [environment.probe_python(name, sorted(modules[name]), workdir) for name in sorted(modules)]

    @cached_property
    def gpus(self) -> environment.Gpus | None:
        """This machine's GPUs, or None if no local row needs a GPU or CUDA."""
        local = [
            row_kind
            for row_kind in self.rows_by_kind
            if row_kind.pool and self.request.site.pools[row_kind.pool].is_local
        ]
        needed = any(self.environment_spec.cuda or row_kind.size.gpus for row_kind in local)
        return environment.probe_gpus(self.request.workdir) if needed else None

    @cached_property
    def environment(self) -> tuple[dict[str, str], list[Finding]]:
        spec, pools = self.environment_spec, self.request.site.pools
        weights, findings = self.digest_cache.verify("weights", spec.weight_files())
        parts = {"spec": files.digest(spec)} | {f"weights {path}": digest for path, digest in weights.items()}
        for python in self.pythons:
            parts[python.name] = python.version or python.fault
            parts |= {f"{name} in {python.name}": version for name, version in python.packages.items()}
            applicable = spec if spec.interpreter in ("", python.name) else environment.Spec()
            findings += environment.python_findings(applicable, python)
        if (spec.python or spec.packages) and not self.pythons:
            findings.append(unchecked("python", "every row runs in an image, whose packages cannot be seen from here"))
        if gpus := self.gpus:
            parts |= {"GPU": ", ".join(sorted(set(gpus.models))), "GPU driver": gpus.driver, "CUDA": gpus.cuda}
        if spec.cuda:
            findings.append(environment.cuda_finding(spec, gpus) if gpus else unchecked("cuda", "no row runs here"))
        images = {pools[name].image_name for name in self.pools_used}
        # Record a hash of each image's name, because the registry's address is private to the site.
        return parts | {f"image {sha256(image.encode())[:12]}": "used" for image in images if image}, findings

    @cached_property
    def data(self) -> tuple[dict[str, str], list[Finding]]:
        found, findings = self.digest_cache.verify("data", self.data_files)
        listed = sorted(files.digest(entry) for entry in self.data_files)
        return found | ({"the list of data": files.digest(listed)} if listed else {}), findings

    @cached_property
    def conditions(self) -> conditions.GateConditions:
        # Files of the data manifest are covered by the subject `data`, and so are left out like assets.
        listed = [each.path for each in self.data_files]
        project = Project(self.request.workdir, self.store.folder, self.code_listing, listed)
        return conditions.GateConditions(self.store, self.request, self.rows, project)

    def _protocol(self) -> dict[str, str]:
        config = self.request.config
        # Leave out keys that have their default value, so that a key added by a later release changes no digest.
        defaults = Config(manifest=config.manifest)
        keys = [key for key in config.__struct_fields__ if key not in _NOT_PROTOCOL]
        values = {key: getattr(config, key) for key in keys if getattr(config, key) != getattr(defaults, key)}
        values |= {key: each for key, each in config.sections.items() if key != "gates" and each != type(each)()}
        if not self.settings.offline:
            values["gates.offline"] = False
        texts = {key: msgspec.json.encode(value, order="sorted") for key, value in values.items()}
        shown = {f"config {key}": text.decode() if len(text) < 20 else sha256(text) for key, text in texts.items()}
        return {"manifest": sha256(self.manifest.data), **shown}

    @cached_property
    def inputs(self) -> Inputs:
        pools = self.request.site.pools
        access = {f"pool {name}": pools[name].backend for name in self.pools_used}
        parts = {
            "protocol": self._protocol(),
            "code": self.code_listing.code,
            "environment": self.environment[0],
            "data": self.data[0],
            "access": access | {f"secret {name}": "declared" for name in self.request.config.secrets},
            **self.conditions.subjects,
        }
        return {subject: dict(sorted(values.items())) for subject, values in parts.items()}

    @cached_property
    def input_digests(self) -> dict[str, str]:
        return {subject: files.digest(parts) for subject, parts in self.inputs.items()}

    def can_grow(self, start: Record) -> bool:
        """Whether a formal run that had these inputs may gain a revision under today's."""
        config = self.request.config
        fixed = ("environment", "data") if config.redo else ("environment", "data", "code")
        if self.manifest.kind != NATIVE.name or self.changes(self.store, start, fixed):
            return False
        return self.store.inputs(start)["protocol"] | {"manifest": ""} == self.inputs["protocol"] | {"manifest": ""}

    def matches(self, record: Record) -> bool:
        return record.input_digests.items() <= self.input_digests.items()

    def changes(self, store: GateRecordStore, record: Record, subjects: Iterable[str] = SUBJECTS) -> str:
        """Describe how the inputs have changed since the record was written; empty if they have not."""
        changed = [
            each
            for each in subjects
            if each in record.input_digests and record.input_digests[each] != self.input_digests[each]
        ]
        old = store.inputs(record) if changed else {}
        return "; ".join(f"{SUBJECTS[each]} changed ({self._differences(each, old[each])})" for each in changed)

    def _differences(self, subject: str, old: dict[str, str]) -> str:
        if subject == "paths":
            return f"{abbreviate(self.conditions.changed_files(old))}; name a cache or an output under `inputs.ignore`"
        return differences(old, self.inputs[subject])

    @cached_property
    def _mask(self) -> Mask:
        names = {name for row in self.manifest.rows for name in row.env_names}.union(self.request.config.secrets)
        return Mask(
            within_reach(os.environ, names, key_files_of(str(self.request.workdir)), self.request.config.not_secret)
        )

    def masked(self, text: str) -> str:
        return self._mask.whole(text.encode(errors="replace")).decode()

    def record(self, gate: Gate, **values: Any) -> Record:
        """Make a record with the current time and input digests.

        A preflight record leaves out the code and what it runs with: preflight runs no row.
        """
        input_digests = {
            key: digest
            for key, digest in self.input_digests.items()
            if gate != "preflight" or key not in ("code", *conditions.SUBJECTS)
        }
        command = self.masked(self.options.command(gate, "only", "run_root"))
        return Record(gate=gate, at=now(), command=command, input_digests=input_digests, **values)

    def write(self, record: Record, inputs: Inputs | None = None) -> None:
        self.store.add([record], inputs or self.inputs)
        self.conditions.save(record, self.request.workdir)
        self.digest_cache.save()


def override_config(request: Request, **values: Any) -> Request:
    return replace(request, config=msgspec.structs.replace(request.config, **values))


def _as_frozen_in(root: Path, request: Request) -> Request:
    """Point the request at a run's frozen manifest.

    This is for a `manifest` that names the run's own report, which means that run.
    """
    run = Run.open(root)
    layout, frozen = run.layout, run.plan
    own = request.config.run_root or (str(root) if frozen.stage == request.config.stage else "")
    copied = files.read(layout.code_listing, snapshot.Listing).settings
    request = replace(request, settings=(*request.settings, *map(Path, copied)))
    return override_config(request, manifest=str(run.manifest_path), run_root=own)


def differences(old: dict[str, str], new: dict[str, str]) -> str:
    """Name each part that was added, removed or changed, with both values if they are short."""
    changes = []
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        if before is None or after is None:
            changes.append(f"{name} {'added' if before is None else 'removed'}")
        elif before != after:
            readable = max(len(before), len(after)) < 40
            changes.append(f"{name}: {before or 'none'} -> {after or 'none'}" if readable else name)
    return abbreviate(changes)
