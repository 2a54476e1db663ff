"""Export to a real MLflow server on this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import urllib.request

import pytest

from project import BIN, wait_until
from scores.made import command, leaves

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"

    def answers():
        assert process.poll() is None, (home / "log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{uri}/health", timeout=5):
            return True

    argv = [BIN / "mlflow", "server", "--port", str(port), "--workers", "1", "--backend-store-uri", "sqlite:///db"]
    with pytest.MonkeyPatch.context() as patch, (home / "log").open("w") as log:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        process = subprocess.Popen(argv, cwd=home, stdout=log, stderr=log, start_new_session=True)
        try:
            wait_until(answers, "the MLflow server", 240)
            yield uri
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def exported(server, project, experiment):
    from mlflow import MlflowClient

    said = project.cli("export", project.root, "--to", "mlflow", "--tracking-uri", server, "--experiment", experiment)
    assert said.returncode == 0, said.stdout
    client = MlflowClient(server)
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    named = {run.info.run_name: run for run in runs}
    assert len(named) == len(runs)
    return client, named, said.stdout


def test_exporting_twice_makes_no_duplicates(server, mixed):
    client, runs, _ = exported(server, mixed, "twice")
    whole, row = runs["evals"], runs["undeclared"]
    assert (whole.info.status, whole.data.tags["evalshard.verdict"]) == ("FAILED", "failed")
    assert whole.data.metrics["a/acc"] == pytest.approx(0.2) and "b/acc" not in whole.data.metrics
    assert row.data.metrics == {"arc/acc_none": 0.5, "arc/acc_none.n": 10}
    assert row.data.tags["mlflow.parentRunId"] == whole.info.run_id
    assert runs["m-a-2"].data.params == {"model": "a", "seed": "2"}
    assert {each.path for each in client.list_artifacts(whole.info.run_id)} == {"report.html", "scores.csv"}

    # As if the first export had been cut short just before this row was marked as whole.
    client.delete_tag(row.info.run_id, "evalshard.digest")
    _, again, said = exported(server, mixed, "twice")
    assert "1 run written" in said
    assert {run.info.run_id for run in again.values()} == {run.info.run_id for run in runs.values()}
    assert len(client.get_metric_history(row.info.run_id, "arc/acc_none")) == 1


def test_a_retried_row_updates_its_entry(server, project):
    gate = f"[ -e '{project.trace}/go' ]"
    project.manifest(leaves("scored", {"s.json": '{"acc": 1}'}, gate), {"id": "bare", "shell": gate})
    project.run(code=1)
    assert {run.info.status for run in exported(server, project, "retry")[1].values()} == {"FAILED"}
    project.open_gate()
    project.cli("retry", project.root, "scored", "bare", "--reason", "the gate is open", code=0)
    project.run()
    runs = exported(server, project, "retry")[1]
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 3
    assert runs["evals"].data.metrics["rows.failed"] == 0


def test_a_tracker_that_is_down_changes_nothing(project):
    project.run()
    before = {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}
    # Bound but not listening, so that nobody else can have the port.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter22@127.0.0.1:{closed.getsockname()[1]}"
        said = project.cli("export", project.root, "--to", "mlflow", "--tracking-uri", uri, code=2).stdout
    assert "verdict stands" in said and "Traceback" not in said and "hunter22" not in said
    assert before == {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}
    assert command("check", project.root)[0] == 0
