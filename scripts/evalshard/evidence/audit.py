"""Verifies a whole run folder: every attempt, what was published from them, and anything that should not be there."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from evalshard.evidence import leaks
from evalshard.evidence.duplicates import finished_twice
from evalshard.evidence.verify import (
    CLUTTER,
    Findings,
    VerifiedResult,
    compare_folder,
    decode_result,
    expected_files,
    recorded_files,
    verify_attempt,
)
from evalshard.model import snapshot
from evalshard.model.collection import Problem
from evalshard.model.outcomes import OutcomeOverride, RowResult
from evalshard.model.receipts import ShardPublished
from evalshard.state.history import Attempt
from evalshard.state.run import UNPLACED, Run
from evalshard.support import files
from evalshard.support.overlap import overlapped
from evalshard.worker import evidence

_OF_A_SHARD = re.compile(r"(\w+)(?:\.(\d+))?(\.\w+)?")

# For this long, a shard that nothing has touched need not be verified twice by one command.
RECENT_S = 30.0


@dataclass
class Audit:
    # The result of each row that has an outcome and intact evidence, with the driver's overrides applied.
    results: dict[str, RowResult] = field(default_factory=dict)
    # Damage to attempts, which only running a row again can mend.
    evidence: list[Problem] = field(default_factory=list)
    # Damage to what was published, by shard; the attempts can restore it.
    published: dict[str, list[Problem]] = field(default_factory=dict)
    # Changed sources, leaked credentials, and files that no receipt accounts for.
    other: list[Problem] = field(default_factory=list)
    leftovers: dict[str, str] = field(default_factory=dict)
    # Files that were put under rows/ afterwards. They are no evidence.
    added: list[str] = field(default_factory=list)
    # The published shards that had no problem, each with its receipt.
    sound: dict[str, ShardPublished] = field(default_factory=dict)
    began_at: float = field(default_factory=time.monotonic)

    @property
    def problems(self) -> list[Problem]:
        return [*self.evidence, *(each for problems in self.published.values() for each in problems), *self.other]


def audit(run: Run, earlier: Audit | None = None) -> Audit:
    """`earlier` is an audit by the same command, so that adding a few rows to a large run reads it only once."""
    untouched = _untouched(run, earlier) if earlier and time.monotonic() - earlier.began_at < RECENT_S else set()
    found = Audit()
    found.other = [*_stray_files(run, found.added), *_source_problems(run), *leaks.scan(run)]
    if earlier:
        found.results = {row_id: earlier.results[row_id] for name in untouched for row_id in run.members(name)}
    shard_ids = [name for name in (*run.shards, *run.shards.former, UNPLACED) if name not in untouched]
    for shard_id, (results, problems, faults) in zip(
        shard_ids, overlapped(partial(_audit_shard, run, found.added), shard_ids), strict=True
    ):
        found.results.update((row_id, verified.result) for row_id, verified in results.items())
        found.evidence += problems
        if faults:
            found.published[shard_id] = faults
        elif not problems and shard_id in run.history.published and len(results) == len(run.members(shard_id)):
            found.sound[shard_id] = run.history.published[shard_id]
    for view in run.by_code().values():
        if view.plan.code.snapshot_sha256 and view.has_listing:
            found.leftovers |= snapshot.leftovers(view.layout, files.read(view.layout.code_listing, snapshot.Listing))
    return found


def _audit_shard(
    run: Run, added: list[str], shard_id: str
) -> tuple[dict[str, VerifiedResult], list[Problem], list[Problem]]:
    """The shard's intact results, the damage to its attempts, and the damage to what was published from them."""
    results, problems = verify_shard(run, shard_id)
    for problem in finished_twice(run, shard_id):
        problems.append(problem)
        results.pop(problem.row_ids[0], None)
    damaged = {row_id for problem in problems for row_id in problem.row_ids}
    published = _published_problems(run, shard_id, results, added)
    return results, problems, [each for each in published if not damaged.intersection(each.row_ids)]


def _untouched(run: Run, earlier: Audit) -> set[str]:
    """The shards that were sound then, have not changed since, and whose files no row has been given since."""
    same = {name for name, receipt in earlier.sound.items() if run.history.published.get(name) is receipt}
    readers = (row_id for name in run.shards.keys() - same for row_id in run.members(name))
    return same - {run.shard_of.get(producer) for row_id in readers for producer in run.rows[row_id].depends_on}


def verify_shard(
    run: Run, shard_id: str, known: Mapping[str, VerifiedResult] = {}, only: Sequence[str] = ()
) -> tuple[dict[str, VerifiedResult], list[Problem]]:
    """The final result of each of the shard's rows, or of those in `only`.

    Attempts whose rows are all in `known` are not read again.
    """
    history, results, problems = run.history, dict(known), list[Problem]()
    holding = dict.fromkeys(filter(None, map(history.accepted_attempt.get, only)))
    attempts = list(holding if only else history.attempts.get(shard_id, ()))
    for attempt, findings in zip(attempts, overlapped(partial(_verify_again, run, known), attempts), strict=True):
        results.update(
            (row_id, verified)
            for row_id, verified in findings.results.items()
            if history.accepted_attempt.get(row_id) is attempt
        )
        problems += findings.problems
    final = {}
    for row_id in only or run.members(shard_id):
        verified, override = results.get(row_id), history.overrides.get(row_id)
        if override and (verified or row_id not in history.accepted_attempt):
            verified = _with_override(run, shard_id, row_id, verified, override)
        if verified:
            final[row_id] = verified
    return final, problems


def _verify_again(run: Run, known: Mapping[str, VerifiedResult], attempt: Attempt) -> Findings:
    receipt = attempt.closed
    if receipt is None:
        return Findings(problems=list(recorded_files(run, attempt.opened.files)))
    accepted = [row_id for row_id in receipt.accepted if row_id not in attempt.voided]
    if attempt.voided.issuperset(attempt.row_ids) or (known and known.keys() >= {*accepted}):
        return Findings()
    # Do not verify an attempt again if all of its rows were rejected.
    rejected = receipt.problems and not accepted
    findings = Findings() if rejected else verify_attempt(run, attempt, receipt.files, accepted)
    # Verifying again finds the problems that the receipt already lists, so drop the repeats.
    problems = dict.fromkeys([*receipt.problems, *findings.problems])
    findings.problems = [each for each in problems if not attempt.voided.issuperset(each.row_ids)]
    return findings


def _with_override(
    run: Run, shard_id: str, row_id: str, verified: VerifiedResult | None, override: OutcomeOverride
) -> VerifiedResult:
    seen = (
        verified.result
        if verified
        else RowResult(
            row_id=row_id,
            shard_id="" if shard_id == UNPLACED else shard_id,
            attempt=_attempts_until_override(run, row_id),
            outcome="passed",
            failure_class="",
            exit_code=None,
            command=tuple(run.rows[row_id].command),
        )
    )
    result = replace(
        seen, **{key: getattr(override, key) for key in OutcomeOverride.__struct_fields__ if key != "row_ids"}
    )
    if verified and result == seen:
        return verified
    return VerifiedResult(result, files.encode(result) + b"\n", verified.inodes if verified else {})


def _attempts_until_override(run: Run, row_id: str) -> int:
    last = run.history.overridden_in.get(row_id, 0)
    if run.plan.format == 1:
        return last  # Its results count the attempts of their shard.
    return sum(each.number <= last for each in run.history.attempts_of.get(row_id, ()))


def _published_problems(
    run: Run, shard_id: str, results: Mapping[str, VerifiedResult], added: list[str]
) -> Iterator[Problem]:
    receipt = run.history.published.get(shard_id)
    if receipt is None or shard_id in run.shards.former:
        return
    if faults := list(recorded_files(run, receipt.files, receipt.row_ids)):
        yield from faults
        return
    # Compare with the stored lines rather than encoding them again, since a later release may encode differently.
    root, decoded = str(run.layout.root), {each.raw: each.result for each in results.values()}

    def compare(raw: bytes) -> list[Problem]:
        result = decoded.get(raw) or decode_result(raw)
        if not (verified := results.get(result.row_id)):
            return []
        expected = expected_files(result, raw)
        return compare_folder(root, f"rows/{result.row_id}", result.row_id, expected, verified.inodes, added)[1]

    for problems in overlapped(compare, run.layout.results(shard_id).read_bytes().splitlines(keepends=True)):
        yield from problems


def _source_problems(run: Run) -> Iterator[Problem]:
    layout, plan = run.layout, run.plan
    name, digest = plan.first_manifest or (plan.manifest_name, plan.source_manifest_sha256)
    digests = {
        layout.manifest(name): digest,
        layout.scoped_manifest: plan.scoped_manifest_sha256,
        **{view.layout.code_listing: view.plan.code.listing_sha256 for view in run.by_code().values()},
    }
    policy_files = {name: digest for receipt in run.history.policy_records for name, digest in receipt.files.items()}
    return recorded_files(
        run,
        {layout.relative(path): digest for path, digest in digests.items() if digest}
        | policy_files
        | run.history.current.files,
    )


def _stray_files(run: Run, added: list[str]) -> Iterator[Problem]:
    layout = run.layout
    per_shard = [layout.marker("s"), layout.collected("s"), layout.spec("s", 1), layout.rendered("s", 1, "")]
    folders = [layout.rows, layout.attempts, *(path.parent for path in per_shard)]
    listed = {folder: os.listdir(folder) for folder in folders if folder.is_dir()}
    # Read the ledger after listing the folders, since a live driver records an attempt before it creates files.
    run.ledger.refresh()
    # Specs are written just before their receipts, at most one for each row, so allow that many more attempts.
    restarted = len(run.history.restarted_in) + len(run.all_rows.former)
    last_attempts = {
        shard_id: len(run.history.attempts.get(shard_id, ())) + len(run.members(shard_id)) + restarted
        for shard_id in (*run.shards, *run.shards.former, UNPLACED)
    }
    recorded = {layout.attempt(*attempt.key).name for attempt in run.history.all_attempts()}
    for folder, found in listed.items():
        for name in sorted(found):
            if folder == layout.rows:
                known = name in run.rows or name in run.all_rows.former
                # Only a visible folder could pass for a row. Sync tools leave files and hidden folders here.
                if not known and run.plan.format > 1 and (name.startswith(".") or not (folder / name).is_dir()):
                    added.append(layout.relative(folder / evidence.printable(name)))
                    continue
            elif folder == layout.attempts:
                known = name in recorded
            else:
                match = _OF_A_SHARD.fullmatch(name)
                known = bool(match and int(match[2] or 0) <= last_attempts.get(match[1], -1)) or name.endswith(
                    ".partial"
                )
            if not known and name != CLUTTER:
                yield Problem(
                    kind="unknown",
                    path=layout.relative(folder / name),
                    detail="belongs to no row or attempt of this run; move it out",
                    row_ids=(name,) if folder == layout.rows else (),
                )
