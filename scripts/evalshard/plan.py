"""Placement and packing: a pure function of rows, settings and pools."""

import heapq
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from evalshard.backends.pool import Claim, Pool
from evalshard.errors import Refusal, some
from evalshard.manifest.graph import producers_first
from evalshard.manifest.model import Row
from evalshard.records import Plan, Ruling, Shard

DEPENDENCY_BLOCKED = "dependency_blocked"
NO_POOL = "no_eligible_worker_pool"
PROVIDER_SLOTS = 2
# The smallest pack is this fraction of one slot's share; finer when durations are known, since it then pays.
FINEST, FINEST_KNOWN = 1 / 8, 1 / 32


class Counts(NamedTuple):
    remote: int
    local: int
    blocked: int

    def __str__(self) -> str:
        return f"selected {sum(self)} = remote {self.remote} + local {self.local} + blocked {self.blocked}"


def objection(pool: Pool, row: Row) -> str:
    """Why the pool cannot take the row; empty if it can."""
    call = row.provider
    if call and call.local_only and not pool.is_local:
        return f"is remote, and provider {call.name} must be called locally"
    if call and pool.target not in call.targets:
        return f"counts as {pool.target}, and provider {call.name} allows only {', '.join(call.targets)}"
    # Every machine has a CPU, and a provider's route is decided by its targets.
    wanted = [need for need in row.needs if need != "cpu" and not (call and need == f"provider:{call.name}")]
    offered = (*pool.provides, *pool.sidecars)
    lacking = [need for need in wanted if not any(fnmatchcase(need, pattern) for pattern in offered)]
    return f"does not provide {', '.join(lacking)}" if lacking else pool.cannot_hold(row)


def choose(row: Row, pools: Mapping[str, Pool]) -> tuple[str, str]:
    """The first pool that can take the row, or else no pool and every pool's reason."""
    reasons = []
    for name, pool in pools.items():
        reason = objection(pool, row)
        if not reason:
            return name, ""
        reasons.append(f"pool {name} {reason}")
    return "", "; ".join(reasons)


def claims(row: Row, name: str, pool: Pool, purpose: str) -> tuple[Claim, ...]:
    """Everything that one running task of such rows holds."""
    held = pool.claims(name, row)
    for need in row.needs:
        if pool.is_local and need in pool.sidecars and "{port}" not in pool.sidecars[need].health_url:
            held.append(Claim(f"sidecar:{need}", 1, 1))
    if call := row.provider:
        limit = 1 if purpose == "latency" else call.max_active or PROVIDER_SLOTS
        held.append(Claim(f"provider:{call.name}", 1, limit))
        if call.local_only and call.max_active is None:
            held.append(Claim("local-only providers", 1, 1))
    return tuple(held)


def place(
    plan: Plan,
    rows: Mapping[str, Row],
    pools: Mapping[str, Pool],
    *,
    settled: Collection[str] = (),
    learned: Mapping[str, float] = {},
    apart: Collection[str] = (),
) -> Plan:
    """Give a shard to every row that lacks one, or block it. Existing shards keep their members.

    Those in `settled` keep their pool too. Rows in `apart` share shards only with each other.
    """
    shards = []
    for shard in plan.shards:
        row = rows[shard.row_ids[0]]
        stays = shard.shard_id in settled or (shard.pool in pools and not objection(pools[shard.pool], row))
        shards.append(shard if stays else replace(shard, pool=choose(row, pools)[0] or shard.pool))
    placed = {row_id for shard in shards for row_id in shard.row_ids}
    homes, blocked = _homes([row for row in rows.values() if row.id not in placed], rows, pools)
    known = {row_id: length for row_id in homes if (length := learned.get(row_id) or rows[row_id].expected_s)}
    typical = statistics.median(known.values()) if known else 1.0
    lengths = defaultdict(lambda: typical, known)
    after = _time_after(rows, lengths)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for row_id, pool in homes.items():
        row = rows[row_id]
        alone = plan.packing == "none" or row.provider or row.size.gpus or row.size.nodes > 1 or row_id in after
        likeness = (row.scene, row.depends_on, row.needs, row.resources, row.secrets, row.concurrency_group)
        groups[row_id if alone else (pool, *likeness, row_id in apart)].append(row_id)
    packs = []
    for members in groups.values():
        pool, timed = homes[members[0]], all(row_id in known for row_id in members)
        for pack in _pack(members, lengths, timed, pools[pool], rows[members[0]]):
            total = sum(lengths[row_id] for row_id in pack)
            packs.append((round(total + after.get(pack[0], 0), 3), pool, pack, round(total, 3) if timed else 0))
    packs.sort(key=lambda pack: -pack[0])
    width = max(2, len(str(len(shards) + len(packs))))
    for number, (priority, pool, pack, expected_s) in enumerate(packs, len(shards) + 1):
        shard_id = f"s{number:0{width}d}"
        shards.append(
            Shard(shard_id=shard_id, pool=pool, row_ids=tuple(pack), priority=priority, expected_s=expected_s)
        )
    return replace(plan, shards=tuple(shards), blocked=blocked)


def _homes(
    waiting: Sequence[Row], rows: Mapping[str, Row], pools: Mapping[str, Pool]
) -> tuple[dict[str, str], tuple[Ruling, ...]]:
    choices: dict[Hashable, tuple[str, str]] = {}
    homes, reasons = {}, {}
    for row in waiting:
        likeness = (row.needs, row.resources, row.provider)
        if likeness not in choices:
            choices[likeness] = choose(row, pools)
        pool, reason = ("", row.unrunnable) if row.unrunnable else choices[likeness]
        if pool:
            homes[row.id] = pool
        else:
            reasons[row.id] = (NO_POOL, reason)
    for row_id in producers_first(waiting):
        lost = (
            [each for each in rows[row_id].depends_on if each in reasons or each not in rows] if row_id in homes else []
        )
        if lost:
            del homes[row_id]
            state = "blocked" if lost[0] in rows else "not selected"
            reasons[row_id] = (DEPENDENCY_BLOCKED, f"depends on {lost[0]}, which is {state}")
    grouped = defaultdict(list)
    for row_id, key in reasons.items():
        grouped[key].append(row_id)
    return homes, tuple(
        Ruling(row_ids=tuple(row_ids), outcome="blocked", blocker_category=category, detail=detail)
        for (category, detail), row_ids in grouped.items()
    )


def _time_after(rows: Mapping[str, Row], lengths: Mapping[str, float]) -> dict[str, float]:
    """For each producer, the longest chain of rows that waits for it."""
    after: dict[str, float] = {}
    for row_id in reversed(producers_first(list(rows.values()))):
        for producer in rows[row_id].depends_on if row_id in rows else ():
            after[producer] = max(after.get(producer, 0), lengths[row_id] + after.get(row_id, 0))
    return after


def _pack(members: list[str], lengths: Mapping[str, float], timed: bool, pool: Pool, row: Row) -> Iterator[list[str]]:
    """Each pack takes the remaining work over twice the slots, which keeps both their number and the tail small."""
    slots, total = pool.slots(row), sum(lengths[row_id] for row_id in members)
    share = total / slots
    least = min(share, max(share * FINEST_KNOWN, 10 * pool.TASK_COST_S)) if timed else share * FINEST
    few = len(members) <= slots * (1 if timed else pool.CROWDED)
    short = []
    for row_id in members:
        if few or (lengths[row_id] >= least and timed):
            yield [row_id]
        else:
            short.append(row_id)
    budgets, left = [], sum(lengths[row_id] for row_id in short)
    while left > 1e-9 * total:
        budgets.append(min(left, max(least, left / (2 * slots))))
        left -= budgets[-1]
    # Dealing each row to the emptiest pack spreads neighbours, which tend to be equally slow.
    packs: list[list[str]] = [[] for _ in budgets]
    fill = [(0.0, index) for index in range(len(budgets))]
    for row_id in sorted(short, key=lambda each: -lengths[each]):
        filled, index = fill[0]
        packs[index].append(row_id)
        heapq.heapreplace(fill, (filled + lengths[row_id] / budgets[index], index))
    yield from filter(None, packs)


def account(plan: Plan, selected: Collection[str]) -> Counts:
    """The identity equation. Raises unless every selected row appears exactly once."""
    listed = Counter(row_id for part in (plan.shards, plan.blocked) for each in part for row_id in each.row_ids)
    wrong = [row_id for row_id in {*listed, *selected} if listed[row_id] != (row_id in selected)]
    if wrong:
        raise Refusal(f"the plan does not hold each selected row exactly once ({some(wrong)}); nothing was submitted")
    local = sum(len(shard.row_ids) for shard in plan.shards if plan.pools[shard.pool].local)
    blocked = sum(len(ruling.row_ids) for ruling in plan.blocked)
    return Counts(len(selected) - local - blocked, local, blocked)
