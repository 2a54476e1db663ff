"""Groups rows into shards. A shard's rows are alike, so any of them can share a job."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping

from evalshard.backends.pool import Pool
from evalshard.manifest.graph import longest_chains, producers_first
from evalshard.manifest.rows import Row
from evalshard.model.plan import Plan, Shard
from evalshard.placement.sizing import Sizing

# Up to this many alike rows get a shard each. So few gain nothing from sharing, and each is then a target of its own.
FEW_ROWS = 8


def sizing(row: Row, pool: Pool, slots: int) -> Sizing:
    """How rows like this one are divided into jobs. GPUs and providers are too scarce to hold on a guess."""
    return Sizing(max(1, slots), pool.JOB_COST_S, pool.CROWDED, only_short=bool(row.provider or row.size.gpus))


def new_shards(
    plan: Plan,
    rows: Mapping[str, Row],
    assigned: Mapping[str, str],
    pools: Mapping[str, Pool],
    learned: Mapping[str, float],
    apart: Collection[str],
    codes: Mapping[str, int] = {},
) -> list[Shard]:
    """Shards for the rows in `assigned`, which gives each one's pool. They are numbered after those of the plan.

    `codes` has the revision whose code a row runs, where that is not 0.
    """
    known = {row_id: length for row_id in assigned if (length := learned.get(row_id) or rows[row_id].expected_s)}
    typical = statistics.median(known.values()) if known else 1.0
    lengths = defaultdict(lambda: typical, known)
    consumers = defaultdict(list)
    for row in rows.values():
        for producer in row.depends_on:
            consumers[producer].append(row.id)
    after = longest_chains(consumers, lengths)
    drafts = []
    for members in _alike(plan, rows, assigned, pools, consumers, apart, codes):
        name = assigned[members[0]]
        if known or after:
            members.sort(key=lambda row_id: -lengths[row_id] - after.get(row_id, 0))
        for row_ids in _divide(members, rows[members[0]], pools[name], known):
            # Rows that run one after another in a single job are as urgent as their sum.
            is_one_job = pools[name].RUN_BY_SNAKEMAKE or rows[row_ids[0]].started_services
            own_s = sum(map(lengths.__getitem__, row_ids)) if is_one_job else lengths[row_ids[0]]
            drafts.append((round(own_s + after.get(row_ids[0], 0), 3), name, row_ids))
    drafts.sort(key=lambda draft: -draft[0])
    earlier = len(plan.shards) + len(plan.former_shards)
    width, shards = max(2, len(str(earlier + len(drafts)))), []
    for number, (priority, name, row_ids) in enumerate(drafts, earlier + 1):
        row_s = tuple(known.get(row_id, 0) for row_id in row_ids) if known else ()
        shards.append(
            Shard(
                shard_id=f"s{number:0{width}d}",
                pool=name,
                row_ids=tuple(row_ids),
                priority=priority,
                revision=plan.revision,
                code=codes.get(row_ids[0], 0),
                expected_s=round(sum(row_s), 3) if all(row_s) else 0,
                row_s=row_s if any(row_s) and len(row_ids) > 1 else (),
            )
        )
    return shards


def _alike(
    plan: Plan,
    rows: Mapping[str, Row],
    assigned: Mapping[str, str],
    pools: Mapping[str, Pool],
    consumers: Mapping[str, list[str]],
    apart: Collection[str],
    codes: Mapping[str, int],
) -> Iterator[list[str]]:
    """Groups of rows that may share a job. No two groups depend on each other both ways."""
    kinds: dict[str, Hashable] = {}
    for row_id, name in assigned.items():
        row = rows[row_id]
        kind: Hashable = (name, row.scene, row.needs, row.resources, row.secrets, row.provider, row.services)
        kind = (kind, row.concurrency_group, row_id in apart, codes.get(row_id, 0))
        if pools[name].RUN_BY_SNAKEMAKE:
            # Snakemake releases whole shards, so their rows must have the same producers and consumers.
            kind = (kind, row.depends_on, tuple(consumers.get(row_id, ())))
        kinds[row_id] = row_id if _runs_alone(plan, row) else kind
    # A row's depth counts the changes of kind on the way to it. Rows of one kind and depth have no other in between.
    depths: dict[str, int] = {}
    for row_id in filter(kinds.__contains__, producers_first([rows[each] for each in assigned])):
        placed = [each for each in rows[row_id].depends_on if each in kinds]
        depths[row_id] = max((depths[each] + (kinds[each] != kinds[row_id]) for each in placed), default=0)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for row_id, kind in kinds.items():
        groups[kind, depths.get(row_id, 0)].append(row_id)
    return iter(groups.values())


def _runs_alone(plan: Plan, row: Row) -> bool:
    # Memory is requested for a whole job, so a row that may ask for more needs its own.
    if plan.packing == "none" or row.size.nodes > 1 or row.more_mem_mb:
        return True
    # Another tool's harness expects a GPU or a provider to itself.
    return not plan.is_native and bool(row.provider or row.size.gpus)


def _divide(members: list[str], row: Row, pool: Pool, known: Mapping[str, float]) -> list[list[str]]:
    """Our own executor divides a shard into jobs as it goes. Under Snakemake's, a shard is one job."""
    if row.started_services:
        return [members]
    if pool.RUN_BY_SNAKEMAKE:
        return sizing(row, pool, pool.slots(row)).split(members, known)
    # However few they are, rows that would leave GPUs of their job idle stay together.
    is_shared = len(members) > FEW_ROWS or (row.size.gpus and pool.lanes(row) > 1)
    return [members] if is_shared else [[each] for each in members]
