import time

import pytest

from evalshard.manifest import native
from evalshard.state.run import Run
from evalshard.support.errors import UserError
from project import wait_until

OUTAGE = "echo 'openai.RateLimitError: Error code: 429' >&2; exit 1"
NO_MEMORY = "python3 -c 'raise MemoryError'"


def counting(row_id, failure, failures, **more):
    """A row that counts its attempts in its state, and fails the first ones."""
    script = f"echo x >> {{state_dir}}/n; wc -l < {{state_dir}}/n\n[ $(wc -l < {{state_dir}}/n) -gt {failures} ] || "
    return {"id": row_id, "shell": f"{script}{{ {failure}; }}", **more}


def test_retries_carry_on_from_the_state_and_memory_only_grows(project):
    project.manifest(
        counting("limited", OUTAGE, 2, retries={"provider_outage": 5}),
        counting("gives-up", OUTAGE, 9, retries={"provider_outage": 1}),
        counting("other-class", "exit 1", 9, retries={"provider_outage": 5}),
        counting("by-default", OUTAGE, 9),
        counting("no-retry", "kill -KILL $$", 9, retries={"infrastructure": 0}),
        counting("grows", "kill -KILL $$", 2, resources={"mem_mb": [10, 20, 30]}),
        counting("outgrows", NO_MEMORY, 9, resources={"mem_mb": [10, 20]}),
        counting("same-memory", NO_MEMORY, 9, retries={"infrastructure": 3}),
    )
    began = time.monotonic()
    project.run(code=1)
    assert time.monotonic() - began > 1 + 2
    ended = {
        each.name: (int(project.stdout(each.name)), project.result(each.name)["failure_class"])
        for each in (project.root / "rows").iterdir()
    }
    assert ended == {
        "limited": (3, ""),
        "gives-up": (2, "provider_outage"),
        "other-class": (1, "harness"),
        "by-default": (1, "provider_outage"),
        "no-retry": (1, "infrastructure"),
        "grows": (3, ""),
        "outgrows": (2, "infrastructure"),
        "same-memory": (1, "infrastructure"),
    }
    assert "give it more memory with `mem_mb`" in project.result("same-memory")["detail"]
    run = Run.open(project.root)
    assert run.representative_row(run.shards[run.shard_of["grows"]]).size.mem_mb == 30
    assert "2 retries after failures that measured nothing" in (project.root / "eval_harness.md").read_text()
    (project.root / "ops/state/limited/n").write_text("not evidence")
    project.cli("check", project.root, code=1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("retries: {agent_behavior: 1}", "such a failure is a result"),
        ("retries: {preemtion: 1}", "did you mean `preemption`"),
        ("retries: {timeout: -1}", "retries"),
        ("resources: {mem_mb: [20, 10]}", "rising values"),
        ("resources: {mem_mb: []}", "rising values"),
    ],
)
def test_bad_retries_are_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        native.read(tmp_path / "m.yaml", f"rows: [{{id: a, command: x, {keys}}}]".encode(), {})


def test_the_state_starts_empty_once_an_input_has_changed(project, tmp_path):
    weights = tmp_path / "weights.bin"
    weights.write_text("old")
    project.manifest(counting("a", f"test -s {weights}; exit 1", 9))
    seen = []
    for content in (None, None, "replaced"):
        if content:
            weights.write_text(content)
        project.cli("retry", project.root, "--reason", "again")
        project.run(code=1)
        seen.append(int(project.stdout("a")))
    assert seen == [1, 2, 1]
    assert "2 retries after failures that measured nothing" in (project.root / "report.html").read_text()


def test_a_row_with_retries_may_fail_in_a_job_that_a_revision_has_taken_it_out_of(project):
    llm = {
        "command": "python3 -m http.server -b 127.0.0.1 {port}",
        "health_url": "tcp://127.0.0.1:{port}",
        "max_rows": 2,
    }
    keys = {"uses": ["llm"], "retries": {"provider_outage": 3}}
    failing = project.traced("edited", "go", **keys)
    failing["command"][2] += f"; {OUTAGE}"
    project.site(box={"backend": "local", "cpus": 8})
    project.manifest(failing, project.traced("kept", "go", **keys), services={"llm": llm})
    first = project.start()
    wait_until(lambda: len(project.starts()) == 2)
    first.kill()
    first.wait()
    edited = {"id": "edited", "command": "true", "retries": keys["retries"]}
    project.manifest(edited, project.traced("kept", "go", **keys), services={"llm": llm})
    second = project.start()
    wait_until(lambda: project.receipts("revised"))
    project.open_gate()
    assert second.wait() == 0, second.log.read_text()
    assert {"edited": "provider_outage"} in [each.get("retry_grounds") for each in project.receipts("collected")]
