"""Drafts a run from its inputs, and freezes it on disk."""

import contextlib
import copy
import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from evalshard.driver import deciding, installers, key_files, matches, reuse
from evalshard.driver.request import Request
from evalshard.evidence import leaks
from evalshard.evidence.shard_results import displace
from evalshard.manifest.rows import Manifest, Row
from evalshard.manifest.table import Table
from evalshard.manifest_kinds import kind_named
from evalshard.model import assets, snapshot
from evalshard.model.layout import Layout
from evalshard.model.plan import Code, Plan, PoolRecord
from evalshard.model.snapshot.names import top_of
from evalshard.placement import durations, planner
from evalshard.placement.site import Site
from evalshard.state.run import Run
from evalshard.support import documents, files
from evalshard.support.errors import UserError
from evalshard.support.filesystem import restrict_like
from evalshard.worker.evidence import now, sha256
from evalshard.worker.scanner import Unsearchable

_ABOVE = re.compile(r"""(?:^|[\s='"])(\.\./[^\s'"\0]+)""")
# Keep these bytes: they are how our own .gitignore is told from a user's, also one from an earlier release.
IGNORE_ALL = b"# A run root is evidence, not source.\n*\n"


@dataclass(frozen=True)
class Draft:
    run: Run
    manifest: Manifest
    sources: dict[Path, bytes]
    # The working directory's files, if `reuse` needed them for the draft. Otherwise they are listed at the freeze.
    listing: snapshot.Listing | None


def pool_records(site: Site) -> dict[str, PoolRecord]:
    return {
        name: PoolRecord(backend=pool.backend, label=pool.label or name, local=pool.is_local, image=pool.image_name)
        for name, pool in site.pools.items()
    }


def draft(request: Request, manifest: Manifest, root: Path) -> Draft:
    """Plan a new run in memory. Nothing is written."""
    config, layout, kind = request.config, Layout(root), kind_named(manifest.kind)
    _refuse_root(layout, request.workdir, manifest.path)
    rows = matches.scoped(manifest, config.only)
    selected = {row.id: row for row in rows if row.selection == "selected"}
    installers.refuse(request, selected.values())
    sources = {layout.manifest(manifest.path.name): manifest.data, layout.frozen_rows: files.encode(rows)}
    if config.only:
        sources[layout.scoped_manifest] = files.pretty(kind.scoped_document(manifest, rows, str(root)))
    wanted = kind.assets(config, manifest, selected, request.workdir)
    bare = Plan(
        run_id=root.resolve().name,
        run_uid=uuid.uuid4().hex,
        created_at=now(),
        manifest_name=manifest.path.name,
        manifest_kind=manifest.kind,
        source_manifest_sha256=sha256(manifest.data),
        scoped_manifest_sha256=sha256(sources[layout.scoped_manifest]) if config.only else "",
        rows_sha256=sha256(sources[layout.frozen_rows]),
        only=config.only,
        rereads_manifest=bool(manifest.outside.files or manifest.outside.matches),
        matches=matches.news(manifest),
        awaits_rows=bool(config.watch),
        packing=kind.packing(config, manifest),
        kind_settings=kind.settings(config, manifest.data, request.workdir),
        purpose=config.purpose,
        stage=config.stage or "",
        secrets=config.secrets,
        not_secret=config.not_secret,
        providers=config.providers,
        code=Code(workdir=str(request.workdir)),
        assets={name: assets.unmeasured(asset) for name, asset in wanted.items()},
        table=table_of(manifest),
        decide=deciding.rule_of(manifest, table_of(manifest)),
        config_table=config.table if config.watch else config.table and checked_table(config.table, rows),
        pools=pool_records(request.site),
        included_row_ids=tuple(selected),
        excluded_row_ids=tuple(row.id for row in rows if row.selection != "selected"),
        command_sha256={row.id: files.digest(row.command) for row in selected.values()},
    )
    listing = earlier = None
    if config.reuse:
        earlier = Path(config.reuse).expanduser()
        old = Run.open(earlier)
        listing = snapshot.survey(request.workdir, root, request.settings)
        frozen = assets.freeze(wanted, request.workdir, old.plan.assets)
        bare = replace(bare, assets=frozen)
        bare = reuse.with_reusable(old, Run(root, bare, rows), config, request.site, listing)
    source, learned = request.timings or durations.learn(root, selected, earlier)
    apart = set(bare.reuse.row_ids if bare.reuse else ())
    placed = planner.place(
        replace(bare, durations_from=source), selected, request.site.pools, learned=learned, apart=apart
    )
    run = Run(root, placed, rows)
    run.manifest_data = manifest.data  # A dry run has no frozen copy to read.
    refuse_credentials(run, manifest)
    return Draft(run, manifest, sources, listing)


def table_of(manifest: Manifest) -> Table:
    table = documents.convert(manifest.document.get("table") or {}, Table, str(manifest.path))
    # During a watch, the rows that have an axis may be yet to come.
    table = table if manifest.outside.may_be_empty else checked_table(table, manifest.rows)
    return deciding.with_repeats(table, deciding.rule_of(manifest, table))


def checked_table(table: Table, rows: Iterable[Row]) -> Table:
    if table != Table():
        table.require_axes({axis: None for row in rows for axis in row.axes})
    return table


def _refuse_root(layout: Layout, workdir: Path, manifest: Path) -> None:
    root = layout.root
    if workdir.is_relative_to(root.resolve()) or re.search(r"[{}]", str(root)):
        raise UserError(f"run_root={root}: name a folder of its own, without braces, such as runs/{manifest.stem}")
    reports = (layout.merged, layout.html, layout.scores)
    taken = [path for path in reports if path.exists() and not path.samefile(manifest)]
    if files.read_if_there(root / ".gitignore") not in (None, IGNORE_ALL):
        taken.append(root / ".gitignore")
    if taken:
        raise UserError(f"{taken[0]} is there already, and a run would overwrite it; give another run_root")


def refuse_credentials(run: Run, manifest: Manifest) -> None:
    # A new run's key files are not known yet. They are compared with the manifest when it is frozen.
    scanner = leaks.Scanner(leaks.all_forbidden_values(run) if run.plan.revision else leaks.forbidden_values(run))
    # The rows also hold what came from files of values, or from a compressed workbook.
    if held := scanner.in_bytes(manifest.data) or scanner.in_bytes(files.encode(manifest.rows)):
        name = min(held)
        row = next((f"row {row.id}: " for row in manifest.rows if scanner.in_bytes(files.encode(row))), "")
        raise UserError(
            f"{manifest.path}: {row}holds the value of {name}, which would be kept in the evidence; "
            f"let the program read ${name} from its environment instead"
        )


def _refuse_credentials_in_code(run: Run, workdir: Path, listing: snapshot.Listing) -> None:
    secrets = leaks.forbidden_values(run)
    if not secrets:
        return
    scanner = leaks.Scanner(secrets)
    for file in sorted({*listing.code, *listing.settings} - {*listing.linked}):
        # Skip an archive that is too large to search. The audit reports it later.
        with contextlib.suppress(Unsearchable):
            if (workdir / file).is_file() and (held := scanner.in_file(str(workdir / file))):
                raise UserError(
                    f"{file} holds the value of {min(held)}, which the snapshot would keep; have git ignore the file"
                )


def _refuse_paths_above(run: Run, workdir: Path, top: Path) -> None:
    for row in run.rows.values():
        command = " ".join([*row.argv, *(word for each in row.services for word in each.argv)])
        if "../" not in command or re.search(r"\bcd ", command):
            continue
        for path in _ABOVE.findall(command):
            if (workdir / path).exists() and not Path(os.path.normpath(workdir / path)).is_relative_to(top):
                raise UserError(
                    f"row {row.id}: {path} is outside the snapshot, which is of {top}; "
                    "give an absolute path, or set snapshot=false"
                )


def claim_root(layout: Layout) -> None:
    layout.ops.mkdir(parents=True, exist_ok=True)
    if not (layout.root / ".gitignore").exists():
        files.write(layout.root / ".gitignore", IGNORE_ALL)


def _restrict(layout: Layout, workdir: Path) -> None:
    """Make the run no more readable than the project. In a folder that holds other files too, close only our own."""
    ours = {layout.ops, layout.root / ".gitignore"}
    if all(path in ours or path.is_symlink() for path in layout.root.iterdir()):
        restrict_like(layout.root, workdir)
    else:
        layout.rows.mkdir(exist_ok=True)
        for folder in (layout.ops, layout.rows):
            restrict_like(folder, workdir)


def _check_code(run: Run, request: Request, listing: snapshot.Listing) -> None:
    """Refuse code that cannot be frozen, and add the project's key files to the run's plan."""
    is_copied = listing.in_git and request.config.snapshot
    if is_copied:
        _refuse_credentials_in_code(run, request.workdir, listing)
        _refuse_paths_above(run, request.workdir, top_of(request.workdir, listing.subfolder))
    key_files.record(run, request.workdir, listing, is_copied=is_copied)


def freeze_again(run: Run, request: Request, listing: snapshot.Listing, revision: int) -> Code:
    """Freeze today's code for a revision, beside the code that the run has."""
    before, today = run.plan, copy.copy(run)
    _check_code(today, request, listing)
    names = {
        key: tuple(sorted({*getattr(before, key), *getattr(today.plan, key)})) for key in ("key_files", "example_keys")
    }
    if (plan := replace(before, **names)) != before:
        run.save(plan)
    return snapshot.take(request.workdir, run.layout.of_code(revision), listing, copy=request.config.snapshot)


def freeze(request: Request, drafted: Draft) -> None:
    """Write the run's sources and snapshot, and then its plan. Without a plan, the next command starts afresh."""
    run, layout = drafted.run, drafted.run.layout
    if layout.plan.exists():
        raise UserError(f"another command has just started {layout.root}; run this one again to resume it")
    listing = drafted.listing or snapshot.survey(request.workdir, layout.root, request.settings)
    kind_named(run.plan.manifest_kind).before_freeze(run, request.config, listing)
    if layout.rows.exists():
        displace(layout, layout.rows)
    _check_code(run, request, listing)
    _restrict(layout, request.workdir)
    for path, data in drafted.sources.items():
        files.write(path, data, durable=True)
    code = snapshot.take(request.workdir, layout, listing, copy=request.config.snapshot)
    run.ledger.refresh()
    frozen = assets.freeze(run.plan.assets, request.workdir, run.plan.assets)
    run.save(replace(run.plan, code=code, assets=frozen))
