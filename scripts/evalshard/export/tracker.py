"""Sends entries to MLflow. Each is found again by its tags, and only what it lacks is sent."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from evalshard import files
from evalshard.collect import Collected
from evalshard.errors import Refusal
from evalshard.export.entries import Entry, entries
from evalshard.files import locked

MOST_ENTRIES = 10_000
UID, ROW, DIGEST = "evalshard.run_uid", "evalshard.row_id", "evalshard.digest"
_STATUS = {"passed": "FINISHED", "pending": "SCHEDULED"}
_SETTINGS = {
    # The client would retry for minutes, and a creation that it sent twice would be a duplicate.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


class Sent(NamedTuple):
    run_id: str
    written: int
    unchanged: int
    left_out: int = 0


def send(collected: Collected, uri: str, experiment: str) -> Sent:
    wanted = entries(collected)
    # Each row costs several requests, and scores.csv goes with the whole.
    left_out = len(wanted) - 1 if len(wanted) > MOST_ENTRIES else 0
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
    except ImportError:
        raise Refusal(
            "MLflow's client is not installed; install the `mlflow` extra: pip install mlflow-skinny"
        ) from None
    try:
        # Two exports of one run take turns, or both would find nothing and create everything.
        with locked(collected.run.layout.ops):
            return _send(MlflowClient(uri), collected, wanted, experiment, left_out)
    except (MlflowException, OSError) as error:
        cause = collected.run.mask.whole(_LOGIN.sub("", str(error)).encode()).decode()[:500]
        raise Refusal(
            f"MLflow did not take the run: {cause}\nIts verdict stands; run the same command again to send the rest."
        ) from None


def _send(client: Any, collected: Collected, wanted: list[Entry], experiment: str, left_out: int) -> Sent:
    found = client.get_experiment_by_name(experiment)
    experiment_id = found.experiment_id if found else client.create_experiment(experiment)
    uid = collected.run.plan.run_uid
    known = {each.data.tags.get(ROW, ""): each for each in _search(client, experiment_id, uid)}
    # A row that failed once and has passed since may have nothing else to show.
    listed = {entry.row_id for entry in wanted}
    passed = {"evalshard.outcome": "passed", "evalshard.failure_class": ""}
    wanted = (
        wanted[:1]
        if left_out
        else wanted
        + [
            Entry(row_id, row_id, "passed", 0, None, {}, passed, {})
            for row_id in known
            if row_id not in listed and collected.states.get(row_id) == "passed"
        ]
    )
    reported = collected.run.history.reported
    reports = reported.files if reported and not collected.collection.problems else {}
    parent, written = "", 0
    for entry in wanted:
        remote = known.get(entry.row_id)
        if remote is None:
            tags = {UID: uid} | ({ROW: entry.row_id, "mlflow.parentRunId": parent} if parent else {})
            remote = client.create_run(experiment_id, round(entry.began * 1000), tags, entry.name)
        run_id, digest = remote.info.run_id, files.digest([entry, {} if parent else reports])
        if remote.data.tags.get(DIGEST) != digest:
            _update(client, remote, entry)
            for path in () if parent else (collected.run.layout.html, collected.run.layout.scores):
                if path.name in reports:
                    client.log_artifact(run_id, str(path))
            # Last, so that an export that was cut short is taken up again.
            client.set_tag(run_id, DIGEST, digest)
            written += 1
        parent = parent or run_id
    return Sent(parent, written, len(wanted) - written, left_out)


def _search(client: Any, experiment_id: str, uid: str) -> Iterator[Any]:
    token = None
    while True:
        page = client.search_runs([experiment_id], f"tags.`{UID}` = '{uid}'", page_token=token)
        yield from page
        if not (token := page.token):
            return


def _update(client: Any, remote: Any, entry: Entry) -> None:
    from mlflow.entities import Metric, Param, RunTag

    run_id, held = remote.info.run_id, remote.data.metrics
    at = round((entry.ended or entry.began) * 1000)
    # MLflow shows the value of the highest step.
    metrics = [
        Metric(key, value, at, len(client.get_metric_history(run_id, key)) if key in held else 0)
        for key, value in entry.metrics.items()
        if held.get(key) != value
    ]
    params, tags = [Param(*item) for item in entry.params.items()], [RunTag(*item) for item in entry.tags.items()]
    client.log_batch(run_id, metrics, params, tags)
    client.set_terminated(run_id, _STATUS.get(entry.state, "FAILED"), at or None)
