import base64
import gzip
import importlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from evalshard import cli
from evalshard.evidence import leaks
from evalshard.lifecycle.outputs import Output
from evalshard.state.ledger import Ledger
from evalshard.support import files
from evalshard.worker import scanner
from project import Project, validate

zstd = importlib.import_module(leaks.Scanner.streams[scanner.ZSTD])
SECRET = "hf_Zq81/secret+value"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished") / "project")
    project.manifest(
        {"id": "fit", "shell": "echo fit; echo 1 >&2; mkdir {row_dir}/sub; echo 42 > {row_dir}/sub/gains.txt"},
        {"id": "use", "shell": "cat ${fit:gains.txt}; echo 2 >&2"},
        {"id": "bad", "shell": "printf '```\\n<b>|\\033[31m' >&2; exit 1", "optional": True},
        {"id": "far", "command": "true", "resources": {"nodes": 2}, "optional": True},
        {"id": "left-out", "command": "true"},
    )
    project.commit()
    project.run(only="fit,use,bad,far")
    return project


@pytest.fixture
def copy(finished, tmp_path):
    """Without hard links, as an archive or a download gives it."""
    return shutil.copytree(finished.root, tmp_path / "copied run", symlinks=True)


def check(root, capsys):
    with pytest.raises(SystemExit) as ending:
        cli.main(["check", str(root)])
    return ending.value.code, capsys.readouterr().out


WRITTEN = {
    "plan": "ops/plan.json",
    "collection": "ops/collection.json",
    "eval-harness": "eval_harness.json",
    "row-result": "**/row_result.json",
    "marker": "ops/**/marker*/*.json",
    "spec": "ops/manifests/*.json",
    "rows": "ops/source/rows.json",
    "code": "ops/source/code.json",
}


def test_written_files_follow_their_schemas(finished):
    for schema, pattern in [*WRITTEN.items(), ("marker", "ops/attempts/*/marker.json")]:
        paths = list(finished.root.glob(pattern))
        assert paths, pattern
        for path in paths:
            validate(json.loads(path.read_text()), schema)
    for receipt in finished.receipts():
        validate(receipt, "receipt")


def test_a_submission_is_recorded_before_it_happens(finished):
    events = [each for each in finished.receipts() if each.get("shard_id") == finished.result("use")["shard_id"]]
    assert [each["event"] for each in events] == [
        "submit_pending",
        "submitted",
        "running",
        "ended",
        "collected",
        "published",
    ]
    assert events[0]["at"] < finished.result("use")["started_at"]
    assert (events[0]["task_id"], bool(events[1]["task_id"])) == ("", True)


def test_the_proof_follows_from_the_row_intervals(finished):
    spans = [
        [files.seconds(finished.result(row)[key]) for key in ("started_at", "finished_at")]
        for row in ("fit", "use", "bad")
    ]
    summed, makespan = sum(end - start for start, end in spans), max(map(max, spans)) - min(map(min, spans))
    proof = finished.collection()["parallel"]
    assert [proof[key] for key in ("summed_s", "makespan_s", "speedup")] == pytest.approx(
        [summed, makespan, summed / makespan], abs=1e-4
    )


def test_log_text_stays_text_in_the_report_and_exact_in_logs(finished):
    assert "````text\n```\n<b>|\n````" in (finished.root / "eval_harness.md").read_text()
    assert "<b>|\x1b[31m" in finished.cli("logs", finished.root, "bad", code=0).stdout
    assert "did you mean `use`" in finished.cli("logs", finished.root, "usee", code=2).stdout


def test_an_archived_run_still_passes(copy, capsys):
    assert check(copy, capsys)[0] == 0


# Each kind of evidence file, with another of its kind to swap it with.
EVIDENCE = {
    "rows/fit/row_result.json": "rows/use/row_result.json",
    "rows/fit/stdout.log": "rows/use/stdout.log",
    "rows/fit/sub/gains.txt": "rows/fit/stderr.log",
    "rows/far/row_result.json": "rows/use/row_result.json",
    "ops/attempts/s01.1/rows/fit/row_result.json": "rows/use/row_result.json",
    "ops/attempts/s01.1/rows/fit/stderr.log": "rows/use/stderr.log",
    "ops/attempts/s01.1/rows/fit/sub/gains.txt": "rows/fit/stderr.log",
    "ops/attempts/s01.1/marker.json": "ops/attempts/s02.1/marker.json",
    "ops/attempts/s01.1/journal.jsonl": "ops/attempts/s02.1/journal.jsonl",
    "ops/manifests/s01.1.json": "ops/manifests/s02.1.json",
    "ops/yaml/s01.1.sh": "ops/yaml/s02.1.sh",
    "ops/markers/s01.json": "ops/markers/s02.json",
    "ops/collected/s01/results.jsonl": "ops/collected/s02/results.jsonl",
    "ops/source/manifest/evals.yaml": "ops/source/scoped-manifest.json",
    "ops/source/scoped-manifest.json": "ops/source/code.json",
    "ops/source/rows.json": "ops/source/scoped-manifest.json",
    "ops/source/code.json": "ops/source/scoped-manifest.json",
    "ops/source/code/estimate_pi.py": "ops/source/code/Snakefile",
    "ops/plan.json": "ops/collection.json",
    "ops/task-receipts.jsonl": "ops/collected/s02/results.jsonl",
    "ops/collection.json": "eval_harness.json",
    "eval_harness.json": "eval_harness.md",
    "eval_harness.md": "eval_harness.json",
}


@pytest.mark.parametrize("harm", ["change", "swap", "double", "remove"])
@pytest.mark.parametrize("name", EVIDENCE)
def test_check_names_any_file_that_was_tampered_with(copy, capsys, name, harm):
    path, other = copy / name, copy / EVIDENCE[name]
    mine, theirs = path.read_bytes(), other.read_bytes()
    if harm == "remove":
        path.unlink()
    elif harm == "swap":
        path.write_bytes(theirs)
        other.write_bytes(mine)
    else:
        middle = len(mine) // 2
        path.write_bytes(
            mine * 2 if harm == "double" else mine[:middle] + bytes([mine[middle] ^ 1]) + mine[middle + 1 :]
        )
    code, output = check(copy, capsys)
    assert (code, name in output) == (3, True), output


@pytest.mark.parametrize(
    ("source", "target", "kind", "row_ids"),
    [
        ("ops/attempts/s01.1/rows/fit", "ops/attempts/s02.1/rows/fit", "duplicate", ["fit"]),
        ("ops/attempts/s01.1/rows/fit", "ops/attempts/s01.1/rows/ghost", "unknown", ["ghost"]),
        ("rows/fit", "rows/ghost", "unknown", ["ghost"]),
        ("ops/attempts/s01.1", "ops/attempts/s01.2", "unknown", []),
        ("ops/markers/s01.json", "ops/markers/s99.json", "unknown", []),
        ("ops/manifests/s01.1.json", "ops/manifests/s01.7.json", "unknown", []),
    ],
)
def test_check_names_copies_that_nothing_accounts_for(finished, copy, source, target, kind, row_ids):
    subprocess.run(["cp", "-r", copy / source, copy / target], check=True)
    collection = json.loads(finished.cli("check", copy, "--json", code=3).stdout)
    assert (collection[kind], [each["path"] for each in collection["problems"]]) == (row_ids, [target])


def test_a_ledger_that_lost_its_last_lines_is_noticed(copy, capsys):
    ledger = copy / "ops/task-receipts.jsonl"
    lines = ledger.read_bytes().splitlines(keepends=True)
    for kept in range(len(lines)):
        ledger.write_bytes(b"".join(lines[:kept]))
        code, output = check(copy, capsys)
        assert (code, "task-receipts.jsonl" in output) == (3, True), (kept, output)


def test_changed_evidence_stays_rejected_until_a_person_retries_it(project):
    project.manifest(
        {"id": "fit", "shell": "echo 1 > {row_dir}/gains"},
        {"id": "spoil", "shell": f"[ -e '{project.trace}/go' ] || sed -i s/1/2/ ${{fit:gains}}; cat ${{fit:gains}}"},
    )
    for _ in range(2):
        assert "mismatched: ops/attempts/s01.1/rows/fit/gains" in project.run(code=1)
    assert (project.collection()["mismatched"], project.collection()["accepted"]) == (["fit"], ["spoil"])
    project.open_gate()
    assert "again: fit, spoil" in project.cli("retry", project.root, "--reason", "it was overwritten", code=0).stdout
    project.run()
    assert project.stdout("spoil") == "1\n"


def test_a_consumer_gets_only_verified_output(project):
    project.manifest(
        {"id": "fit", "shell": "cd {row_dir}; echo 1 > real; ln -s real inside; ln -s /etc/hostname outside"},
        {"id": "use-{file}", "matrix": {"file": ["inside", "outside", "absent"]}, "command": "cat ${fit:{file}}"},
    )
    project.run(code=1)
    assert project.stdout("use-inside") == "1\n"
    for row_id in ("use-outside", "use-absent"):
        assert (project.result(row_id)["failure_class"], project.result(row_id)["attempt"]) == ("harness", 0)


def test_failures_are_classed_by_their_cause(project):
    said = {"outage": "Error code: 503", "quota": "insufficient_quota", "wrong": "answer 429 is wrong"}
    project.manifest(
        *({"id": row_id, "shell": f"echo '{text}' >&2; exit 1", "provider": "acme"} for row_id, text in said.items()),
        {"id": "import", "command": "python3 -c 'import no_such_module'"},
        {"id": "gpu", "shell": "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate' >&2; exit 1"},
        providers={"acme": {"targets": ["local"]}},
    )
    project.run(code=1)
    classes = [project.result(row_id)["failure_class"] for row_id in (*said, "import", "gpu")]
    assert classes == ["provider_outage", "quota_exhausted", "harness", "harness", "harness"]
    assert len(project.receipts("submit_pending")) == 5


def test_a_credential_in_a_file_rejects_the_run_by_name_and_never_by_value(project):
    project.env["HF_TOKEN"] = SECRET
    leak = f"[ -e '{project.trace}/fixed' ] || env | gzip > {{row_dir}}/env.gz"
    project.manifest(
        {"id": "prints", "shell": "echo $HF_TOKEN; echo $HF_TOKEN | base64"}, {"id": "saves", "shell": leak}
    )
    output = project.run(code=1)
    assert "rows/saves/env.gz holds the value of HF_TOKEN" in output
    assert SECRET not in output
    assert (project.stdout("prints").count("[masked HF_TOKEN]"), project.files_holding(SECRET)) == (2, [])
    assert (project.collection()["leaked"], project.collection()["accepted"]) == (["saves"], ["prints"])
    del project.env["HF_TOKEN"]
    project.cli("check", project.root, code=3)
    project.open_gate("fixed")
    for path in list(project.root.rglob("env.gz")):
        path.unlink()
    project.run()


@pytest.mark.parametrize("where", ["evals.yaml", "notes.txt"])
def test_a_credential_in_the_manifest_or_the_code_is_refused_before_it_is_copied(project, where):
    project.env["HF_TOKEN"] = SECRET
    project.commit()
    project.write(where, {"rows": [{"id": "a", "command": f"ask --token {SECRET}"}]})
    output = project.run(code=1)
    assert (f"{where}" in output, "holds the value of HF_TOKEN" in output, SECRET in output) == (True, True, False)
    assert not project.files_holding(SECRET)


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner", data)
    return buffer.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:xz") as archive:
        info = tarfile.TarInfo("inner")
        info.size = len(data)
        archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: bytes(scanner.CHUNK - 1005) + data,
        lambda data: base64.urlsafe_b64encode(data),
        lambda data: data.replace(b"/", b"%2F").replace(b"+", b"%2B"),
        lambda data: gzip.compress(data)[:-4],
        zstd.compress,
        lambda data: tarred(zipped(gzip.compress(data))),
    ],
)
def test_the_scan_sees_through_encodings_and_archives(tmp_path, wrap):
    searcher, path = leaks.Scanner({"KEY": SECRET}), tmp_path / "file"
    for value, expected in ((SECRET, {"KEY"}), (SECRET[:-3], set())):
        path.write_bytes(wrap(b"x" * 1000 + value.encode() + b"x" * 1000))
        assert searcher.in_file(str(path)) == expected


@pytest.mark.parametrize("kind", [scanner.Scanner, leaks.Scanner])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_a_zip_file_whose_writer_was_killed_is_searched(tmp_path, kind, method, wrap):
    searcher, path = kind({"KEY": SECRET}), tmp_path / "file"
    for value, expected in ((SECRET, {"KEY"}), (SECRET[:-3], set())):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            # If stored, this puts the next member's signature across two chunks.
            archive.writestr("a", bytes(scanner.CHUNK - 33))
            archive.writestr("b.gz", gzip.compress(b"x" * 1000 + value.encode() + b"x" * 1000))
            without_directory = buffer.getvalue()
        for data in (without_directory, without_directory[:-4], without_directory + b"PK\x03\x04\x14"):
            path.write_bytes(wrap(data))
            assert searcher.in_file(str(path)) == expected


@pytest.mark.parametrize("kind", [scanner.Scanner, leaks.Scanner])
def test_an_archive_that_cannot_be_unpacked_here_is_not_called_clean(tmp_path, monkeypatch, kind):
    deflate64 = bytearray(zipped(SECRET.encode() * 100))
    deflate64[8] = deflate64[deflate64.index(b"PK\x01\x02") + 10] = 9
    monkeypatch.setitem(sys.modules, kind.streams[scanner.ZSTD], None)
    for data in (deflate64, scanner.ZSTD + bytes(20)):
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(scanner.Unsearchable, match="cannot be read here"):
            kind({"KEY": SECRET}).in_file(str(tmp_path / "file"))


def test_an_archive_past_the_limits_is_not_taken_on_trust(tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "UNPACKED_FLOOR", 1 << 20)
    nested = b"x"
    for _ in range(scanner.MAX_DEPTH + 1):
        nested = gzip.compress(nested)
    for data in (gzip.compress(bytes(8 << 20)), nested):
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(scanner.TooLarge):
            leaks.Scanner({"KEY": SECRET}).in_file(str(tmp_path / "file"))


@pytest.mark.parametrize(
    ("wanted", "found"),
    [("ck", "out/ck"), ("latest/w", "out/ck/w"), ("absolute", "out/ck"), (".", "."), ("twice", None), ("loop", None)],
)
def test_a_reference_finds_folders_at_depth_and_follows_links_inside(wanted, found):
    links = {"latest": "link:out/ck", "absolute": "link:/old/ops/attempts/s01.1/rows/fit/out/ck", "loop": "link:loop"}
    assert Output("fit", {"out/ck/w": "1", "a/twice": "2", "b/twice": "3"} | links).find(wanted) == found


def test_a_short_secret_changes_no_score_and_a_file_beside_row_dir_rejects_nobody(project):
    project.env["ACME_KEY"] = "1234"
    script = "echo $ACME_KEY | tee {row_dir}.log; echo '{\"n\": 12345}' > {row_dir}/scores.json"
    project.manifest({"id": "a-1234", "shell": script, "secrets": ["ACME_KEY"]})
    project.run()
    assert project.stdout("a-1234") == "[masked ACME_KEY]\n"
    assert "a-1234,,n,12345" in (project.root / "scores.csv").read_text()


def test_a_whole_ledger_line_without_a_chain_is_not_taken_for_a_torn_one(tmp_path):
    ledger = Ledger(tmp_path / "ledger.jsonl", lambda *_: None)
    ledger.path.write_text('{"event":"halt"}\n{"event":"ha\n')
    ledger.refresh()
    assert ledger.broken_lines == [1]
