"""The stock SLURM plugin is imported without pandas, and can still write the report that needs it."""

import os
import subprocess
import sys

SCRIPT = """
import logging, sys
import snakemake_executor_plugin_evalshard, snakemake_executor_plugin_slurm as stock

assert "pandas" not in sys.modules
for run_id in ("first", "second"):
    stock.create_efficiency_report(e_threshold=0.8, run_uuid=run_id, e_report_path=".", logger=logging.getLogger())
"""
# A stand-in for sacct: a job and its step, which has used half of its time on the CPU.
SACCT = """#!/bin/sh
echo '7|run|rule_a|00:01:00|00:00:30|1|1||1G'
echo '7.0|python||00:01:00|00:00:30|1|1|512M|'
"""


def test_the_efficiency_report_imports_pandas_only_when_it_is_written(tmp_path):
    (tmp_path / "sacct").write_text(SACCT)
    (tmp_path / "sacct").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, check=True)
    for run_id in ("first", "second"):
        assert ",50.0," in (tmp_path / f"efficiency_report_{run_id}.csv").read_text()


def test_the_reports_other_names_can_be_imported():
    script = (
        "import snakemake_executor_plugin_evalshard\n"
        "from snakemake_executor_plugin_slurm.efficiency_report import parse_maxrss\n"
        "assert parse_maxrss('2G') == 2048"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
