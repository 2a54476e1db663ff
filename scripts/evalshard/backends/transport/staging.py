"""Decides which inputs a job needs, where it sees them, and the command that starts it. Contacts and stores nothing."""

import dataclasses
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec import Struct, UnsetType, to_builtins
from msgspec.structs import replace

from evalshard.backends.base import Context, worker_zip
from evalshard.backends.transport.bundles import Bundle, Link, Source, source_of
from evalshard.backends.transport.code import changed_since_listed, project_files
from evalshard.manifest.rows import Row
from evalshard.model import assets
from evalshard.model.outcomes import RowResult
from evalshard.model.snapshot import Listing
from evalshard.model.snapshot.names import from_top, key_file
from evalshard.model.spec import Spec, SpecRow
from evalshard.support import files
from evalshard.support.errors import UserError, abbreviate, say
from evalshard.worker import bootstrap, evidence, state_dir, store

# The placeholder for a digest in a dry run, which has computed none.
NOT_FROZEN = "DIGEST"

_FROM_FOLDER = 'stream = open("{source}/{worker}/data.tar".format(**boot), "rb")\n'
_FROM_URL = f"""\
import io, time
from urllib.request import urlopen
for pause_s in {(0, *bootstrap.PAUSES_S)}:
    time.sleep(pause_s)
    try:
        stream = io.BytesIO(urlopen(json.load(open(boot["source"]))[boot["worker"]], timeout=60).read())
        break
    except Exception as error:
        failure = error
else:
    sys.exit("evalshard: this pod cannot read the bucket; does it need `s3_pod_endpoint`? " + str(failure))
"""
_UNPACK = """\
import tarfile
archive, path = tarfile.open(fileobj=stream, mode="r|"), boot["root"] + "/worker.zip"
os.makedirs(boot["root"], exist_ok=True)
with open(path, "wb") as file:
    file.write(next(archive.extractfile(each) for each in archive if each.isfile()).read())
"""
_IN_PLACE = 'path = "{root}/{worker}/data/worker.zip".format(**boot)\n'
_START = """\
import hashlib, json, os, sys
boot = json.loads(sys.argv[1])
%s\
if not os.path.isfile(path) or hashlib.sha256(open(path, "rb").read()).hexdigest() != boot["worker_sha256"]:
    advice = "is damaged; delete that folder" if os.path.isfile(path) else "is missing; was it staged on this volume?"
    print("evalshard: the staged copy", boot["worker"], advice, file=sys.stderr)
    sys.exit(78)
sys.path.append(path)
from worker.bootstrap import main
main(boot)
"""


class BootstrapSpec(Struct, frozen=True, kw_only=True):
    """How a job gets its inputs and returns its outputs. Paths are as the job sees them."""

    # Where archives come from: the mounted staged/ folder, or a JSON file of URLs by key if `by_url`.
    # Empty if the inputs are unpacked and in place already.
    source: str = ""
    by_url: bool = False
    # Whether to verify inputs that are already in place. Unpacked archives are always verified.
    verify: bool = True
    # Symbolic links to make, by path, where a job cannot have one input mounted at several paths.
    links: dict[str, str] = {}
    # If false, only fetch the inputs, and run no rows.
    run: bool = True
    # Where output.tar goes: the mounted output prefix, or a JSON file with its URL. Empty if `spec.out` is the prefix.
    send: str = ""
    # A file that is locked while the rows run. With `run` false: wait for the lock, then send the output if the worker
    # was killed before it could.
    guard: str = ""


class StagedInputs(NamedTuple):
    root: str
    worker: Bundle
    config: Bundle
    # The code, the assets and the producers' outputs.
    inputs: list[Bundle]
    # Further paths at which the job must see an asset, each with that asset's path under `root`.
    mounts: dict[str, str]

    @property
    def bundles(self) -> list[Bundle]:
        return [self.worker, self.config, *self.inputs]

    @property
    def links(self) -> dict[str, str]:
        return {path: f"{self.root}/{name}" for path, name in self.mounts.items()}

    def argv(self, python: str, boot: BootstrapSpec) -> list[str]:
        """Return the job's command, which checks the worker's digest before it runs any staged code."""
        stream = _FROM_URL if boot.by_url else _FROM_FOLDER
        keys = {"root": self.root, "config": self.config.key, "worker": self.worker.key}
        whole = keys | {"worker_sha256": evidence.sha256(worker_zip())} | to_builtins(boot)
        script = _START % (stream + _UNPACK if boot.source else _IN_PLACE)
        return [python, "-I", "-S", "-c", script, files.encode(whole).decode()]


def output_prefix(spec: Spec) -> str:
    identity = spec.identity
    return f"{store.RUNS}/{identity.run_uid}/{identity.shard_id}.{identity.attempt}"


class Stager:
    def __init__(self, context: Context, root: str, *, folder_per_job: bool = False) -> None:
        """`root` is where jobs see their unpacked inputs. With `folder_per_job`, each has a folder there."""
        self.layout, self.plan = context.layout, context.plan
        self._root, self._folder_per_job = root, folder_per_job
        self.image_links = context.image_links
        self._assets: dict[str, Bundle] = {}
        self._outputs: dict[str, Bundle] = {}
        self._context, self._of_later_code = context, dict[int, Stager]()

    def _for(self, spec: Spec) -> "Stager":
        """The stager of the code that the spec's rows run, which a redo may have frozen."""
        revision = spec.code_revision
        if not revision or revision not in self.plan.later_code:
            return self
        if revision not in self._of_later_code:
            plan = replace(self.plan, code=self.plan.later_code[revision], later_code={})
            context = dataclasses.replace(self._context, layout=self.layout.of_code(revision), plan=plan)
            self._of_later_code[revision] = Stager(context, self._root, folder_per_job=self._folder_per_job)
        return self._of_later_code[revision]

    def root(self, spec: Spec) -> str:
        """Where the job sees its unpacked inputs, each as <root>/<key>/data."""
        return f"{self._root.rstrip('/')}/{spec.job_name}" if self._folder_per_job else self._root

    def _path(self, spec: Spec, bundle: Bundle) -> str:
        return f"{self.root(spec)}/{bundle.key}/{store.DATA}"

    @cached_property
    def worker(self) -> Bundle:
        return Bundle.of("worker", {store.WORKER: worker_zip()})

    @cached_property
    def code(self) -> Bundle:
        """The project, with a link in the place of each asset in it. Raises `UserError` if it is too large to send."""
        if not self.layout.code_listing.exists():
            return Bundle("code", NOT_FROZEN, {})
        inside: dict[str, str] = {}
        for name in sorted(self.plan.assets, key=lambda name: len(self._place(name).parts)):
            place = self._place(name)
            covered = any(str(parent) in inside for parent in place.parents)
            if place.parts and not place.is_absolute() and not covered and self.plan.assets[name].sha256:
                inside[str(place)] = name
        subfolder = self.plan.code.subfolder
        inside = {from_top(subfolder, path): name for path, name in inside.items()}
        members, known = project_files(self.layout, self.plan, set(inside))
        for path, name in inside.items():
            for parent in PurePosixPath(path).parents:
                # The parent may be a link to a data folder, which the job does not have.
                members.pop(str(parent), None)
            up = "../" * (path.count("/") + 4)  # Out of code/by-sha256/<digest>/data.
            members[path] = Link(f"{up}{self.asset(name).key}/{store.DATA}")
        for name, target in self.image_links.items():
            path = from_top(subfolder, name)
            if not any(f"{member}/".startswith(f"{path}/") for member in members):
                members[path] = Link(target)
        if subfolder and not any(member.startswith(f"{subfolder}/") for member in members):
            members[f"{subfolder}/.keep"] = b""  # Rows start in this folder, and a bundle has no empty ones.
        return Bundle.of("code", members, known)

    def _cwd(self, spec: Spec) -> str:
        return str(PurePosixPath(self._path(spec, self.code), self.plan.code.subfolder))

    @cached_property
    def _changed_code(self) -> tuple[str, ...]:
        return changed_since_listed(self.layout, self.plan, self.code.members) if self.code.members else ()

    def _place(self, name: str) -> PurePosixPath:
        """Where rows look for an asset: relative to their working directory if it is inside that."""
        workdir = self.plan.code.workdir or os.getcwd()
        path = PurePosixPath(os.path.normpath(Path(workdir, Path(self.plan.assets[name].path).expanduser())))
        return path.relative_to(workdir) if path.is_relative_to(workdir) else path

    def unstaged_paths(self, rows: Iterable[Row]) -> list[str]:
        """Return the git-ignored paths that these rows' commands name. Local rows can read them; remote rows cannot."""
        if not self.layout.code_listing.exists():
            return []
        members = self.code.members
        sent = {*members, *(str(parent) for name in members for parent in PurePosixPath(name).parents)}
        words = {word for row in rows for text in row.texts for word in re.split(r"[\s=\"']", text)}
        named = {str(path) for word in map(PurePosixPath, words) for path in (word, *word.parents)}
        linked = named.intersection(files.read(self.layout.code_listing, Listing).linked)
        return sorted(name for name in linked if from_top(self.plan.code.subfolder, name) not in sent)

    def warn_of_unstaged(self, rows: Iterable[Row]) -> None:
        if unsent := abbreviate(self.unstaged_paths(rows)):
            say(f"warning: commands name {unsent}, which git ignores, so pods get it only if it is under `assets`")

    def asset(self, name: str) -> Bundle:
        if name not in self._assets:
            asset, path = self.plan.assets[name], Path(self.plan.code.workdir, self._place(name))
            if key_file(path.name if self._place(name).is_absolute() else str(self._place(name)), path):
                raise UserError(
                    f"asset {asset.path} is a key file, which is never sent to a cluster; "
                    "pass its variables as `secrets`, or rename it if it holds no keys"
                )
            members = assets.members(path, asset.files)
            sent = {member: source for member, source in members.items() if not key_file(member, source)}
            if len(sent) < len(members):
                self._assets[name] = Bundle.of("asset", sent, asset.files)
            else:
                self._assets[name] = Bundle("asset", asset.sha256 or NOT_FROZEN, members)
        return self._assets[name]

    def output(self, producer: str) -> Bundle:
        """Bundle a producer's whole output, because the file that a consumer names may refer to the others."""
        folder = self.layout.rows.absolute() / producer
        # A producer that is redone during a watch gets another result file.
        key = f"{producer} {(folder / evidence.RESULT).stat().st_mtime_ns}"
        if key not in self._outputs:
            recorded = files.read(folder / evidence.RESULT, RowResult).artifacts
            members: dict[str, Source] = {
                os.path.relpath(entry.path, folder): source_of(entry)
                for name, entry in evidence.entries(str(folder)).items()
                if recorded.get(name, evidence.UNREADABLE) != evidence.UNREADABLE
            }
            self._outputs[key] = Bundle.of("output", members, recorded)
        return self._outputs[key]

    def state(self, row_id: str) -> Bundle:
        """Bundle what the row's last attempt left in its {state_dir}. That does not change while an attempt is open."""
        folder = self.layout.state_dirs / row_id
        entries = evidence.entries(str(folder)).values() if folder.is_dir() else ()
        members: dict[str, Source] = {
            os.path.relpath(entry.path, folder): source_of(entry)
            for entry in entries
            if entry.is_symlink() or entry.is_file()
        }
        if members and (inputs := folder.with_name(state_dir.INPUTS.format(row_id))).is_file():
            members[state_dir.STAGED_INPUTS] = inputs
        return Bundle.of("state", members)

    def adapt(self, spec: Spec, out: str) -> Spec:
        """The spec with paths as the job sees them. It writes to `out`."""
        if (other := self._for(spec)) is not self:
            return other.adapt(spec, out)
        inputs = {}
        for slot, path in spec.inputs.items():
            producer = _producer(slot)
            parts = Path(path).relative_to(self.layout.root.absolute()).parts
            name = Path(*parts[parts.index(self.layout.rows.name) + 2 :])
            inputs[slot] = os.path.normpath(f"{self._path(spec, self.output(producer))}/{name}")
        spec = replace(
            spec,
            state_dirs={row_id: f"{out}/{state_dir.FOLDER}/{row_id}" for row_id in spec.state_dirs},
            staged_state={
                each: self._path(spec, left) for each in spec.state_dirs if (left := self.state(each)).members
            },
        )
        if not isinstance(spec.code, UnsetType):
            code = replace(spec.code, frozen=self._path(spec, self.code), listing="", changed=self._changed_code)
            spec = replace(spec, code=code)
        rows = tuple(replace(row, views=self._views(spec, row)) if row.views else row for row in spec.rows)
        return replace(spec, cwd=self._cwd(spec), out=out, inputs=inputs, rows=rows)

    def _views(self, spec: Spec, row: SpecRow) -> dict[str, str]:
        """A view is made of hard links, so it lies beside the staged copies."""
        home = f"{self.root(spec)}/views/{spec.job_name}/{row.id}"
        return {self._path(spec, self.output(each)): f"{home}/{each}" for each in map(os.path.basename, row.views)}

    def staged_inputs(self, spec: Spec) -> StagedInputs:
        """Return the bundles that an adapted spec needs. Raises `UserError` if the code has changed since `adapt`."""
        if (other := self._for(spec)) is not self:
            return other.staged_inputs(spec)
        if spec.cwd != self._cwd(spec):
            raise UserError(
                "the code, which is not frozen, changed before the job was sent; run the same command again"
            )
        used = dict.fromkeys(name for row in spec.rows for name in assets.used_by(row.id, self.plan.assets))
        inputs = [self.code, *map(self.asset, used), *(self.output(_producer(slot)) for slot in spec.inputs)]
        texts = [text for row in spec.rows for text in (*row.argv, *row.env.values())] if used else []
        texts += [text for each in spec.services for text in (*each.command, *each.env.values())]
        inputs += map(self.state, spec.staged_state)
        mounts = {}
        for name in used:
            place = self._place(name)
            # An asset inside the project is linked from the code. Mount it too if a command uses its absolute path.
            in_full = str(Path(self.plan.code.workdir, place))
            wanted = place.is_absolute() or any(in_full in text for text in texts)
            own = [in_full] if wanted else []
            for path in (*own, *self.plan.assets[name].mounts):
                mounts[path] = f"{self.asset(name).key}/{store.DATA}"
        unique = {bundle.key: bundle for bundle in inputs}
        config = Bundle.of("config", {store.SPEC: files.encode(spec) + b"\n", store.KEYS: files.encode(list(unique))})
        return StagedInputs(self.root(spec), self.worker, config, list(unique.values()), mounts)


def _producer(slot: str) -> str:
    return slot[2:].partition(":")[0]
