"""What a cluster does to Jobs. Rows that wait side by side share one run, so that their waits overlap."""

import contextlib
import json
import os
import signal

import pytest
import yaml

from evalshard.backends.kubernetes import apply
from labs.kubernetes_site import Relay
from project import wait_until

pytestmark = pytest.mark.kubernetes
HOG = "python3 -c 'x = bytearray(b\"x\") * (400 << 20)'"


def endings(project, row_id):
    return [(each["cause"], each["reason"]) for each in project.attempts(row_id, "collected")]


def flags(project, row_id):
    shard_id = project.attempts(row_id)[0]["shard_id"]
    return " ".join(each["reason"] for each in project.receipts("flagged") if each["shard_id"] == shard_id)


def test_each_way_to_die_gets_its_class(remote):
    site = remote.cluster
    remote.site(
        plain=remote.pool("plain"),
        small_disk=remote.pool("small-disk", disk_mb=5),
        hurried=remote.pool("hurried", deadline_s=30),
    )
    once = '[ "$EVALSHARD_ATTEMPT" = 2 ] || '
    small = {"resources": {"mem_mb": 100}}
    remote.manifest(
        remote.traced("evicted", "go"),
        remote.traced("podless", "go"),
        remote.traced("suspended", "go"),
        {
            "id": "job-deadline",
            "shell": f"echo so far; echo start job-deadline >> {remote.trace_in_job}/log; sleep 200",
        },
        {"id": "pod-deadline", "command": "sleep 200", "needs": ["hurried"]},
        {
            "id": "disk",
            "shell": f"{once} {{ head -c 20000000 /dev/zero > /tmp/fill; sleep 200; }}",
            "needs": ["small-disk"],
        },
        {"id": "oom", "shell": f"{once} exec {HOG}", **small},
        {"id": "oom-child", "shell": f"{HOG} || exit 1", **small},
        {"id": "oom-child-unnoticed", "shell": f"{HOG}; exit 0", **small},
        defaults={"needs": ["plain"]},
    )
    driver = remote.start(packing="none")
    remote.await_starts(**{"evicted": 1, "podless": 1, "suspended": 1, "job-deadline": 1})
    site.patch("jobs", remote.job_of("job-deadline"), {"spec": {"activeDeadlineSeconds": 1}})

    # This is how Kueue preempts. The journal shows up once the driver has seen the Job run.
    wait_until(lambda: (remote.root / remote.attempts("suspended")[0]["output_prefix"] / "journal.jsonl").exists())
    site.patch("jobs", remote.job_of("suspended"), {"spec": {"suspend": True}})
    remote.await_starts(suspended=2)

    # The pod is gone before the driver looks, so only the Job can say why.
    driver.send_signal(signal.SIGSTOP)
    site.evict(*remote.pods_of("evicted"))
    wait_until(lambda: not remote.pods_of("evicted"), "the evicted pod to be gone")

    # A Job that no controller looks after keeps whatever status it is given.
    name, admin = remote.job_of("podless"), site.admin
    job = admin.call("GET", admin.path("jobs", name))
    admin.delete("jobs", name)
    wait_until(lambda: not remote.pods_of("podless"), "the pod to be gone")
    template = {"spec": job["spec"]["template"]["spec"]}
    metadata = {
        "name": name,
        "labels": {key: value for key, value in job["metadata"]["labels"].items() if "evalshard" in key},
    }
    apply.apply(
        admin,
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata,
            "spec": {"managedBy": "example.com/nobody", "template": template},
        },
    )
    site.patch("jobs", f"{name}/status", {"status": {"active": 1, "startTime": job["status"]["startTime"]}})
    driver.send_signal(signal.SIGCONT)
    remote.open_gate()

    assert driver.wait() == 1
    assert endings(remote, "evicted") == [("preemption", "its pod was evicted or preempted"), ("", "")]
    assert endings(remote, "suspended") == [("preemption", "its queue suspended it"), ("", "")]
    assert endings(remote, "podless") == [("infrastructure", "its Job shows as running, but has no pods"), ("", "")]
    assert [cause for cause, _ in endings(remote, "disk")] == ["infrastructure", ""]
    assert "ephemeral" in endings(remote, "disk")[0][1]
    for row_id in ("evicted", "podless", "disk"):
        assert (remote.result(row_id)["outcome"], remote.result(row_id)["attempt"]) == ("passed", 2)
    for row_id in ("oom", "oom-child", "oom-child-unnoticed"):
        result = remote.result(row_id)
        assert (result["failure_class"], len(remote.attempts(row_id))) == ("infrastructure", 1)
        assert "out of memory" in result["detail"] and "`mem_mb`" in result["detail"]
    for row_id in ("job-deadline", "pod-deadline"):
        assert (remote.result(row_id)["failure_class"], len(remote.attempts(row_id))) == ("timeout", 1)
    assert "so far" in remote.cli("logs", remote.root, "job-deadline").stdout
    assert (
        "evalshard: alive"
        in (remote.root / remote.attempts("pod-deadline")[0]["output_prefix"] / "task.log").read_text()
    )
    assert remote.collection()["parallel"]["preemptions"] == 2
    remote.await_nothing_left()


def test_a_pod_that_cannot_start_says_why_and_blocks_only_if_that_lasts(remote):
    site, label = remote.cluster, f"evalshard-test/{remote.store}"
    remote.site(
        never=remote.pool("never", image="localhost/absent:1", pull_patience_s=5),
        late=remote.pool("late", image="localhost/absent:2"),
        nowhere=remote.pool("nowhere", node_selector={label: "yes"}),
        pythonless=remote.pool("pythonless", python="python9"),
        unknown_account=remote.pool("unknown-account", service_account_name="nobody", pull_patience_s=1),
        wrong_dir=remote.pool("wrong-dir", claim_dir=str(remote.path.parent), claim_folder=f"{remote.store}-elsewhere"),
        unmounted=remote.pool("unmounted", image="localhost/absent:3", pull_patience_s=3, claim_dir=""),
        invalid=remote.pool("invalid", labels={"team": "not a label"}),
    )
    names = ["never", "late", "nowhere", "pythonless", "unknown-account", "wrong-dir", "unmounted", "invalid"]
    remote.manifest(*({"id": name, "command": "true", "needs": [name]} for name in names))
    driver = remote.start()
    remote.job_of("late"), remote.job_of("nowhere")
    wait_until(lambda: "ImagePullBackOff" in flags(remote, "late"), "the pull's reason")
    wait_until(lambda: "Unschedulable" in flags(remote, "nowhere"), "the scheduler's reason")
    assert "Unschedulable" in remote.cli("status", remote.root).stdout

    (pod,) = remote.pods_of("late")
    container = pod["spec"]["containers"][0] | {"image": site.image}
    site.patch("pods", pod["metadata"]["name"], {"spec": {"containers": [container]}})
    node = f"/api/v1/nodes/{pod['spec']['nodeName']}"
    site.admin.call("PATCH", node, {"metadata": {"labels": {label: "yes"}}})
    code = driver.wait()
    site.admin.call("PATCH", node, {"metadata": {"labels": {label: None}}})

    assert code == 1
    for row_id in ("late", "nowhere"):
        assert remote.result(row_id)["outcome"] == "passed"
    # Waiting uses no attempt. A kubelet that has not yet seen its node's new label rejects the pod, and that uses one.
    assert endings(remote, "late") == [("", "")]
    assert [each for each in endings(remote, "nowhere") if not each[1].startswith("NodeAffinity:")] == [("", "")]
    for row_id, why in {
        "never": "ImagePullBackOff",
        "pythonless": "python9",
        "unknown-account": "nobody",
        "wrong-dir": "is missing; was it staged on this volume?",
        "unmounted": "the pod that reaches the claim cannot run: ImagePullBackOff",
        "invalid": "the cluster refuses its Job",
    }.items():
        assert remote.result(row_id)["outcome"] == "blocked", row_id
        assert why in remote.result(row_id)["detail"]
    remote.await_nothing_left()


def test_an_api_server_that_does_not_answer_changes_nothing(remote):
    with contextlib.closing(Relay(remote.cluster)) as relay:
        remote.env["KUBECONFIG"] = relay.kubeconfig
        remote.manifest(remote.traced("a", "go"), remote.traced("b", depends_on=["a"]))
        driver = remote.start()
        remote.await_starts(a=1)
        remote.job_of("a")
        relay.up = False
        wait_until(lambda: "its state is unknown" in driver.log.read_text(), "the outage to be noticed")
        remote.open_gate()
        wait_until(lambda: remote.listed("jobs")[0]["status"].get("succeeded"), "the Job to end")
        assert not remote.receipts("collected")
        relay.up = True
        assert driver.wait() == 0, driver.log.read_text()
    assert "answers again" in driver.log.read_text()
    assert remote.starts() == {"a": 1, "b": 1}


def test_after_a_kill_jobs_are_found_by_name_and_those_that_expired_by_their_evidence(remote):
    admin = remote.cluster.admin
    remote.env["MINE"] = "s3cr3t-of-the-row"
    remote.configure(ttl_s=0)
    remote.manifest(remote.traced("expires", "early"), remote.traced("stays", "go", secrets=["MINE"]))
    driver = remote.start()
    remote.await_starts(expires=1, stays=1)
    remote.job_of("expires")
    name = remote.job_of("stays")
    uid = admin.call("GET", admin.path("jobs", name))["metadata"]["uid"]
    os.killpg(driver.pid, signal.SIGKILL)
    driver.wait()

    # As if the kill had come before either ID was recorded, and before the Secret was made.
    ledger = remote.root / "ops/task-receipts.jsonl"
    lines = ledger.read_text().splitlines(keepends=True)
    ledger.write_text("".join(lines[: [json.loads(line)["event"] for line in lines].index("submitted")]))
    admin.delete("secrets", name)
    remote.open_gate("early")
    wait_until(lambda: len(remote.listed("jobs")) == len(remote.listed("pods")) == 1, "the Job to expire")

    # From another namespace every Job would seem to be gone.
    remote.configure(namespace="elsewhere")
    astray = remote.start()
    wait_until(lambda: "another cluster or namespace" in astray.log.read_text(), "the refusal")
    astray.kill()
    astray.wait()

    remote.configure(ttl_s=0)
    again = remote.start()
    remote.job_of("stays")
    assert [job["metadata"]["uid"] for job in remote.listed("jobs")] == [uid]
    (secret,) = remote.listed("secrets")
    assert (list(secret["data"]), secret["metadata"]["ownerReferences"][0]["uid"]) == (["MINE"], uid)
    # Sending it again is answered with 409, which is no second Job either.
    saved = remote.root / f"ops/yaml/{remote.attempts('stays')[0]['shard_id']}.1.yaml"
    apply.apply(admin, next(yaml.safe_load_all(saved.read_text())))
    assert [job["metadata"]["uid"] for job in remote.listed("jobs")] == [uid]
    remote.open_gate()
    assert again.wait() == 0, again.log.read_text()
    assert remote.starts() == {"expires": 1, "stays": 1}
    assert {receipt["state"] for receipt in remote.receipts("submitted")} == {"adopted"}
    remote.await_nothing_left()
