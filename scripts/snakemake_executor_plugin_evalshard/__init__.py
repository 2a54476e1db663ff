"""Hands Snakemake's shard jobs to evalshard's lifecycle. Every Snakemake imports this, so it imports nothing heavy."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor, SubmittedJobInfo
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_evalshard.quick_start import defer_pandas

defer_pandas()

common_settings = CommonSettings(non_local_exec=True, implies_no_shared_fs=False, job_deploy_sources=False)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    # Snakemake's argument parser understands Optional, and not `| None`.
    site: Optional[Path] = field(default=None, metadata={"help": "The site file, which says where rows run."})  # noqa: UP045

    # Settings are built before the Snakefile is read, in dry runs too, but are not handed to it.
    latest: ClassVar["ExecutorSettings | None"] = None

    def __post_init__(self) -> None:
        if self.site:
            self.site = self.site.absolute()  # Before --directory takes effect.
        ExecutorSettings.latest = self


class Executor(AbstractExecutor):
    def run_jobs(self, jobs: list[Any]) -> None:
        session = getattr(self.workflow, "evalshard_session", None)
        if session is None:
            raise WorkflowError("the evalshard executor runs only evalshard's workflow")
        for job in jobs:
            if job.is_group():
                raise WorkflowError("evalshard puts rows into shards itself; leave out `group:`")
            if not session.is_shard_job(job):
                raise WorkflowError(f"the evalshard executor runs only shards; mark {job.name} `localrule: True`")
        session.offer({job.wildcards.shard: partial(self.report_job_success, SubmittedJobInfo(job)) for job in jobs})

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def shutdown(self) -> None:
        """The lifecycle's threads end with the process."""

    def cancel(self) -> None:
        """Jobs outlive a driver that fails, and the next one adopts them."""

    def handle_job_success(self, job: Any) -> None:
        """A shard is published before its job is reported."""

    def handle_job_error(self, job: Any) -> None:
        """A row's failure is an outcome, never a job's error."""
