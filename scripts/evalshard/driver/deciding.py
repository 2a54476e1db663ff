"""Freezes the rule of a `decide`, opens each decision with its order, and records the last answer."""

import random
from collections.abc import Iterable

from msgspec.structs import replace

from evalshard.decide.trial import Grouped, group, require_fair, trial_of
from evalshard.driver import reopen
from evalshard.driver.request import Request
from evalshard.manifest.decide import Decide
from evalshard.manifest.rows import Manifest
from evalshard.manifest.table import Table
from evalshard.manifest_kinds import NATIVE
from evalshard.model.receipts import DecisionOpened
from evalshard.scores.metrics import better_of
from evalshard.state.run import Run
from evalshard.support import documents, files
from evalshard.support.errors import UserError, abbreviate


def rule_of(manifest: Manifest, table: Table) -> Decide | None:
    """The manifest's rule, with its direction settled."""
    if (given := manifest.document.get("decide")) is None:
        return None
    if manifest.kind != NATIVE.name:
        raise UserError(f"{manifest.path}: a {manifest.kind} manifest runs every row, so it cannot have `decide`")
    rule = documents.convert(given, Decide, f"{manifest.path}: decide")
    task, _, metric = rule.metric.rpartition("/")
    is_lower = better_of(metric, None, table, task) == "lower"
    return replace(rule, better=rule.better or ("lower" if is_lower else "higher"))


def with_repeats(table: Table, rule: Decide | None) -> Table:
    """Have the table average over the observations, unless it gives their axis another role."""
    if not rule or rule.over in (*table.rows, *table.columns, *table.repeats, *table.splits, table.x):
        return table
    return replace(table, repeats=(*table.repeats, rule.over))


def require_same_rule(run: Run, manifest: Manifest, table: Table) -> None:
    if rule_of(manifest, table) != run.plan.decide:
        raise UserError(
            f"`decide` differs from the one that {run.layout.root} was frozen with, and a rule that is chosen after "
            f"seeing results proves nothing. Put it back, or give another run_root with reuse={run.layout.root}"
        )


def admit(run: Run, request: Request) -> None:
    if not run.plan.decide:
        if request.config.run_skipped:
            raise UserError("run_skipped is for a run whose manifest has `decide`; leave it out")
    elif not run.plan.is_engineering_check:
        if any(pool.RUN_BY_SNAKEMAKE for pool in request.site.pools.values()):
            raise UserError("`decide` needs evalshard's own executor, which can withdraw rows; use one of its profiles")
        if request.config.watch:
            raise UserError("`decide` fixes its candidates beforehand, so it cannot go with `watch`")
        require_fair(run.plan.decide, run.rows.values())
        if request.config.run_skipped:
            reopen.require_no_summary_running(run, run.history.decisions.skipping)


def open_decision(run: Run, request: Request) -> None:
    """Record the decision that this command works on, unless it is open, and reopen the skipped rows that it needs."""
    if not (rule := run.plan.decide) or run.plan.is_engineering_check:
        return
    grouped, before = group(rule, run.rows.values()), run.history.decisions.opened
    values = {value for own in grouped.values() for value in own}
    earlier = [value for value in (before.order if before else ()) if value in values]
    # Values that are added later come after the others, so that the same test simply goes on.
    added = sorted(values.difference(earlier))
    random.Random(run.plan.run_uid).shuffle(added)
    wanted = DecisionOpened(
        candidates=tuple(grouped),
        order=(*earlier, *added),
        rows_sha256=_rows_digest(grouped, values),
        skips=(not before or before.skips) and not request.config.run_skipped,
    )
    if before and (reason := _why_new(run, before, wanted)):
        run.ledger.append(replace(wanted, number=before.number + 1, reason=reason), durable=True)
    elif not before or added or wanted.skips != before.skips:
        receipt = replace(wanted, number=before.number, reason=before.reason) if before else wanted
        run.ledger.append(receipt, durable=True)
    if run.history.decisions.skipping:
        _reopen_needed(run, skips=wanted.skips)


def _why_new(run: Run, before: DecisionOpened, wanted: DecisionOpened) -> str:
    if added := [each for each in wanted.candidates if each not in before.candidates]:
        return f"adding {abbreviate(added)}"
    if removed := [each for each in before.candidates if each not in wanted.candidates]:
        return f"removing {abbreviate(removed)}"
    trial = trial_of(run)
    assert trial
    if again := sorted(run.history.decisions.disturbed & trial.places.keys()):
        return f"running or scoring {abbreviate(again)} again"
    if _rows_digest(group(trial.rule, run.rows.values()), before.order) != before.rows_sha256:
        return "a change to its rows"
    return ""


def _rows_digest(grouped: Grouped, values: Iterable[str]) -> str:
    return files.digest(sorted(row.id for value in values for own in grouped.values() for row in own.get(value, ())))


def _reopen_needed(run: Run, *, skips: bool) -> None:
    from evalshard.scores.decision_evidence import Assessor

    trial = trial_of(run)
    assert trial
    assessment = Assessor(run, trial).assess()
    skipped = sorted(each for each in run.history.decisions.skipping if each in run.rows)
    if needed := [each for each in skipped if not (skips and each in trial.places and assessment.is_needless(each))]:
        reopen.reopen_skipped(run, needed, "its result can now change the answer" if skips else "run_skipped was given")


def record_answer(run: Run) -> None:
    if trial := trial_of(run):
        from evalshard.lifecycle.deciding import record
        from evalshard.scores.decision_evidence import Assessor

        record(run, Assessor(run, trial).assess(), is_last=True)
