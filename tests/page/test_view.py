"""The viewer's server, asked in this process: what it serves and what it refuses."""

import json
import os
import shutil

import pytest

from evalshard.view import app
from evalshard.view.shelf import Shelf
from scores.made import command

KEY = "sk-4f9a1c77e2b04d58a6"


def client_of(folder):
    return app.create(Shelf(folder), "token").test_client()


@pytest.fixture
def copied(mixed, tmp_path):
    return shutil.copytree(mixed.root, tmp_path / "runs/one", symlinks=True)


def test_nothing_is_served_without_the_token_and_nothing_is_changed(copied):
    def listing():
        return {path: path.lstat().st_mtime_ns for path in copied.rglob("*")}

    before, client = listing(), client_of(copied)
    for path in ("/", "/data", "/toke/", "/tokens/data", "/é/", "/files/scores.csv"):
        assert client.get(path).status_code == 403
    data = client.get("/token/data").json
    assert data["head"]["headline"].startswith("A required row failed")
    assert client.get("/token/changes", query_string={"epoch": data["epoch"]}).json == {"epoch": data["epoch"]}
    assert all(client.get("/token/row", query_string={"id": each}).json["command"] for each in data["rows"]["id"])
    assert client.post("/token/data").status_code == 405 and client.get("/token/row?id=nope").status_code == 404
    assert listing() == before


def test_only_files_inside_the_run_are_served_masked_and_never_as_a_page(copied, tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", KEY)
    (tmp_path / "private.txt").write_text("private")
    folder = next(copied.glob("ops/attempts/*/rows/first"))
    for name in ("page.html", "drawing.svg", "key.png", "stdout.log"):
        (folder / name).write_text(f"<script>alert(1)</script> {KEY}")
    (folder / "long.txt").write_text("x" * ((2 << 20) - 5) + KEY)
    (folder / "clip.mp4").write_bytes(bytes(range(100)))
    (folder / "weights.bin").write_bytes(bytes(100))
    (folder / "link.txt").symlink_to(tmp_path / "private.txt")
    (folder / "out").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    client, inside = client_of(copied), f"/token/files/{folder.relative_to(copied)}"
    for name in ("page.html", "drawing.svg", "stdout.log", "long.txt"):
        with client.get(f"{inside}/{name}") as reply:
            assert reply.mimetype == "text/plain" and reply.headers["X-Content-Type-Options"] == "nosniff"
            assert reply.headers["Content-Security-Policy"].startswith("sandbox;")
            assert reply.text.endswith("[masked ACME_API_KEY]")
    assert "[masked ACME_API_KEY]" in client.get("/token/row?id=first").json["logs"][0][1]
    with client.get(f"{inside}/clip.mp4", headers={"Range": "bytes=10-12"}) as reply:
        assert (reply.status_code, reply.mimetype, reply.data) == (206, "video/mp4", bytes([10, 11, 12]))
    assert [client.get(f"{inside}/{name}").status_code for name in ("key.png", "weights.bin")] == [403, 415]
    outside = ("link.txt", "out/private.txt", "pipe", "../" * 7 + "private.txt", "../../../../plan.json", "a%00")
    assert {client.get(f"{inside}/{name}").status_code for name in outside} == {404}
    assert client.get("/token/files/ops/site.json").status_code == 404
    (folder / "stderr.log").unlink()
    (folder / "stderr.log").symlink_to(tmp_path / "private.txt")
    assert "private" not in json.dumps(client.get("/token/row?id=first").json["logs"])


def test_a_folder_lists_its_runs_and_compares_two(copied, mixed):
    other = shutil.copytree(copied, copied.parent / "a <b>/two", symlinks=True)
    (copied.parent / "elsewhere").symlink_to(mixed.root)
    client = client_of(copied.parent)
    listing = client.get("/token/").text
    assert "a &lt;b&gt;/two" in listing and "elsewhere" not in listing
    assert client.get("/token/runs/a%2520%253Cb%253E%252Ftwo/data").json["head"]["state"] == "failed"
    for name in ("elsewhere", "%252E%252E", str(mixed.root).replace("/", "%252F")):
        assert client.get(f"/token/runs/{name}/data").status_code == 404
    both = {"old": "one", "new": "a <b>/two"}
    assert "OLD and NEW are the same run" in client.get("/token/compare", query_string=both).text
    assert client.get("/token/compare", query_string=both | {"old": mixed.root}).status_code == 404
    next(other.glob("ops/attempts/*/rows/m-a-1/s.json")).write_text('{"acc": 1}')
    assert "was rejected" in client.get("/token/compare", query_string=both).text


def test_the_command_says_what_is_wrong(tmp_path):
    assert command("view", tmp_path / "none") == (
        2,
        f"evalshard: {tmp_path}/none is not a folder; give a run folder, or a folder that holds runs\n",
    )
    assert "from 1 to 65535" in command("view", tmp_path, "--port", "70000")[1]
