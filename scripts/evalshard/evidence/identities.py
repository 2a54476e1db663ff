"""The identity that a run recorded for each result, and which results are out of date. Reads only the run folder."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache

from msgspec.structs import replace

from evalshard.manifest.graph import producers_first
from evalshard.manifest.rows import Row
from evalshard.manifest.shell import has_old_shell, with_todays_shell
from evalshard.model import assets
from evalshard.model.identity import (
    EITHER,
    ChangedFiles,
    Conditions,
    RowIdentity,
    differences,
    in_words,
    service_digests,
    value_digests,
)
from evalshard.model.plan import Plan
from evalshard.model.receipts import AttemptClosed
from evalshard.model.versions import Fingerprints
from evalshard.state.run import Run
from evalshard.support import files

ASSET = "asset "
_NONE = Conditions()


def identity(plan: Plan, row: Row, conditions: Conditions, image: str, producers: Mapping[str, str]) -> RowIdentity:
    """The identity of a row of this plan under these conditions.

    `image` is the image's digest, or its name where that is unknown. `producers` has the digests of other identities.
    """
    used = assets.used_by(row.id, plan.assets) if plan.assets else {}
    return RowIdentity(
        command=files.digest(with_todays_shell(row.command))
        if has_old_shell(row.argv)
        else plan.command_sha256[row.id],
        variables=conditions.variables | value_digests(row.env) if row.env else conditions.variables,
        code=conditions.code or plan.code.snapshot_sha256,
        inputs=conditions.inputs | {ASSET + name: digest for name, digest in used.items()},
        services=service_digests(row, conditions.services)
        | ({f"provider {row.provider.name}": ""} if row.provider else {}),
        # The registry's address is private to the site.
        image=image and files.digest(image),
        producers={producer: producers.get(producer, "") for producer in row.depends_on},
    )


def conditions_of(run: Run, row_id: str) -> Conditions | None:
    """What the row's result was obtained under. None if it has no result, or release 0.2.0 ran it."""
    attempt = run.history.accepted_attempt.get(row_id)
    return attempt.conditions.get(row_id, attempt.opened.conditions) if attempt else None


def image_of(run: Run, row_id: str) -> str:
    """The digest of the image in which the row got its result; empty if there was none, or it is unknown."""
    if not (attempt := run.history.accepted_attempt.get(row_id)):
        return ""
    was = conditions_of(run, row_id)
    return (was and was.image) or (attempt.closed and attempt.closed.image_digest) or attempt.opened.image_digest


def pinned_images(run: Run) -> dict[str, str]:
    """By pool, the digest of the image that is frozen with the run."""
    return {pool: digest for pool, seen in run.plan.preflight.items() if (digest := seen.get("image_digest"))}


def current_images(run: Run) -> dict[str, str]:
    """By pool, the digest that is frozen with the run, or else the last one that a job was seen to run."""
    closed = (each for each in run.history.receipts if isinstance(each, AttemptClosed))
    return {each.pool: each.image_digest for each in closed if each.image_digest and each.accepted} | pinned_images(run)


def recorded(run: Run) -> dict[str, RowIdentity]:
    """The identity of each row that has a result."""
    found, digests = dict[str, RowIdentity](), dict[str, str]()
    producers = {producer for row in run.rows.values() for producer in row.depends_on}
    for row_id in producers_first(list(run.rows.values())) if producers else run.rows:
        if attempt := run.history.accepted_attempt.get(row_id):
            image = image_of(run, row_id) or run.plan.pools[attempt.opened.pool].image
            found[row_id] = identity(run.plan, run.rows[row_id], conditions_of(run, row_id) or _NONE, image, digests)
            # A row that came `after` a failure has another identity than one that came after a pass.
            if row_id in producers and run.history.outcome(row_id) == "passed":
                digests[row_id] = found[row_id].digest
    return found


def changed_rows(old: Run, new: Run) -> dict[str, list[str]]:
    """Each way in which results of two runs differ in variables, inputs, services or image, with those rows."""
    before, changed_files, found = recorded(old), cache(_changed_between(old, new)), defaultdict(list)
    for row_id, now in recorded(new).items():
        # Skip what release 0.2.0 did not record.
        if row_id in before and conditions_of(old, row_id) and conditions_of(new, row_id):
            for part, words in differences(before[row_id], now, changed_files):
                if part not in ("command", "code", "producers"):
                    found[words].append(row_id)
    return dict(found)


def _changed_between(old: Run, new: Run) -> ChangedFiles:
    """For `differences`: names the files in which a version in one run differs from a version in another."""
    before, after = Fingerprints(old.layout.inputs), Fingerprints(new.layout.inputs)

    def changed(path: str, was: str, now: str) -> list[str] | None:
        if path.startswith(ASSET):
            name = path.removeprefix(ASSET)
            return assets.changed_files(old.plan.assets[name], new.plan.assets[name])
        return before.changes(path, was, [after[each] for each in now.split(EITHER)])

    return changed


def out_of_date(run: Run) -> dict[str, str]:
    """Why each result no longer holds for the manifest, variables, services, inputs and images as last seen."""
    history = run.history
    found = _in_another_image(run) | left_behind(run) | history.edited
    for row_id, reason in changed_conditions(run, run.rows).items():
        found.setdefault(row_id, reason)
    for row_id in producers_first(list(run.rows.values())) if found else ():
        stale = [producer for producer in run.rows[row_id].depends_on if producer in found]
        if stale and row_id in history.accepted_attempt:
            found.setdefault(row_id, f"producer {stale[0]} is out of date")
    return found


def changed_conditions(run: Run, row_ids: Iterable[str]) -> dict[str, str]:
    """For each of these results whose own variables, services or inputs have changed since, which have."""
    history, current = run.history, run.history.current
    found, reasons = {}, dict[tuple[int, str], str]()
    for row_id in row_ids if current.variables or current.services or current.inputs else ():
        if (was := conditions_of(run, row_id)) and history.outcome(row_id) not in ("blocked", "skipped"):
            # Rows of one attempt that saw the same share one object.
            key = (id(was), history.accepted_attempt[row_id].opened.pool)
            if key not in reasons:
                reasons[key] = _reason(run, was, key[1])
            if reasons[key]:
                found[row_id] = reasons[key]
    return found


def _in_another_image(run: Run) -> dict[str, str]:
    images, found = current_images(run), {}
    for row_id, attempt in list(run.history.accepted_attempt.items()) if images else ():
        ran = image_of(run, row_id)
        differs = EITHER in ran or ran not in ("", images.get(attempt.opened.pool, ran))
        if differs and run.history.outcome(row_id) not in ("blocked", "skipped"):
            found[row_id] = "the image changed"
    return found


def left_behind(run: Run) -> dict[str, str]:
    """Each result that was obtained before a revision restarted one of its row's producers, or changed its outcome."""
    history, found = run.history, dict[str, str]()
    for changed_in, change in ((history.restarted_in, "ran again"), (history.rescored_in, "has another outcome now")):
        for producer, revision in changed_in.items():
            for row_id in run.consumers.get(producer, ()):
                if (attempt := history.accepted_attempt.get(row_id)) and attempt.revision < revision:
                    found.setdefault(row_id, f"producer {producer} {change}")
    return found


def _reason(run: Run, was: Conditions, pool: str) -> str:
    current = run.history.current
    old = RowIdentity(command="", variables=was.variables, services=was.services, inputs=was.inputs)
    latest = {"variables": current.variables, "services": current.services.get(pool, {}), "inputs": current.inputs}
    now = {part: {key: latest[part].get(key, value) for key, value in getattr(old, part).items()} for part in latest}

    def changed(path: str, *ids: str) -> list[str]:
        """The files whose change began any of these versions."""
        versions = [each for each in current.versions[path] if each.id in EITHER.join(ids)]
        return list(dict.fromkeys(name for each in versions for name in each.changed)) or [path]

    return in_words(differences(old, replace(old, **now), changed))
