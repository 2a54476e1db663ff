"""What a formal run uses, and whether that is inside what was approved."""

from collections.abc import Iterator, Mapping

from evalshard import plan as planning
from evalshard.backends.pool import Pool
from evalshard.gates.estimate import hours
from evalshard.gates.records import Envelope
from evalshard.manifest.model import Row
from evalshard.records import Plan
from evalshard.site import Site

# The settings by which backends choose whose capacity a task uses, and which hardware.
QUEUE_KEYS = ("cluster", "context", "namespace", "workspace", "account", "partition", "queue", "qos", "reservation")
CLASS_KEYS = ("gpu_type", "constraint", "resource")
_LISTS = ("pools", "queues", "resource_classes", "providers", "secrets")


def _settings(name: str, pool: Pool, keys: tuple[str, ...]) -> Iterator[str]:
    """An unset value counts too, because the backend's default may be anything."""
    for key in pool.__struct_fields__:
        if any(part in key for part in keys):
            value = getattr(pool, key)
            listed = value.split(",") if isinstance(value, str) else value if isinstance(value, tuple) else [value]
            yield from (f"{name} {key}={each or 'default'}" for each in listed or [""])


def needed(plan: Plan, rows: Mapping[str, Row], site: Site) -> Envelope:
    pools, queues, classes, providers = set[str](), set[str](), set[str](), set[str]()
    secrets, concurrency = set(plan.secrets), dict[str, int]()
    samples = {}
    for shard in plan.shards:
        row = rows[shard.row_ids[0]]
        samples[shard.pool, row.size, row.provider, row.secrets, row.concurrency_group] = row
    for (name, size, call, _, _), row in samples.items():
        if name not in site.pools:
            continue
        pool = site.pools[name]
        pools.add(f"{name} ({pool.backend})")
        queues.update(_settings(name, pool, QUEUE_KEYS))
        memory = f"{size.mem_mb} MB" if size.mem_mb else "default memory"
        classes.add(f"{name} {size.nodes} x ({size.cpus} CPU + {size.gpus} GPU + {memory})")
        classes.update(_settings(name, pool, CLASS_KEYS))
        providers.update([call.name] if call else [])
        secrets.update(row.env_names)
        concurrency[f"pool {name}"] = max(concurrency.get(f"pool {name}", 0), pool.slots(row))
        for key, amount, limit in planning.claims(row, name, pool, plan.purpose):
            if key.startswith("provider:"):
                concurrency[key.replace(":", " ", 1)] = limit
            elif key == "local:GPUs":
                concurrency["local GPUs"] = max(concurrency.get("local GPUs", 0), amount * pool.slots(row))
    return Envelope(
        pools=tuple(sorted(pools)),
        queues=tuple(sorted(queues)),
        resource_classes=tuple(sorted(classes)),
        providers=tuple(sorted(providers)),
        secrets=tuple(sorted(secrets)),
        concurrency=dict(sorted(concurrency.items())),
    )


def excess(wanted: Envelope, approved: Envelope) -> list[str]:
    """All in which `wanted` is the wider."""
    found = [
        f"{key.replace('_', ' ')}: {item}"
        for key in _LISTS
        for item in getattr(wanted, key)
        if item not in getattr(approved, key)
    ]
    for key, limit in wanted.concurrency.items():
        if limit > approved.concurrency.get(key, 0):
            found.append(f"concurrency: {limit} on {key}, not {approved.concurrency.get(key, 0)}")
    return found


def describe(envelope: Envelope) -> Iterator[str]:
    budgets = (("GPU", envelope.gpu_hours), ("CPU", envelope.cpu_hours))
    lines = {key.replace("_", " "): getattr(envelope, key) for key in _LISTS}
    lines["concurrency"] = [f"{limit} on {key}" for key, limit in envelope.concurrency.items()]
    lines["budget"] = [f"{hours(limit)} {unit} hours" for unit, limit in budgets if limit is not None]
    yield "envelope:"
    yield from (f"  {title:<17} {', '.join(items) or 'none'}" for title, items in lines.items())
