"""What the Snakefile and the executor plugin call. The only module that knows Snakemake's objects."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import snakemake_executor_plugin_evalshard as plugin
from evalshard import plan
from evalshard.backends.local.pool import LocalPool
from evalshard.backends.local.stock import StockPool
from evalshard.config import parse_config
from evalshard.driver import Driver, conclude, locate
from evalshard.errors import plain, say, shown
from evalshard.freeze import Request
from evalshard.records import Shard
from evalshard.run import Run
from evalshard.site import Site, load_site

DEFAULT_CONFIG = "config/config.yaml"
STOCK = "snakemake"


class Session:
    """One reading of the Snakefile: by the driver, or again inside a job of a stock executor."""

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        # Snakemake's imports and a run's rows live to the end, so searching them for garbage only costs time.
        gc.freeze()
        gc.set_threshold(100_000)
        self.workflow = workflow
        self.driver: Driver | None = None
        self.concluded = False
        self.own_executor = plugin.ExecutorSettings.latest is not None
        dry_run = workflow.output_settings.dryrun
        if self.own_executor and not workflow.output_settings.verbose:
            logging.getLogger("snakemake.logging").addFilter(self._worth_showing)
        with shown():
            request = self._request(config, dry_run)
            keeper = None
            if request.config.stage:
                from evalshard.gates.keeper import Keeper

                keeper = Keeper.for_command(request, sys.argv[1:], dry_run=dry_run)
                request = keeper.request
            if workflow.is_main_process:
                self.driver = plugin.Executor.driver = Driver(request, dry_run=dry_run, keeper=keeper)
            self.run = self.driver.run if self.driver else Run.open(locate(request)[0])
            self.site = request.site
            if self.driver and dry_run:
                print(plain("\n".join(self.driver.preview())))
        self.layout = self.run.layout
        atexit.register(self._require_target)

    def _require_target(self) -> None:
        """Snakemake would exit 0 having done nothing, which reads as a run that passed."""
        if self.workflow.default_target is None:
            say("evalshard: this Snakefile has no target; add `use rule give_verdict as all` after the include")
            os._exit(1)

    def _worth_showing(self, record: logging.LogRecord) -> bool:
        """Progress by rows replaces the text for each job, and the verdict replaces the text for a failed rule."""
        return record.levelno >= logging.WARNING and not self.concluded

    def _request(self, config: dict[str, Any], dry_run: bool) -> Request:
        paths = [Path(path) for path in dict.fromkeys(map(os.fspath, self.workflow.configfiles))]
        parsed = parse_config(config, paths)
        limits = self.workflow.resource_settings
        jobs = limits.nodes if limits.nodes != sys.maxsize else None
        settings = plugin.ExecutorSettings.latest
        if settings is None:
            slots = limits.nodes or limits.cores or 1
            pool = StockPool(backend="stock", provides=("*",), counts_as="local", max_active=min(slots, 1000))
            site = Site(pools={STOCK: pool})
        elif settings.site is None:
            site = Site(pools={"local": LocalPool(backend="local", provides=("*",))})
        else:
            paths.append(settings.site)
            site = load_site(settings.site)
        # A dry run is given one core when none was asked for.
        cores = None if dry_run and limits.cores == 1 else limits.cores
        site = site.within(jobs, cores) if settings else site
        return Request(parsed, site, Path.cwd(), (Path(parsed.manifest), Path(DEFAULT_CONFIG), *paths))

    def start(self) -> None:
        assert self.driver
        if self.own_executor:
            # The lifecycle paces submissions, and this limiter's timer would hold up the exit by a second.
            self.workflow.scheduler.job_rate_limiter = None
            self.driver.catch_signals()
        else:
            self.site.pools[STOCK] = replace(self.site.pools[STOCK], counts_as=self.workflow.executor_plugin.name)
        with shown():
            self.driver.start()

    def give_verdict(self) -> None:
        try:
            with shown():
                verdict = (self.driver.conclude() if self.driver else conclude(self.run)).collection.verdict
        except SystemExit:
            verdict = "incomplete"
        self.concluded = True
        if verdict != "passed":
            raise RuntimeError(f"the verdict is: {verdict}")

    def shard(self, wildcards: Any) -> Shard:
        return self.run.shards[wildcards.shard]

    def markers(self, shard_ids: Any) -> list[str]:
        return [str(self.layout.marker(shard_id)) for shard_id in shard_ids]

    def resources(self) -> dict[str, Callable[[Any], int | None]]:
        """What a stock executor must know to request, and to keep within the limits that our own would."""
        if self.own_executor:
            return {}
        run, pool = self.run, self.site.pools[STOCK]
        wanted: dict[str, dict[str, int]] = {"mem_mb": {}, "gpu": {}, "runtime": {}}
        names: dict[str, str] = {}
        for shard in run.plan.shards:
            row, limits = run.sample(shard), [run.rows[row_id].timeout_s for row_id in shard.row_ids]
            amounts = {
                "mem_mb": row.size.mem_mb,
                "gpu": row.size.gpus,
                "runtime": all(limits) and int(sum(limits) // 60) + 5,
            }
            for key, amount, limit in plan.claims(row, STOCK, pool, run.plan.purpose):
                name = names.setdefault(key, f"limit{len(names)}")
                self.workflow.register_resource(name, limit)
                amounts[name] = amount
            for name, amount in amounts.items():
                wanted.setdefault(name, {}).update({shard.shard_id: amount} if amount else {})

        def lookup(by_shard: dict[str, int]) -> Callable[[Any], int | None]:
            return lambda wildcards: by_shard.get(wildcards.shard)

        return {name: lookup(by_shard) for name, by_shard in wanted.items() if by_shard}
