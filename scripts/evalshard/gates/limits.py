"""Works out the limits that a formal run needs, and compares them with the approved ones."""

import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from evalshard.backends.pool import coverage
from evalshard.gates.estimate import hours
from evalshard.gates.records import ApprovedLimits
from evalshard.manifest.rows import Row
from evalshard.model.plan import Plan
from evalshard.placement.claims import claims, most_lanes
from evalshard.placement.planner import overflow_pools
from evalshard.placement.site import Site

_LISTS = ("pools", "queues", "resource_classes", "providers", "secrets")


def needed(plan: Plan, rows: Mapping[str, Row], site: Site) -> ApprovedLimits:
    pools, queues, classes, providers = set[str](), set[str](), set[str](), set[str]()
    secrets, concurrency, memory_mb = set(plan.secrets), dict[str, int](), dict[str, int]()
    sample_rows = {}
    for shard in plan.shards:
        first = rows[shard.row_ids[0]]
        for row in map(first.at_memory_step, range(len(first.more_mem_mb) + 1)):
            for name in (shard.pool, *overflow_pools(row, shard.pool, site.pools)):
                # A job is at its smallest with one row, and at its largest with as many as can run at once.
                lanes = min((each.max_rows for each in row.started_services), default=0)
                if not lanes and name in site.pools and plan.is_native:
                    lanes = min(len(shard.row_ids), most_lanes(row, name, site.pools[name], plan.purpose))
                for job in map(row.as_job, (1, lanes or 1)):
                    sample_rows[name, job.size, job.provider, job.env_names, job.concurrency_group] = job
    for (name, size, provider, _, _), row in sample_rows.items():
        if name not in site.pools:
            continue
        pool = site.pools[name]
        pools.add(f"{name} ({pool.backend})")
        covered = coverage(pool)
        queues.update(f"{name} {term}" for term in covered.queues)
        if covered.default_memory_mb and not size.mem_mb:
            memory_mb[name] = covered.default_memory_mb
        memory = f"{size.mem_mb} MB" if size.mem_mb else "default memory"
        classes.add(f"{name} {size.nodes} x ({size.cpus} CPU + {size.gpus} GPU + {memory})")
        classes.update(f"{name} {term}" for term in covered.resource_classes)
        providers.update([provider.name] if provider else [])
        secrets.update(row.env_names)
        concurrency[f"pool {name}"] = max(concurrency.get(f"pool {name}", 0), pool.slots(row))
        # The job's size already includes its services.
        for key, amount, limit in claims(replace(row, services=()), name, pool, plan.purpose):
            if key.startswith("provider:"):
                concurrency[key.replace(":", " ", 1)] = limit
            elif key == "local:GPUs":
                concurrency["local GPUs"] = max(concurrency.get("local GPUs", 0), math.ceil(amount * pool.slots(row)))
    return ApprovedLimits(
        pools=tuple(sorted(pools)),
        queues=tuple(sorted(queues)),
        resource_classes=tuple(sorted(classes)),
        providers=tuple(sorted(providers)),
        secrets=tuple(sorted(secrets)),
        concurrency=dict(sorted(concurrency.items())),
        default_memory_mb=memory_mb,
    )


def excess(wanted: ApprovedLimits, approved: ApprovedLimits) -> list[str]:
    """List everything that `wanted` needs beyond what was approved."""
    found = [
        f"{key.replace('_', ' ')}: {item}"
        for key in _LISTS
        for item in getattr(wanted, key)
        if item not in getattr(approved, key)
    ]
    for key, limit in wanted.concurrency.items():
        if limit > approved.concurrency.get(key, 0):
            found.append(f"concurrency: {limit} on {key}, not {approved.concurrency.get(key, 0)}")
    for name, amount in wanted.default_memory_mb.items():
        if amount > approved.default_memory_mb.get(name, 0):
            found.append(f"resource classes: {name} default memory={amount} MB")
    return found


def describe(approved: ApprovedLimits) -> Iterator[str]:
    lines = {key.replace("_", " "): list(getattr(approved, key)) for key in _LISTS}
    lines["resource classes"] += [f"{key} default memory={mb} MB" for key, mb in approved.default_memory_mb.items()]
    lines["concurrency"] = [f"{limit} on {key}" for key, limit in approved.concurrency.items()]
    lines["budget"] = [f"{hours(limit)} {unit} hours" for unit, limit in approved.budgets.items()]
    yield "limits:"
    yield from (f"  {title:<17} {', '.join(items) or 'none'}" for title, items in lines.items())
