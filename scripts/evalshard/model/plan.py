"""The plan of a run: its code, assets, pools and shards, as ops/plan.json stores them."""

from typing import Any, Literal

from msgspec import Struct, field

from evalshard.manifest.decide import Decide
from evalshard.manifest.forms import Provider
from evalshard.manifest.globs import Match
from evalshard.manifest.rows import ProviderUse
from evalshard.manifest.table import Table
from evalshard.model.outcomes import OutcomeOverride, Verdict

FORMAT = 2


class Code(Struct, frozen=True, kw_only=True):
    """Which code the rows ran."""

    commit: str = ""
    dirty: bool = False
    snapshot_sha256: str = ""
    listing_sha256: str = ""
    workdir: str = ""
    # Where the project is in its repository, and so in the snapshot. Empty at the top, and in format 1.
    subfolder: str = ""
    python_path: tuple[str, ...] = ()


class FrozenAsset(Struct, frozen=True, kw_only=True):
    path: str
    sha256: str
    rows: tuple[str, ...] = ("*",)
    mounts: tuple[str, ...] = ()
    # Sizes and change times at the moment of hashing, so that an untouched asset is not read again.
    stamp: str = ""
    # The digest of each file that it had then. Only these count.
    files: dict[str, str] = {}


class Shard(Struct, frozen=True, kw_only=True):
    shard_id: str
    pool: str
    row_ids: tuple[str, ...]
    # Seconds along the longest dependency path that starts here; the highest starts first.
    priority: float = 0
    expected_s: float = 0
    # The expected duration of each of several rows, with 0 where it is unknown. Empty if none is known.
    row_s: tuple[float, ...] = ()
    # The revision that made it, and the revision that froze the code which its rows run.
    revision: int = 0
    code: int = 0


class PoolRecord(Struct, frozen=True, kw_only=True):
    backend: str
    label: str
    local: bool
    image: str = ""


class Reuse(Struct, frozen=True, kw_only=True):
    run_id: str
    run_uid: str
    root: str
    row_ids: tuple[str, ...]
    code_changes: tuple[str, ...] = ()
    reason: str = ""
    # Whether the rows ran without a snapshot, so that nothing proves which code they ran.
    unverified: bool = False
    # Rows whose agent_behavior failure in the earlier run gets a second chance here.
    retried: tuple[str, ...] = ()
    # Rows that release 0.2.0 ran, and that depend on variables or inputs which it did not record.
    unrecorded: tuple[str, ...] = ()
    # By row ID, the failures that measured nothing which the row had in the earlier runs.
    unmeasured_retries: dict[str, int] = {}


class Plan(Struct, frozen=True, kw_only=True):
    """ops/plan.json: identities, placement, preflight evidence and current state."""

    schema: Literal["roboclaws_cloudml_eval_ops_plan_v1"] = "roboclaws_cloudml_eval_ops_plan_v1"
    format: int = FORMAT
    run_id: str
    run_uid: str
    created_at: str
    state: Literal["planned", "running"] | Verdict = "planned"
    manifest_name: str
    manifest_kind: str
    source_manifest_sha256: str
    scoped_manifest_sha256: str = ""
    rows_sha256: str
    only: tuple[str, ...] = ()
    packing: str
    purpose: str
    stage: str = ""
    secrets: tuple[str, ...] = ()
    not_secret: tuple[str, ...] = ()
    # The key files that were found at the freeze, relative to the working directory.
    key_files: tuple[str, ...] = ()
    # Passwords and templates' values that the frozen code holds too, by name. They are examples, and no credentials.
    example_keys: tuple[str, ...] = ()
    code: Code = Code()
    assets: dict[str, FrozenAsset] = {}
    reuse: Reuse | None = None
    # The config's providers at the last command.
    providers: dict[str, Provider] = {}
    # Each provider's variables and limit as they now apply, if the config has changed them since the freeze.
    provider_uses: dict[str, ProviderUse] = field(default_factory=dict, name="calls")
    # What the manifest's kind keeps with the run. Only that kind gives it a meaning.
    kind_settings: dict[str, Any] | None = field(default=None, name="roboclaws")
    durations_from: str = ""
    # How scores are summed up. The config's table, if any, replaces the manifest's and may change on a resume.
    table: Table = Table()
    config_table: Table | None = None
    decide: Decide | None = None
    pools: dict[str, PoolRecord] = {}
    preflight: dict[str, dict[str, Any]] = {}
    shards: tuple[Shard, ...] = ()
    blocked: tuple[OutcomeOverride, ...] = ()
    shard_states: dict[str, str] = {}
    included_row_ids: tuple[str, ...] = ()
    excluded_row_ids: tuple[str, ...] = ()
    command_sha256: dict[str, str] = {}
    # The last revision that this plan includes. Any later ones are applied when the run is opened.
    revision: int = 0
    # The name and digest of revision 0's manifest, once it has been edited.
    first_manifest: tuple[str, str] | None = None
    # Set in the stored plan of a format-1 run that has been revised. Its rows are still judged as in format 1.
    first_format: int = 0
    # Whether the same manifest may give other rows than the run has, so that each command must read it.
    rereads_manifest: bool = False
    # By glob and name, each match that the run has seen ready. Its rows stay when it is deleted.
    matches: dict[str, dict[str, Match]] = {}
    # Whether a watch has begun and not ended, so that rows may be missing.
    awaits_rows: bool = False
    # Shards that all rows have left, with the last of those. Their attempts are still evidence.
    former_shards: tuple[Shard, ...] = ()
    # By revision, the code that a redo has frozen.
    later_code: dict[int, Code] = {}
    # For each redone row that no pool could take, the revision whose code it runs once one can.
    unplaced_code: dict[str, int] = {}

    @property
    def failures_need_evidence(self) -> bool:
        """Whether a failure is a result only if it measured something. In format 1, any exit code or timeout is."""
        return self.format > 1

    @property
    def is_engineering_check(self) -> bool:
        """Whether the run only tries out some rows, so that its scores are not results."""
        return self.stage not in ("", "formal")

    @property
    def is_native(self) -> bool:
        """Whether its manifest is in evalshard's own form. Another tool's harness may not expect to share a job."""
        return self.manifest_kind == "native"
