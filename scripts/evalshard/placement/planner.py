"""Assigns rows to pools and groups them into shards. The result depends only on rows, settings and pools."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from evalshard.backends.pool import Pool
from evalshard.manifest.graph import producers_first
from evalshard.manifest.rows import Row
from evalshard.model.outcomes import OutcomeOverride
from evalshard.model.plan import Plan, Shard
from evalshard.placement.sharding import new_shards
from evalshard.support.errors import UserError, abbreviate

DEPENDENCY_BLOCKED = "dependency_blocked"
NO_POOL = "no_eligible_worker_pool"


class Counts(NamedTuple):
    remote: int
    local: int
    blocked: int

    def __str__(self) -> str:
        return f"selected {sum(self)} = remote {self.remote} + local {self.local} + blocked {self.blocked}"


def objection(pool: Pool, row: Row) -> str:
    """Why the pool cannot take the row; empty if it can."""
    provider = row.provider
    if provider and provider.local_only and not pool.is_local:
        return f"is remote, and provider {provider.name} must be called locally"
    if provider and pool.target not in provider.targets:
        return f"counts as {pool.target}, and provider {provider.name} allows only {', '.join(provider.targets)}"
    # No pool has to provide `cpu`, nor the row's own provider, which the checks above have covered.
    wanted = [
        need for need in row.as_job(1).needs if need != "cpu" and not (provider and need == f"provider:{provider.name}")
    ]
    offered = (*pool.provides, *pool.sidecars)
    lacking = [need for need in wanted if not any(fnmatchcase(need, pattern) for pattern in offered)]
    return f"does not provide {', '.join(lacking)}" if lacking else pool.cannot_hold(row.as_job(1))


def choose(row: Row, pools: Mapping[str, Pool]) -> tuple[str, str]:
    """The first pool that can take the row, or else no pool and every pool's reason."""
    reasons = []
    for name, pool in pools.items():
        reason = objection(pool, row)
        if not reason:
            return name, ""
        reasons.append(f"pool {name} {reason}")
    return "", "; ".join(reasons)


def chooser(pools: Mapping[str, Pool]) -> Callable[[Row], tuple[str, str]]:
    """`choose` for many rows. It asks the pools once for all rows that need the same."""
    choices: dict[Hashable, tuple[str, str]] = {}

    def choice_for(row: Row) -> tuple[str, str]:
        requirements = (row.needs, row.resources, row.provider, row.services)
        if requirements not in choices:
            choices[requirements] = choose(row, pools)
        return choices[requirements]

    return choice_for


def overflow_pools(row: Row, name: str, pools: Mapping[str, Pool]) -> list[str]:
    """The other pools to which the row may move if it waits on this one."""
    named = pools[name].overflow if name in pools else ()
    return [each for each in dict.fromkeys(named) if each in pools and not objection(pools[each], row)]


def place(
    plan: Plan,
    rows: Mapping[str, Row],
    pools: Mapping[str, Pool],
    *,
    pinned: Collection[str] = (),
    learned: Mapping[str, float] = {},
    apart: Collection[str] = (),
) -> Plan:
    """Give a shard to every row that lacks one, or block it. Existing shards keep their members.

    Shards in `pinned` also keep their pool. Rows in `apart` share shards only with each other.
    """
    shards = []
    for shard in plan.shards:
        pool = "" if shard.shard_id in pinned else choose(rows[shard.row_ids[0]], pools)[0]
        shards.append(replace(shard, pool=pool or shard.pool))
    placed = {row_id for shard in shards for row_id in shard.row_ids}
    assigned, blocked = _assign_pools([row for row in rows.values() if row.id not in placed], rows, pools)
    shards += new_shards(plan, rows, assigned, pools, learned, apart, plan.unplaced_code)
    return replace(plan, shards=tuple(shards), blocked=blocked)


def place_rows(
    plan: Plan, waiting: Sequence[Row], rows: Mapping[str, Row], pools: Mapping[str, Pool], codes: Mapping[str, int]
) -> tuple[list[Shard], tuple[OutcomeOverride, ...]]:
    """New shards for the `waiting` ones among `rows`, and those of them that no pool can take."""
    assigned, blocked = _assign_pools(waiting, rows, pools)
    return new_shards(plan, {row.id: row for row in waiting}, assigned, pools, {}, (), codes), blocked


def _assign_pools(
    waiting: Sequence[Row], rows: Mapping[str, Row], pools: Mapping[str, Pool]
) -> tuple[dict[str, str], tuple[OutcomeOverride, ...]]:
    assigned, reasons, choice_for = {}, {}, chooser(pools)
    for row in waiting:
        pool, reason = ("", row.unrunnable) if row.unrunnable else choice_for(row)
        if pool:
            assigned[row.id] = pool
        else:
            reasons[row.id] = (NO_POOL, reason)
    for row_id in producers_first(waiting):
        if row_id not in assigned:
            continue
        if unavailable := [each for each in rows[row_id].must_pass if each in reasons or each not in rows]:
            del assigned[row_id]
            state = "blocked" if unavailable[0] in rows else "not selected"
            reasons[row_id] = (DEPENDENCY_BLOCKED, f"depends on {unavailable[0]}, which is {state}")
    grouped = defaultdict(list)
    for row_id, key in reasons.items():
        grouped[key].append(row_id)
    return assigned, tuple(
        OutcomeOverride(row_ids=tuple(row_ids), outcome="blocked", blocker_category=category, detail=detail)
        for (category, detail), row_ids in grouped.items()
    )


def account(plan: Plan, selected: Collection[str]) -> Counts:
    """Count the remote, local and blocked rows. Raises unless the plan holds each selected row exactly once."""
    listed = Counter(row_id for part in (plan.shards, plan.blocked) for each in part for row_id in each.row_ids)
    wrong = [row_id for row_id in {*listed, *selected} if listed[row_id] != (row_id in selected)]
    if wrong:
        raise UserError(
            f"the plan does not hold each selected row exactly once ({abbreviate(wrong)}); nothing was submitted"
        )
    local = sum(len(shard.row_ids) for shard in plan.shards if plan.pools[shard.pool].local)
    blocked = sum(len(override.row_ids) for override in plan.blocked)
    return Counts(len(selected) - local - blocked, local, blocked)
