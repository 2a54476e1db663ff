import hashlib
import json
import shutil
import stat

import pytest
from msgspec.structs import replace

from evalshard.evidence.audit import audit
from evalshard.evidence.collect import collect
from evalshard.gates import catalog, publication
from evalshard.gates.record_store import GateRecordStore
from evalshard.model.plan import Reuse
from evalshard.scores.standing import check
from evalshard.state.run import Run
from evalshard.support.errors import UserError
from project import validate

MAPS = ("--artifact", "map.json", "--score")


@pytest.fixture
def copied(fresh, finished_once):
    """Another project, which has the run's folder and nothing else of its history."""
    fresh.root = fresh.path.parent / "from afar"
    shutil.copytree(finished_once.root, fresh.root, symlinks=True)
    del fresh.env["ACME_API_KEY"]
    return fresh


def entries(project):
    document = json.loads((project.path / "results/catalog.json").read_text())
    validate(document, "catalog")
    return document["entries"]


def test_a_run_copied_alone_is_published_under_an_identity_that_cannot_change(copied):
    assert "add --yes" in copied.call("publish", copied.root, code=2).err
    assert "would be published" in copied.call("publish", copied.root, "--dry-run", "--yes").out
    assert not (copied.path / "results").exists()
    assert (copied.root / "ops/site.json").exists()
    assert (
        "approval at" in copied.call("publish", copied.path / ".." / copied.root.name, "--yes", "--by", "the owner").out
    )
    (entry,) = entries(copied)
    assert (entry["name"], entry["published_by"], entry["complete_baseline"]) == ("evals", "the owner", True)
    assert f"Already published as {entry['id']}" in copied.call("publish", copied.root, "--yes").out
    assert entries(copied) == [entry]
    shutil.rmtree(copied.root)
    with copied.inside():
        root = catalog.resolve("evals").absolute()
        assert root == catalog.resolve(entry["id"]).absolute() == copied.path / "results" / entry["id"]
    copied.call("check", root)
    assert not (root / "ops/site.json").exists()
    assert not (root / "rows/eval-1/scores.json").stat().st_mode & stat.S_IWUSR
    (root / "ops/task-receipts.jsonl").unlink()
    (root / "ops/task-receipts.jsonl").write_text("")
    with pytest.raises(UserError, match="was changed after it was published"):
        catalog.resolve("evals", root.parent)
    with pytest.raises(UserError, match="did you mean `evals`"):
        catalog.resolve("eval", root.parent)


def test_compare_names_a_published_run_as_its_baseline(copied):
    copied.env["HOME"] = str(copied.path.parent)
    copied.configure({"results": "~/curated"})
    assert "nor a published run" in copied.call("compare", "evals", copied.root, code=2).err
    copied.call("publish", copied.root, "--yes")
    assert "coverage" in copied.call("compare", "evals", copied.root).out


def test_publishing_reopens_no_gate_and_keeps_the_evidence_out_of_git(finished):
    finished.call("publish", finished.root, "--yes")
    seen = finished.git("ls-files", "--others", "--exclude-standard").splitlines()
    assert (
        {"catalog.json", "eval_harness.md"}
        <= {name.rpartition("/")[2] for name in seen}
        <= {*catalog.TRACKED, "catalog.json"}
    )
    finished.call("gates")


def test_in_a_terminal_only_yes_publishes(copied):
    assert copied.in_terminal("publish", copied.root, typed="no\n").returncode == 2
    assert not (copied.path / "results").exists()
    assert copied.in_terminal("publish", copied.root, "--name", "v1", typed="yes\n").returncode == 0
    assert entries(copied)[0]["id"].startswith("v1-")


@pytest.mark.parametrize(
    ("pattern", "told"),
    [
        ("rows/eval-2/scores.json", "rows/eval-2/scores.json was changed"),
        ("eval_harness.md", "eval_harness.md was changed"),
        ("ops/gates/records/approval-*", "failed     gates"),
        ("ops/gates/inputs/*", "failed     evidence"),
        ("ops/source/code/evaluate.sh", "unverified: evaluate.sh changed in the snapshot"),
        ("ops/plan.json", "cannot be published"),
    ],
)
def test_an_edit_fails_the_audit(copied, pattern, told):
    with next(copied.root.glob(pattern)).open("a") as file:
        file.write(" ")
    assert told in copied.call("publish", copied.root, "--yes", code=1).out
    assert told in copied.call("publish", copied.root, *MAPS, "coverage", "--pick", "eval-1", "--yes", code=1).out
    assert not (copied.path / "results").exists()


def test_a_credential_in_the_run_fails_the_audit(copied):
    copied.env["HF_TOKEN"] = "offline=111"
    said = copied.call("publish", copied.root, "--yes", code=1).out
    assert "failed     secrets" in said
    assert "holds the value of HF_TOKEN" in said
    assert "offline=111" not in said


def failures(collected):
    return [each.evidence for each in publication.audit(collected) if each.state == "failed"]


def test_the_audit_does_not_take_the_stage_on_trust(finished_once):
    collected = check(Run.open(finished_once.root))
    run, plan, gates = collected.run, collected.run.plan, collected.run.history.policy_records
    assert not failures(collected)
    run.plan = replace(plan, code=replace(plan.code, dirty=True))
    assert failures(collected) == ["dirty: it ran with uncommitted changes"]
    run.plan = replace(plan, code=replace(plan.code, snapshot_sha256=""))
    assert "unverified: rows ran in place, without a snapshot" in failures(collected)
    run.plan = replace(plan, run_uid="another")
    assert failures(collected) == ["it carries no gate records for its manifest and code"]
    run.plan = plan
    for gate in ("preflight", "smoke", "pilot", "approval"):
        run.history.policy_records = [each for each in gates if each.state != f"{gate} passed"]
        assert failures(collected) == [f"it carries no passed {gate} for its inputs"]


def test_a_run_in_another_image_than_its_smoke_is_refused(finished_once, monkeypatch):
    collected = check(Run.open(finished_once.root))
    records = [replace(each, images={"local": "sha256:1"}) for each in GateRecordStore.inside(collected.run).records]
    monkeypatch.setattr(GateRecordStore, "records", records)
    for digest, told in (("sha256:1", []), ("sha256:2", ["pool local ran another image than it did in the smoke"])):
        collected.run.plan = replace(collected.run.plan, preflight={"local": {"image_digest": digest}})
        assert failures(collected) == told


def test_mixed_code_and_rows_that_measured_nothing_are_refused(finished_once):
    collected = check(Run.open(finished_once.root))
    run, results = collected.run, collected.results
    results["ask"] = replace(results["ask"], reused_from="old")
    reuse = Reuse(run_id="old", run_uid="", root="", row_ids=("ask",))
    run.plan = replace(run.plan, reuse=reuse)
    assert not failures(collected)
    run.plan = replace(run.plan, reuse=replace(reuse, code_changes=("a.py",)))
    assert failures(collected) == ["mixed: rows of old ran before a.py changed"]
    run.plan, found = replace(run.plan, reuse=None), audit(run)
    found.results["ask"] = replace(found.results["ask"], outcome="failed", failure_class="agent_behavior")
    assert not failures(collect(run, found))
    for failure_class in ("harness", "timeout"):
        found.results["ask"] = replace(found.results["ask"], failure_class=failure_class)
        assert failures(collect(run, found)) == ["Not a baseline: 1 row measured nothing (ask)."]


def test_a_result_that_changes_while_the_person_decides_is_not_published(copied, monkeypatch):
    def edit(*_):
        (copied.root / "rows/eval-1/run/map.json").write_text("another")

    monkeypatch.setattr("evalshard.gates.consent.confirm", edit)
    assert "changed while it was being copied" in copied.call("publish", copied.root, code=2).err
    assert not list((copied.path / "results").iterdir())


def test_a_publication_that_was_killed_before_its_entry_is_made_again(copied):
    copied.call("publish", copied.root, "--yes")
    (copied.path / "results/catalog.json").unlink()
    copied.call("publish", copied.root, "--yes")
    copied.call("check", copied.path / "results" / entries(copied)[0]["path"])


def ranking(said):
    return [line.split()[-1].partition("/")[0] for line in said.splitlines() if line.endswith("/run/map.json")]


def test_candidates_are_ranked_and_only_the_confirmed_one_is_published(copied):
    best_first = ["eval-5", "eval-4", "eval-3", "eval-2", "eval-1"]
    assert ranking(copied.call("publish", copied.root, *MAPS, "coverage", "-n").out) == best_first
    assert ranking(copied.call("publish", copied.root, *MAPS, "error", "-n").out) == best_first[::-1]
    assert ranking(copied.call("publish", copied.root, *MAPS, "error", "--best", "highest", "-n").out) == best_first
    for arguments, cause in (
        (["coverage", "--yes"], "--yes needs --pick"),
        (["coverage"], "add --pick ROW --yes"),
        (["coverage", "--pick", "eval-4"], "add --yes"),
        (["coverage", "--pick", "ask", "--yes"], "`ask` is not a candidate"),
        (["coverge", "-n"], "did you mean `coverage`?"),
        (["coverage", "--name", "../up"], "--name ../up"),
    ):
        assert cause in copied.call("publish", copied.root, *MAPS, *arguments, code=2).err
    assert not (copied.path / "results").exists()
    done = copied.in_terminal("publish", copied.root, *MAPS, "coverage", "--name", "prior", typed="eval-4\nyes\n")
    assert done.returncode == 0, done.stdout
    (entry,) = entries(copied)
    assert (entry["kind"], entry["row_id"], entry["score"], entry["value"]) == ("artifact", "eval-4", "coverage", 0.4)
    digest = hashlib.sha256(b"map of 4\n").hexdigest()
    (file,) = (path for path in (copied.path / "results/artifacts").rglob("*") if path.is_file())
    assert file == copied.path / f"results/artifacts/prior/by-sha256/{digest}/map.json"
    assert file.read_text() == "map of 4\n"
