"""One reading of the Snakefile, and the steps at which Snakemake hands over to the driver."""

import atexit
import dataclasses
import gc
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import snakemake_executor_plugin_evalshard as plugin
from evalshard.driver import site_options
from evalshard.driver.driver import Driver, conclude
from evalshard.driver.policy import RunPolicy
from evalshard.driver.request import Request
from evalshard.driver.snakemake_options import SHARD_RULE, SnakemakeOptions
from evalshard.model.config import TEXT_KEYS, config_keys, parse_config
from evalshard.model.plan import Shard
from evalshard.placement.site import load_site, overlay
from evalshard.smk import stock
from evalshard.smk.internals import command_parser, declared_rules, given_options, set_internal
from evalshard.state.run import Run
from evalshard.support import documents
from evalshard.support.errors import UserError, exit_on_user_error, plain, say
from evalshard.support.memory import leave_to_exit

DEFAULT_CONFIG = "config/config.yaml"


def quiet_snakemake_logs(workflow: Any, below: int = logging.WARNING) -> None:
    """Hide Snakemake's messages about each job under our executor, which shows progress by rows instead."""
    if plugin.ExecutorSettings.latest and not workflow.output_settings.verbose:
        _hide_logs(below)


def _hide_logs(below: int) -> None:
    logging.getLogger("snakemake.logging").addFilter(lambda record: record.levelno >= below)


def has_default_config() -> bool:
    """Whether config/config.yaml exists and has keys.

    We parse it before Snakemake does, which would refuse an empty file and not name the line of a mistake.
    """
    with exit_on_user_error():
        return Path(DEFAULT_CONFIG).exists() and bool(documents.load(Path(DEFAULT_CONFIG)))


def _policy(request: Request, dry_run: bool) -> RunPolicy:
    if not request.config.stage:
        return RunPolicy(request)
    # Imported here, so that runs without a stage start faster.
    from evalshard.gates.policy import GatePolicy

    return GatePolicy.for_command(request, sys.argv[1:], dry_run=dry_run)


class Session:
    """One reading of the Snakefile: by the driver, or again inside a job of a stock executor."""

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        # Collect garbage rarely: Snakemake's modules and the run's rows live until the process ends.
        gc.freeze()
        gc.set_threshold(100_000)
        self.workflow = workflow
        self.driver: Driver | None = None
        self.own_executor = plugin.ExecutorSettings.latest is not None
        self._has_read_rules = False
        # `use rule * from ... as prefix_*` renames our rules.
        self._renamed: Callable[[str], str] = workflow.modifier.modify_rulename
        with exit_on_user_error():
            # A job of a stock executor is given options of Snakemake's making, and the driver has checked the user's.
            given = given_options(command_parser()) if workflow.is_main_process else {}
            self.options = SnakemakeOptions(given, self._renamed(SHARD_RULE))
            self.options.refuse_ignored(own_executor=self.own_executor)
            dry_run = workflow.output_settings.dryrun or self.options.only_describes
            request = dataclasses.replace(self._request(config), is_preview=dry_run)
            policy = _policy(request, dry_run)
            request = policy.request
            if workflow.is_main_process:
                self.driver = Driver(policy, dry_run=dry_run)
                workflow.evalshard_session = self  # The executor is given the workflow, and finds this there.
            self.run = self.driver.run if self.driver else Run.open(policy.locate().root)
            self.site = request.site
            if self.own_executor:
                self.options.refuse_overriding(self.run.rows.values())
            if self.options.only_describes:
                if workflow.output_settings.dryrun:
                    _hide_logs(logging.WARNING)  # With -n, Snakemake would print them in front of a graph.
            elif self.driver and dry_run:
                print(plain("\n".join(self.driver.preview())))
        self.layout = self.run.layout
        atexit.register(self._require_target)

    def _require_target(self) -> None:
        """Fail if the Snakefile has no target. Snakemake would exit 0, which looks like a run that passed."""
        if self.workflow.default_target is None:
            say("evalshard: this Snakefile has no target; add `use rule give_verdict as all` after the include")
            os._exit(1)

    def _typed_text(self) -> dict[str, str]:
        """The --config values of TEXT_KEYS as they were typed, before Snakemake converted them."""
        given = self.workflow.config_settings.config
        typed = dict(word.split("=", 1) for word in sys.argv if "=" in word)
        if lost := [key for key in typed if key in config_keys() and key not in given]:
            raise UserError(
                f"Snakemake would ignore {lost[0]}={typed[lost[0]]}; put every KEY=VALUE after one --config"
            )
        typed = {
            key: text
            for key, text in typed.items()
            if not (key in ("only", "redo") and isinstance(given.get(key), list))
        }
        # Leave out values in quotes. Those are meant as YAML strings, and Snakemake has read them correctly.
        bare = {key: text for key, text in typed.items() if not re.fullmatch(r"""(["']).*\1""", text)}
        return {key: bare[key] for key in TEXT_KEYS if key in bare and given.get(key) is not None}

    def _request(self, config: dict[str, Any]) -> Request:
        paths = [Path(path) for path in dict.fromkeys(map(os.fspath, self.workflow.configfiles))]
        if self.workflow.modifier.skip_configfile and has_default_config():
            # Snakemake skips `configfile:` in a module that is handed a config.
            config, paths = overlay(documents.load(Path(DEFAULT_CONFIG)), config), [Path(DEFAULT_CONFIG), *paths]
        parsed = parse_config(config | self._typed_text(), paths)
        limits = self.workflow.resource_settings
        settings = plugin.ExecutorSettings.latest
        if settings is None:
            site = stock.site(limits.nodes or limits.cores or 1)
        else:
            jobs = None if limits.nodes == sys.maxsize else limits.nodes
            # Snakemake sets one core in a dry run if none was asked for, so do not take that as a limit.
            cores = limits.cores if "--cores" in self.options.given else None
            site = site_options.apply(self.options, load_site(settings.site).within(jobs, cores))
            if settings.site:
                paths.append(settings.site)
        not_code = (Path(parsed.manifest), Path(DEFAULT_CONFIG), *paths)
        return Request(parsed, site, Path.cwd(), not_code, options=tuple(sys.argv[1:]))

    def _after_reading_rules(self) -> None:
        """Do what needs the whole Snakefile. The first input function that Snakemake calls is the earliest chance."""
        if self._has_read_rules or not self.driver:
            return
        self._has_read_rules = True
        users_hook = self.workflow._onstart

        def onstart(log: Any) -> None:
            self._start()
            users_hook(log)

        with exit_on_user_error():
            self.options.refuse_unused(declared_rules(self.workflow), own_executor=self.own_executor)
            # An `onstart:` of ours would be skipped in a module, and replaced by one of the user's.
            set_internal(self.workflow, "_onstart", onstart)

    def _start(self) -> None:
        assert self.driver
        if self.own_executor:
            # Remove Snakemake's rate limiter. The lifecycle paces submissions, and the limiter's timer delays the exit
            # by a second.
            with exit_on_user_error():
                set_internal(self.workflow.scheduler, "job_rate_limiter", None)
            self.driver.catch_signals()
        else:
            self.site.pools[stock.POOL] = replace(
                self.site.pools[stock.POOL], counts_as=self.workflow.executor_plugin.name
            )
        with exit_on_user_error():
            self.driver.start()

    def set_default_target(self, rule: str) -> None:
        """Name the rule to run when none is asked for, since an include does not."""
        with exit_on_user_error():
            set_internal(self.workflow, "default_target", self._renamed(rule))

    def offer(self, callbacks: Mapping[str, Callable[[], None]]) -> None:
        """Take the shard jobs that Snakemake hands to our executor. The first call starts the lifecycle."""
        assert self.driver
        with exit_on_user_error():
            (self.driver.lifecycle or self.driver.serve(self._wanted_shards())).offer(callbacks)

    def is_shard_job(self, job: Any) -> bool:
        return bool(job.name == self.options.shard_rule)

    def _wanted_shards(self) -> list[str]:
        """The shards that this command's targets need, less those that also wait for a rule of the user's."""
        dag = self.workflow.dag
        return [
            job.wildcards.shard
            for job in dag.needrun_jobs()
            if self.is_shard_job(job) and all(map(self.is_shard_job, dag.job_dependencies(job)))
        ]

    def give_verdict(self, log: str) -> None:
        try:
            with exit_on_user_error():
                collected = self.driver.conclude() if self.driver else conclude(self.run)
            verdict = collected.collection.verdict
            leave_to_exit(self, collected)
        except SystemExit:
            verdict = "incomplete"
        Path(log).write_text(f"{self.layout.root}: {verdict}\n")
        quiet_snakemake_logs(self.workflow, logging.CRITICAL)  # The verdict replaces the text for a failed rule.
        if verdict != "passed":
            raise RuntimeError(f"the verdict is: {verdict}")

    def shard(self, wildcards: Any) -> Shard:
        return self.run.shards[wildcards.shard]

    def markers(self, shard_ids: Iterable[str]) -> list[str]:
        self._after_reading_rules()
        return [str(self.layout.marker(shard_id)) for shard_id in shard_ids]

    def cpus(self, shard: Shard) -> int:
        if self.own_executor:
            return self.run.representative_row(shard).size.cpus
        return stock.cpus(self.run, shard, self.site)

    def resources(self) -> dict[str, Callable[[Any], int | None]]:
        return {} if self.own_executor else stock.resources(self.workflow, self.run, self.site)
