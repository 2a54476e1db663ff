"""Decides which rows one pool sends: its own, and those of its guests, the other pools' shards that overflow to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from evalshard.backends.base import Blocked
from evalshard.lifecycle.overflow import Whereabouts
from evalshard.lifecycle.readiness import Readiness
from evalshard.model.plan import Shard
from evalshard.state.run import Run


@dataclass(kw_only=True)
class Guests:
    pool_name: str
    run: Run
    whereabouts: Whereabouts
    readiness: Readiness
    # Why the shard's rows cannot run on this pool, if that is known.
    obstacle: Callable[[Shard], Blocked | None]
    tell: Callable[[str], None]
    shard_ids: set[str] = field(default_factory=set)

    def expect(self, shards: Sequence[Shard]) -> None:
        self.shard_ids |= {
            each.shard_id for each in shards if each.pool != self.pool_name and self.run.open_rows(each.shard_id)
        }

    def accepts(self, shard: Shard) -> bool:
        """Whether rows of the shard could run here, as far as is known. Safe to call from any thread."""
        if shard.shard_id not in self.shard_ids and self.run.shards[shard.shard_id].pool != self.pool_name:
            return False
        return not self.obstacle(shard) and self.readiness.allows_pool(replace(shard, pool=self.pool_name))

    def send_home(self, shard: Shard, row_ids: Sequence[str], reason: str) -> None:
        """Give rows that cannot run here back to their own pool, and take no more of their shard."""
        if shard.shard_id in self.shard_ids:
            self.shard_ids.discard(shard.shard_id)
            self.tell(f"pool {self.pool_name}: {reason}; shard {shard.shard_id} stays on pool {shard.pool}")
        self.whereabouts.assign(row_ids, shard.pool)

    def keep(self, shard: Shard, row_ids: Sequence[str]) -> list[str]:
        """Return those of the rows that this pool is to send, and pass the others on."""
        name, planned = self.pool_name, self.run.shards[shard.shard_id]
        by_pool = dict(self.whereabouts.by_pool(planned, row_ids))
        if planned.pool != name and name in by_pool and not self.accepts(shard):
            obstacle = self.obstacle(shard)
            reason = self.run.masked(obstacle.reason) if obstacle else "it cannot take these rows"
            self.send_home(planned, by_pool[name], reason)
            self.whereabouts.deliver(planned, by_pool.pop(name))
        kept = list(by_pool.pop(name, ()))
        for others in by_pool.values():
            self.whereabouts.deliver(planned, others)
        return kept
