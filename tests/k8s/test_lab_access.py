"""Who may do what, and what is refused before anything is launched."""

import base64
import contextlib
import shutil
from urllib.parse import urlsplit

import pytest

from cloudml.registry import Registry
from evalshard.backends.kubernetes import api, queries
from project import wait_until

pytestmark = pytest.mark.kubernetes


def test_rows_that_can_never_run_are_blocked_with_the_reason(remote):
    site, admin = remote.cluster, remote.cluster.admin
    gpus = [int(node["status"]["allocatable"].get("nvidia.com/gpu", 0)) for node in admin.listed("/api/v1/nodes")]
    unbound = {"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "9Pi"}}}
    admin.create("persistentvolumeclaims", {"metadata": {"name": remote.store}, "spec": unbound})
    powerless = site.write_kubeconfig("powerless", {"token": site.new_token("default")})
    remote.site(
        sees_nodes=remote.pool("sees-nodes", "gpu", kubeconfig=site.admin_kubeconfig),
        powerless=remote.pool("powerless", kubeconfig=powerless),
        unbound=remote.pool("unbound", claim=remote.store),
        no_claim=remote.pool("no-claim", claim="absent"),
        no_context=remote.pool("no-context", context="absent"),
        apart=remote.pool("apart", rendezvous_s=3, node_selector={"evalshard-test/absent": "yes"}),
    )
    sizes = {"fits": (max(gpus), 1), "wide": (max(gpus) + 1, 1), "many": (1, sum(gpus) + 1)}
    remote.manifest(
        *(
            {"id": name, "needs": ["sees-nodes"], "resources": {"gpus": g, "nodes": n}}
            for name, (g, n) in sizes.items()
        ),
        *({"id": name, "needs": [name]} for name in ("powerless", "unbound", "no-claim", "no-context")),
        {"id": "apart", "needs": ["apart"], "resources": {"nodes": 2}},
        defaults={"command": "true"},
    )
    output = remote.run(code=1)
    admin.delete("persistentvolumeclaims", remote.store)
    assert "Traceback" not in output
    assert remote.result("fits")["outcome"] == "passed"
    for row_id, why in {
        "wide": f"needs {max(gpus) + 1} nvidia.com/gpu on one node, and the pool's largest has {max(gpus)}",
        "many": f"needs {sum(gpus) + 1} x 1 = {sum(gpus) + 1} nvidia.com/gpu, and the pool's {sum(gpus)} on",
        "powerless": "may not create jobs",
        "unbound": f"claim {remote.store} is Pending, not Bound",
        "no-claim": "claim absent does not exist",
        "no-context": "absent",
        "apart": "the rendezvous probe failed: no result within 3 s (Unschedulable",
    }.items():
        assert remote.result(row_id)["outcome"] == "blocked"
        assert why in remote.result(row_id)["detail"]
    assert [receipt["row_ids"] for receipt in remote.receipts("submit_pending")] == [["fits"]]
    wait_until(lambda: not remote.listed("jobs", "probe"), "the probe to be removed")


def test_a_pools_settings_reach_its_pods(remote):
    admin = remote.cluster.admin
    held = {"token": base64.b64encode(b"held-by-the-cluster").decode()}
    admin.create("secrets", {"metadata": {"name": remote.store}, "data": held})
    remote.env["MINE"] = "s3cr3t-of-the-row"
    toleration = {"key": "team", "value": "evals", "effect": "NoExecute", "tolerationSeconds": 60}
    remote.configure(
        node_selector={"kubernetes.io/os": "linux"},
        tolerations=[toleration],
        service_account_name="default",
        labels={"example.com/queue-name": "evals"},
        image_pull_secrets=["registry"],
        env={"LITERAL": "$(HOSTNAME) $$"},
        secret_refs={"THEIRS": f"{remote.store}/token"},
        omit_job_cleanup=True,
    )
    remote.manifest({"id": "a", "shell": 'echo "$LITERAL $MINE $THEIRS"', "secrets": ["MINE", "THEIRS"]})
    remote.run()
    admin.delete("secrets", remote.store)
    assert remote.stdout("a") == "$(HOSTNAME) $$ [masked MINE] [masked THEIRS]\n"
    (job,), (pod,) = remote.listed("jobs"), remote.listed("pods")
    assert not remote.listed("secrets")
    assert {each["metadata"]["labels"]["example.com/queue-name"] for each in (job, pod)} == {"evals"}
    assert toleration.items() <= pod["spec"]["tolerations"][0].items()
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    admin.delete("jobs", job["metadata"]["name"])


def test_a_tag_is_pinned_to_its_digest_and_may_not_move(remote):
    with Registry() as registry:
        digest = registry.push("team/evals", "v1")
        # No node can pull from this machine's loopback, which blocks the row and leaves it open.
        remote.configure(image=f"{registry.host}/team/evals:v1", pull_patience_s=0)
        remote.manifest({"id": "a", "command": "true"})
        remote.run(code=1)
        assert f"team/evals:v1@{digest}" in (remote.root / "ops/yaml/s01.1.yaml").read_text()
        registry.push("team/evals", "v1", "other content")
        remote.run(code=1)
    assert "the image has moved" in remote.result("a")["detail"]


def test_a_pods_own_service_account_is_used_and_read_again(site, tmp_path, monkeypatch):
    server = site.server
    if "certificate-authority" in server:
        shutil.copy(server["certificate-authority"], tmp_path / "ca.crt")
    else:
        (tmp_path / "ca.crt").write_bytes(base64.b64decode(server["certificate-authority-data"]))
    (tmp_path / "namespace").write_text(site.admin.namespace)
    (tmp_path / "token").write_text("expired")
    monkeypatch.setattr(api, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", urlsplit(server["server"]).hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(server["server"]).port or 443))
    cluster = api.Cluster()
    assert cluster.fingerprint == site.admin.fingerprint
    with contextlib.ExitStack() as stack:
        for name in ("paged-1", "paged-2", "paged-3"):
            template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": site.image}]}}
            metadata = {"name": name, "labels": {"paged": "yes"}}
            site.admin.create("jobs", {"metadata": metadata, "spec": {"suspend": True, "template": template}})
            stack.callback(site.admin.delete, "jobs", name)
        (tmp_path / "token").write_text(site.token)
        monkeypatch.setattr(api, "PAGE", 1)
        found = queries.workloads(cluster, "paged=yes")
    assert list(found) == ["paged-1", "paged-2", "paged-3"]
    assert queries.status_of(found["paged-1"]).reason == "suspended, until a queue admits it"
