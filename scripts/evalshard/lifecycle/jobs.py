"""Builds what a worker is given and what a backend is sent."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from evalshard.backends.base import Backend, Context, Job
from evalshard.backends.pool import Pool
from evalshard.lifecycle import state_dirs
from evalshard.lifecycle.views import views_of
from evalshard.manifest.rows import Row, input_name
from evalshard.manifest_kinds import kind_named
from evalshard.model.config import Config
from evalshard.model.plan import Shard
from evalshard.model.receipts import AttemptOpened
from evalshard.model.snapshot.names import top_of
from evalshard.model.spec import Spec, SpecCode, SpecRow, SpecService
from evalshard.state.history import Attempt
from evalshard.state.run import Run
from evalshard.support import files

HEARTBEAT_S = 30.0


def connect(run: Run, name: str, pool: Pool, wake: Callable[[], None] = lambda: None) -> Backend:
    """The backend through which this run reaches the pool of that name."""
    links = kind_named(run.plan.manifest_kind).image_links(run)
    return pool.connect(Context(name, run.layout, run.plan, wake, links))


def job_name(run: Run, shard_id: str, attempt: int) -> str:
    """A name that is a valid DNS label. It includes the run's random ID, since two run folders can share a name."""
    readable = re.sub(r"[^a-z0-9]+", "-", run.plan.run_id.lower())[:20].strip("-")
    return "-".join(filter(None, ["es", readable, run.plan.run_uid[:10], shard_id, f"a{attempt}"]))


def make_spec(
    run: Run,
    config: Config,
    shard: Shard,
    row_ids: Sequence[str],
    pool: Pool,
    inputs: Mapping[str, str] = {},
    environ: Mapping[str, str] = {},
    repeat_limit: int = 0,
    *,
    lanes: int = 1,
    number: int = 1,
) -> Spec:
    """`number` is that of the attempt within its shard."""
    first_row = run.representative_row(shard)
    rows = [run.rows[row_id] for row_id in row_ids]
    declared = tuple(dict.fromkeys(name for row in (first_row, *rows) for name in row.env_names))
    own = tuple(dict.fromkeys([*config.secrets, *declared]))
    private = [name for name in declared if name not in config.secrets]
    return Spec(
        identity=run.attempt_identity(shard.shard_id, number, row_ids, shard.pool),
        job_name=job_name(run, shard.shard_id, number),
        target=pool.target,
        cwd=str(run.workdir),
        out=str(run.layout.attempt(shard.shard_id, number).absolute()),
        inputs=dict(inputs),
        python_path=run.plan.code.python_path,
        code=_spec_code(run) if run.watches_code else msgspec.UNSET,
        code_revision=shard.code or msgspec.UNSET,
        environ={"EVALSHARD_ATTEMPT": str(number), **environ},
        secrets=own,
        withheld=tuple(name for name in run.env_names if name not in own),
        not_secret=run.not_secret,
        key_files=run.key_files,
        repeat_limit=repeat_limit,
        lanes=lanes,
        gives_up_rows=pool.SHARES_DISK and not pool.RUN_BY_SNAKEMAKE and first_row.size.nodes == 1,
        state_dirs=state_dirs.for_rows(run, row_ids),
        stall_s=config.stall.after_s,
        heartbeat_s=min(HEARTBEAT_S, config.stall.after_s / 5),
        nodes=first_row.size.nodes,
        gpus=1 / first_row.size.rows_per_gpu if first_row.size.rows_per_gpu > 1 else first_row.size.gpus,
        services=_spec_services(first_row, pool, private),
        rows=tuple(
            SpecRow(
                id=row.id,
                argv=row.argv,
                timeout_s=row.timeout_s,
                targets=row.provider.targets if row.provider else (),
                env=row.env,
                gathered=_gathered(row, inputs) if row.globbed else {},
                views=views_of(run, row, inputs, f"{shard.shard_id}.{number}") if inputs else {},
                attempt=_own_attempt(run, row.id, number),
                threads=row.size.cpus if row.states_cpus else 0,
                uses_port=row.uses_port,
                withheld=tuple(name for name in private if name not in row.own_env_names) if private else (),
                axes=row.axes if repeat_limit else {},
                scores=row.scores if repeat_limit else "",
            )
            for row in rows
        ),
    )


def _gathered(row: Row, inputs: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """`inputs` has the files of only those rows that passed."""
    return {
        name: tuple(filter(inputs.__contains__, (input_name(each, file) for each in producers)))
        for name, (producers, file) in row.gathered.items()
    }


def _own_attempt(run: Run, row_id: str, number: int) -> int:
    own = len(run.history.attempts_of.get(row_id, ())) + 1
    return 0 if own == number else own


def _spec_services(row: Row, pool: Pool, private: Sequence[str]) -> tuple[SpecService, ...]:
    """`private` are the job's variables that only the rows and services which declare them may get."""
    sidecars = [SpecService(name=need, **asdict(pool.sidecars[need])) for need in row.needs if need in pool.sidecars]
    services = [
        SpecService(
            name=each.name,
            command=each.argv,
            url=each.url,
            health_url=each.health_url,
            health_status=each.health_status,
            env=dict(each.env),
            timeout_s=each.timeout_s,
            silence_s=each.silence_s,
            cpus=each.threads,
            is_sidecar=False,
            gpus=each.resources.gpus,
            withheld=tuple(name for name in private if name not in each.secrets),
        )
        for each in row.services
    ]
    return (*sidecars, *services)


def _spec_code(run: Run) -> SpecCode:
    code = run.plan.code
    return SpecCode(
        live=str(top_of(Path(code.workdir), code.subfolder)),
        frozen=str(run.layout.snapshot.absolute()) if code.snapshot_sha256 else "",
        subfolder=code.subfolder,
        listing=str(run.layout.code_listing.absolute()),
        recorded_at=files.seconds(run.plan.created_at),
    )


def make_job(run: Run, spec: Spec, suffix: str) -> Job:
    layout, key = run.layout, (spec.identity.shard_id, spec.identity.attempt)
    return Job(
        name=spec.job_name,
        shard_id=key[0],
        attempt=key[1],
        row=run.representative_row(run.shards[key[0]]).as_job(spec.lanes),
        spec=spec,
        spec_path=layout.spec(*key).absolute(),
        rendered_path=layout.rendered(*key, suffix).absolute(),
        folder=layout.attempt(*key).absolute(),
    )


def adapted_job(run: Run, backend: Backend, spec: Spec) -> Job:
    first_row = run.representative_row(run.shards[spec.identity.shard_id])
    adapted = backend.adapt(kind_named(run.plan.manifest_kind).adapt_spec(run, spec), first_row.as_job(spec.lanes))
    # Encode and decode the spec, which turns 0 into 0.0 as a later driver's reading would. Both then compute the same
    # digest, by which a staged spec is found.
    return make_job(run, msgspec.json.decode(files.encode(adapted), type=Spec), backend.suffix)


def recorded_job(run: Run, attempt: Attempt, suffix: str) -> Job:
    job = make_job(run, files.read(run.layout.spec(*attempt.key), Spec), suffix)
    job.job_id, job.devices = attempt.job_id, attempt.opened.devices
    return job


def save(run: Run, job: Job, rendered: str | None, labels: Mapping[str, str]) -> AttemptOpened:
    """Write the job's files, and return the receipt that must be on disk before it is sent."""
    layout, identity, key = run.layout, job.spec.identity, (job.shard_id, job.attempt)
    contents: dict[Path, bytes] = {layout.spec(*key): files.encode(job.spec) + b"\n"}
    if rendered is not None:
        contents[layout.rendered(*key, job.rendered_path.suffix)] = rendered.encode()
    prior = run.plan.assets.get(kind_named(run.plan.manifest_kind).own_asset)
    return AttemptOpened(
        state="pending",
        shard_id=job.shard_id,
        attempt=job.attempt,
        row_ids=identity.row_ids,
        job_name=job.name,
        pool=identity.worker_pool,
        labels={"pool": run.plan.pools[identity.worker_pool].label, **labels},
        output_prefix=layout.relative(layout.attempt(*key)),
        root=str(layout.root.absolute()),
        code_commit=identity.code_commit,
        source_manifest_sha256=identity.source_manifest_sha256,
        asset_manifest_sha256=identity.asset_manifest_sha256,
        prior_sha256=prior.sha256 if prior else "",
        image_digest=identity.expected_image_digest,
        command_sha256={row_id: run.plan.command_sha256[row_id] for row_id in identity.row_ids},
        files={layout.relative(path): files.write(path, data) for path, data in contents.items()},
        devices=job.devices,
        lanes=job.spec.lanes,
    )
