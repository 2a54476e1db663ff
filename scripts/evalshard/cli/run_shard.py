"""evalshard run-shard"""

import queue
import signal
from argparse import ArgumentParser, Namespace
from pathlib import Path

from evalshard.lifecycle.lifecycle import Lifecycle
from evalshard.lifecycle.settings import LifecycleSettings
from evalshard.model import snapshot
from evalshard.model.config import Config
from evalshard.placement.site import Site, saved_site
from evalshard.state.run import Run
from evalshard.support.errors import UserError, say, suggest
from evalshard.support.locks import Lease


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder, such as runs/evals")
    parser.add_argument("shard", metavar="SHARD")


def main(args: Namespace) -> int:
    run = Run.open(args.run)
    if args.shard not in run.shards:
        raise UserError(f"{args.run} has no shard {args.shard}; {suggest(args.shard, run.shards)}")
    shard, lock = run.shards[args.shard], run.layout.shard_lock(args.shard)
    lock.parent.mkdir(exist_ok=True)
    if not Lease(lock).take():
        raise UserError(f"shard {args.shard} of {args.run} is being run by another process")
    pool = saved_site(run.layout).pools.get(shard.pool)
    if not pool or not pool.RUN_BY_SNAKEMAKE:
        raise UserError(f"shard {args.shard} is placed on pool {shard.pool}; run it with that pool's profile")
    snapshot.wake(run.with_code_of(shard.shard_id).layout)
    config = Config(manifest=run.plan.manifest_name, secrets=run.plan.secrets)
    lifecycle = Lifecycle(run, LifecycleSettings(config, Site(pools={shard.pool: pool}), retries=0), [shard])
    endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: endings.put(UserError(f"shard {shard.shard_id} was interrupted")))
    lifecycle.offer({shard.shard_id: lambda: endings.put(None)})
    lifecycle.serve(endings.put, on_stop=lambda: endings.put(UserError(f"{run.layout.root} was stopped")))
    if error := endings.get():
        say(lifecycle.halt(remote_too=True))
        raise error
    return 0
