import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import served
from evalshard.backends.local.pool import LocalPool
from evalshard.backends.pool import Pool
from evalshard.lifecycle import state_dirs
from evalshard.lifecycle.rebalance import Rebalancer
from evalshard.manifest.rows import ProviderUse
from evalshard.manifest_kinds import read_manifest
from evalshard.model.identity import service_digests
from evalshard.model.layout import Layout
from evalshard.placement.claims import claims, jobs_at_once, most_lanes
from evalshard.state.usage import expected_hours
from evalshard.worker import evidence


def row(model="a", uses="{state_dir}", **service):
    llm = {"command": "serve {model} {port}", "health_url": "tcp://127.0.0.1:{port}"} | service
    llm = service if "url" in service else llm
    entry = {"id": "r", "matrix": {"model": model}, "uses": "llm", "command": ["ask", uses]}
    return read_manifest(Path("m.json"), json.dumps({"services": {"llm": llm}, "rows": [entry]}).encode(), {}).rows[0]


def test_rows_share_their_model_and_its_time_is_counted(project):
    project.site(box={"backend": "local", "provides": ["gpu"], "cpus": 8, "gpus": ["0", "1"]})
    served.prepare(project, gpus=1)
    times = served.run_and_verify(project)
    loads = [each for each in times.loads if each.name == "llm"]
    assert times.hours["GPU"] * 3600 > sum(each.end - each.start for each in loads) > 1.5
    assert all(wait.end <= load.start for wait in times.waits for load in loads if wait.attempt is load.attempt)
    assert project.collection()["parallel"]["queue_wait_s"] <= sum(each.end - each.start for each in times.waits) + 0.01


def test_an_idle_gpu_gets_a_further_copy_and_unstarted_rows_move_to_it(project):
    project.site(box={"backend": "local", "provides": ["gpu"], "cpus": 8, "gpus": ["0", "1"]})
    loads = f"'{project.trace}/loads'"
    llm = {
        "shell": f"echo $CUDA_VISIBLE_DEVICES >> {loads}; exec python3 -m http.server -b 127.0.0.1 {{port}}",
        "health_url": "tcp://127.0.0.1:{port}",
        "resources": {"gpus": 1},
        "max_rows": 2,
    }
    # No row ends before both copies have one.
    ports = f"'{project.trace}/ports'"
    meet = f"echo {{llm.port}} >> {ports}; until [ $(sort -u {ports} | wc -l) -ge 2 ]; do sleep 0.02; done"
    rows = {"id": "{n}", "matrix": {"n": {"range": [0, 8]}}, "uses": "llm", "shell": meet, "timeout_s": 60}
    project.manifest(rows, services={"llm": llm})
    project.run()
    assert sorted((project.trace / "loads").read_text().split()) == ["0", "1"]
    assert len((project.trace / "ports").read_text().split()) == 8


@pytest.mark.parametrize(("load_s", "copies"), [(1, 3), (20, 1), (100, 0)])
def test_once_rows_are_timed_a_further_copy_must_repay_its_load(load_s, copies):
    rebalancer = Rebalancer(SimpleNamespace(clock=lambda: 0), {}, lambda _: 3)
    rebalancer._load_s["llm",], rebalancer._row_s["llm",] = load_s, 1
    job = SimpleNamespace(attempt=SimpleNamespace(lanes=2), job=SimpleNamespace(row=row()))
    backlog = SimpleNamespace(pool=LocalPool(backend="local"))
    assert rebalancer._further_jobs(backlog, job, None, unstarted=100, room=3) == copies


def test_what_decides_a_services_answers_is_part_of_the_identity():
    def digest(**changes):
        return service_digests(row(**changes), {})["llm"]

    same = [{}, {"max_rows": 4, "resources": {"gpus": 2}}, {"command": "serve a 80", "health_url": "tcp://h:80"}]
    assert len({digest(**each) for each in same}) == 1
    others = [{}, {"model": "b"}, {"env": {"DTYPE": "half"}}, {"url": "http://one"}, {"url": "http://two"}]
    assert len({digest(**each) for each in others}) == len(others)


@pytest.mark.slow
def test_a_replaced_model_makes_only_its_rows_out_of_date(project, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("weights")
    llm = {
        "command": ["sh", "-c", "exec python3 -m http.server -b 127.0.0.1 {port}", f"{tmp_path}/{{model}}"],
        "health_url": "tcp://127.0.0.1:{port}",
    }
    rows = {"id": "{model}", "matrix": {"model": ["a", "b"]}, "uses": "llm", "command": "true"}
    project.manifest(rows, services={"llm": llm})
    project.run()
    (tmp_path / "b").write_text("other weights")
    project.run(code=None)
    assert list(project.collection()["out_of_date"]) == ["b"]


@pytest.mark.slow
def test_services_work_under_a_stock_executor(project):
    served.prepare(project)
    project.profile = None
    project.run("--cores", "2", "--keep-going", code=1)
    assert (project.stdout("a-0"), project.stdout("b-2")) == ("[] None A\n", "[] None B\n")


@pytest.mark.parametrize(("given", "at_once"), [({}, 64), ({"max_rows": 3}, 3)])
def test_a_running_server_gets_no_more_rows_than_it_takes(given, at_once):
    held = claims(row(url="http://judge", **given), "pool", Pool(backend="any"), "result")
    assert jobs_at_once(held, 0) == at_once


@pytest.mark.parametrize(
    ("provider_limit", "cpus", "purpose", "at_once"),
    [(9, 9, "result", 8), (3, 9, "result", 3), (9, 5, "result", 4), (9, 9, "latency", 1)],
)
def test_a_shared_job_runs_no_more_rows_than_pool_provider_and_purpose_allow(provider_limit, cpus, purpose, at_once):
    shared = replace(row(max_rows=8), provider=ProviderUse(name="p", targets=("local",), max_active=provider_limit))
    pool = LocalPool(backend="local", cpus=cpus)
    assert most_lanes(shared, "here", pool, purpose) == at_once
    assert jobs_at_once(claims(shared, "here", pool, purpose, at_once), 0) == 1


def test_a_jobs_hours_include_its_services_loading_and_life():
    shared = row(resources={"gpus": 2}, max_rows=4)
    assert expected_hours(shared, 8 * 3600, 3600, 4, {"llm": 1800}) == {"GPU": 5, "CPU": 10.5}
    assert expected_hours(shared, 3600, 3600, 4, {}) == {"GPU": 2, "CPU": 2}


@pytest.mark.parametrize(("last", "is_kept"), [(evidence.SERVICE_LOST, False), (evidence.SERVICE_ENDED, True)])
def test_a_state_dir_is_emptied_if_the_job_was_killed_just_after_a_loss(tmp_path, last, is_kept):
    run = SimpleNamespace(layout=Layout(tmp_path), rows={"r": row()})
    attempt = SimpleNamespace(key=("s01", 1), opened=SimpleNamespace(row_ids=("r",)), row_ids=("r",))
    for folder in (state_dirs.folder(run, "r"), run.layout.attempt("s01", 1)):
        folder.mkdir(parents=True)
    events = [{"event": "started", "row_id": "r"}, {"event": last, "service": "llm"}]
    (run.layout.attempt("s01", 1) / evidence.JOURNAL).write_bytes(b"".join(map(evidence.line, events)))
    state_dirs.keep_returned(run, attempt)
    assert state_dirs.folder(run, "r").exists() == is_kept


def test_rows_of_different_scenes_share_no_job_even_with_one_service(project):
    project.site(box={"backend": "local", "cpus": 8})
    llm = {"command": "python3 -m http.server -b 127.0.0.1 {port}", "health_url": "tcp://127.0.0.1:{port}"}
    rows = {"id": "{scene}-{n}", "matrix": {"scene": ["lab", "yard"], "n": [1, 2, 3]}, "scene": "{scene}"}
    project.manifest(rows | {"uses": ["llm"], "command": "true"}, services={"llm": llm | {"max_copies": 1}})
    project.run()
    jobs = sorted(each["row_ids"] for each in project.receipts("submit_pending"))
    assert jobs == [["lab-1", "lab-2", "lab-3"], ["yard-1", "yard-2", "yard-3"]]
