"""The viewer's server, asked in this process: what it serves, what it refuses, and what an update costs."""

import cProfile
import json
import os
import pstats
import random
import shutil

import pytest
from msgspec.structs import replace

from evalshard.evidence.verify import decode_result
from evalshard.manifest.table import Table
from evalshard.model.identity import Conditions
from evalshard.model.outcomes import RowResult
from evalshard.model.plan import Shard
from evalshard.model.receipts import AttemptClosed, AttemptOpened, JobFlagged, JobSubmitted, Revised
from evalshard.model.revisions import Revision
from evalshard.scores import kept
from evalshard.scores.rows import RowFiles
from evalshard.state.progress import Pace
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.view import app
from evalshard.view.board import Board
from evalshard.view.shelf import Shelf
from evalshard.worker import evidence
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


class Synthetic:
    """A run of many rows whose plan is that of a real one. Its receipts and journals are written here, by hand."""

    def __init__(self, real, root, size):
        source = Run.open(real)
        first, ids = source.rows["first"], [f"r{number}" for number in range(size)]
        rows = [
            replace(
                first,
                id=name,
                scores="s.json",
                axes={"step": str(at // 10), "task": f"t{at // 5 % 2}", "seed": str(at % 5)},
            )
            for at, name in enumerate(ids)
        ]
        shards = tuple(
            Shard(shard_id=f"s{at}", pool="local", row_ids=(*ids[at : at + 50],)) for at in range(0, size, 50)
        )
        digest = files.write(root / "ops/source/rows.json", files.encode(rows))
        table = Table(repeats=("seed",), x="step")
        self.run = Run(root, replace(source.plan, rows_sha256=digest, shards=shards, blocked=(), table=table), rows)
        self.run.save(self.run.plan)

    def append(self, steps, tasks=("t0", "t1"), **more):
        """Record a revision with the rows of these steps, as a watch does, and send them."""
        run, number = self.run, self.run.plan.revision + 1
        axes = [{"step": step, "task": task, "seed": seed} for step in steps for task in tasks for seed in "01234"]
        rows = [replace(run.rows["r0"], id=f"r{at}", axes=own) for at, own in enumerate(axes, len(run.rows))]
        shard = Shard(shard_id=f"added{number}", pool="local", row_ids=tuple(row.id for row in rows), revision=number)
        revision = Revision(schema="evalshard_revision_v1", number=number, rows=tuple(rows), shards=(shard,))
        digest = files.write(run.layout.revision(number), files.encode(revision))
        run.ledger.append(Revised(number=number, files={"revision": digest}, added=len(rows), **more))
        self.send(shard)
        return shard

    def close(self, shard):
        (attempt,) = self.run.history.attempts[shard.shard_id]
        folder, rows = self.run.layout.attempt_rows(*attempt.key), {}
        for result in map(decode_result, (folder.parent / evidence.JOURNAL).read_bytes().splitlines()):
            rows[result.row_id] = RowFiles(self.run, result, f"{folder}/{result.row_id}")
        digest = kept.keep(self.run, attempt, rows, ())
        self.run.ledger.append(attempt.receipt(AttemptClosed, accepted=tuple(rows), scores_sha256=digest))

    def send(self, shard, **more):
        self.run.ledger.append(
            AttemptOpened(
                shard_id=shard.shard_id,
                attempt=1,
                row_ids=shard.row_ids,
                pool="local",
                labels={"pool": "local"},
                **more,
            )
        )

    def finish(self, shard, row_id, metric="acc"):
        folder = self.run.layout.attempt(shard.shard_id, 1)
        digest = files.write(folder / "rows" / row_id / "s.json", files.encode({metric: int(row_id[1:]) % 100 / 100}))
        ending = {"outcome": "passed", "failure_class": "", "exit_code": 0, "command": ()}
        result = RowResult(row_id=row_id, shard_id=shard.shard_id, attempt=1, artifacts={"s.json": digest}, **ending)
        with (folder / evidence.JOURNAL).open("ab") as journal:
            journal.write(files.encode(result) + b"\n")


def test_a_queued_job_shows_the_schedulers_reason(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 100)
    made.send(made.run.plan.shards[0])
    (attempt,) = made.run.history.live_attempts()
    made.run.ledger.append(
        attempt.receipt(JobSubmitted, job_id="77"), attempt.receipt(JobFlagged, reason="waiting: QOSMaxGRESPerUser")
    )
    progress = Board(tmp_path).data()["progress"]
    (job,) = progress["jobs"]
    assert job["state"].startswith("queued for") and job["state"].endswith("waiting: QOSMaxGRESPerUser")
    assert job["where"] == "on local, job 77" and "In no job yet: 50 rows" in progress["unsent"]


class Follower:
    """Holds the cells and trends that the page would, and asks the viewer for more as web/live.js does."""

    def __init__(self, root):
        self.board = Board(root)
        data = self.board.data()
        self.epoch, self.since, self.row_ids = data["epoch"], data["since"], data["rows"]["id"]
        self.take(data)

    def take(self, reply):
        reply = json.loads(files.encode(reply))
        if whole := reply.get("scores"):
            size = len(whole["value"])
            columns = [decoded(whole[name], size) for name in ("interval", "about", "rows")]
            self.cells = [list(cell) for cell in zip(whole["value"], *columns, strict=True)]
            self.trends = [curve["trend"] for curve in whole["curves"]]
            lines = list(zip(*(decoded(column, whole["lines"]) for _, column in whole["down"]), strict=True))
            columns = decoded(whole["column"], size)
            self.names = [(lines[line], column) for line, column in zip(whole["line"], columns, strict=True)]
            self.curves = [dict(zip(curve["steps"], curve["cells"], strict=True)) for curve in whole["curves"]]
        self.table, self.patched = reply["table"], reply["patched"]
        for place, _, labels, original, curve, step in reply["added"]:
            self.cells.append(None)
            self.names.append((tuple(labels), self.names[original][1]))
            self.curves[curve][step] = place
        for place, *cell in reply["cells"]:
            self.cells[place] = cell
        for place, trend in reply["trends"]:
            self.trends[place] = trend

    def update(self):
        changes = self.board.changes(self.epoch, self.since, len(self.row_ids), self.table, self.patched)
        self.since = changes["since"]
        self.row_ids += [row_id for row_id, _ in changes["appended"]]
        self.take(changes)
        return changes

    def catch_up(self):
        reply = self.board.table(self.table, self.patched)
        self.take(reply)
        return reply

    @property
    def shown(self):
        """All that the page shows, whatever the order of its cells."""
        curves = [{step: self.names[place] for step, place in curve.items()} for curve in self.curves]
        return self.row_ids, dict(zip(self.names, self.cells, strict=True)), curves, self.trends


def decoded(column, size):
    values, at = column["values"], column["at"]
    return [values[code] for code in at] if at else values * size if len(values) == 1 else values


def test_a_table_that_is_updated_result_by_result_is_the_one_that_is_made_whole(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 50)
    (shard,) = made.run.plan.shards
    made.send(shard)
    page, made_again, behind = Follower(tmp_path), [], []
    for number, row_id in enumerate(random.Random(1).sample(shard.row_ids, 50)):
        made.finish(shard, row_id, "loss" if number == 45 else "acc")
        if page.update()["behind"]:
            behind.append(number)
            made_again += [number] * bool(page.catch_up()["scores"])
        assert not page.update()["behind"]
        whole = Follower(tmp_path)
        assert (page.cells, page.trends) == (whole.cells, whole.trends)
    # Only the first score of a metric changes the layout.
    assert made_again == [0, 45] and len(behind) < 20
    assert any(page.trends) and "best" in {about[2] for _, _, about, _ in page.cells}


def finished(real, root, size):
    """A run whose first 50 rows have scores."""
    made = Synthetic(real, root, size)
    first = made.run.plan.shards[0]
    made.send(first)
    for row_id in first.row_ids:
        made.finish(first, row_id)
    return made


def test_new_checkpoints_join_the_table_that_the_page_has(mixed, tmp_path):
    made, page = finished(mixed.root, tmp_path, 50), Follower(tmp_path)
    for steps in (["9"], ["7", "12"]):
        shard = made.append(steps)
        assert len(page.update()["added"]) == 3 * len(steps) and not page.board.is_outdated
        for row_id in random.Random(1).sample(shard.row_ids, len(shard.row_ids)):
            made.finish(shard, row_id)
            changes = page.update()
            assert changes["cells"] and page.catch_up()["scores"] is None
            assert page.shown == Follower(tmp_path).shown
    assert changes["head"]["headline"] == "80 of 80 rows done" and ("Revision", "2") in page.catch_up()["identities"]


@pytest.mark.parametrize(
    ("steps", "tasks"),
    [(["9"], ["t0"]), (["9"], ["t0", "t1", "t2"]), (["0", "1", "2", "3", "4"], ["t2"])]
    + [([step], ["t0", "t1"]) for step in ("final", "4.0", "4")],
)
def test_new_rows_of_another_shape_get_a_new_table_and_keep_the_page(mixed, tmp_path, steps, tasks):
    made, page = finished(mixed.root, tmp_path, 50), Follower(tmp_path)
    made.append(steps, tasks)
    assert page.update()["behind"] and page.catch_up()["scores"] and not page.board.is_outdated
    assert page.shown == Follower(tmp_path).shown


def test_a_revision_that_changes_an_earlier_row_has_the_run_read_afresh(mixed, tmp_path):
    made, page = finished(mixed.root, tmp_path, 50), Follower(tmp_path)
    made.append(["9"], restarted=("r3",))
    page.update()
    assert page.board.is_outdated


def test_the_time_left_counts_the_pace_across_a_revision(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 50)
    pace = Pace(made.run)
    pace.left_s(50, 1, now=0)
    made.append(["9"])
    # 20 of the 60 rows took 10 s.
    assert pace.left_s(40, 1, now=10) == 20


def test_a_result_beside_out_of_date_rows_changes_only_its_own_cells(mixed, tmp_path):
    made = Synthetic(mixed.root, tmp_path, 150)
    old, new, stale = made.run.plan.shards
    for shard, model in ((old, "1"), (stale, "1"), (new, "2")):
        made.send(shard, conditions=Conditions(variables={"MODEL": model}))
    for row_id in old.row_ids:
        made.finish(old, row_id)
    made.close(old)
    made.finish(new, new.row_ids[0])
    page = Follower(tmp_path)
    assert sum(value is not None for value, *_ in page.cells) == 1
    for row_id in new.row_ids[1:]:
        made.finish(new, row_id)
        page.update()
        assert page.catch_up()["scores"] is None
    made.close(new)
    assert not page.update()["behind"] and page.cells == Follower(tmp_path).cells
    # A job that began before the change gives results that turn out to be out of date once it is closed.
    for row_id in stale.row_ids:
        made.finish(stale, row_id)
    page.update()
    page.catch_up()
    made.close(stale)
    assert page.update()["behind"] and page.catch_up()["scores"]
    assert page.cells == Follower(tmp_path).cells and sum(value is not None for value, *_ in page.cells) == 15


def cost_of_an_update(real, root, size):
    """The calls and the bytes of an update in which a job has ended and a result completes an average."""
    made = Synthetic(real, root, size)
    first, second = made.run.plan.shards[:2]
    for shard in (first, second):
        made.send(shard)
    for row_id in second.row_ids[:9]:
        made.finish(second, row_id)
    page = Follower(root)
    page.update()
    made.run.ledger.append(made.run.history.attempts[first.shard_id][0].receipt(AttemptClosed))
    made.finish(second, second.row_ids[9])
    with cProfile.Profile() as profile:
        changes = page.update()
    assert changes["rows"] == [(59, "passed", "", None)]
    cell, average = changes["cells"]
    assert (cell[1], average[1], average[3][1]) == (0.57, 0.545, "mean of 2")
    assert page.catch_up()["scores"] is None
    return pstats.Stats(profile).total_calls, len(files.encode(changes))


@pytest.mark.parametrize("size", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_an_update_costs_no_more_in_a_large_run(mixed, tmp_path, size):
    # The first also pays for what is imported and cached only once.
    _, small, large = (cost_of_an_update(mixed.root, tmp_path / str(at), n) for at, n in enumerate((100, 100, size)))
    assert large[0] < 1.05 * small[0] and large[1] < 1.05 * small[1]


def cost_of_a_checkpoint(real, root, size):
    """The bytes of the update that adds a checkpoint, and the calls of the one that brings its first result."""
    made, page = finished(real, root, size), Follower(root)
    shard = made.append(["100000"])
    sent = len(files.encode(page.update()))
    made.finish(shard, shard.row_ids[0])
    with cProfile.Profile() as profile:
        changes = page.update()
    assert changes["cells"][0][1] == size % 100 / 100
    return sent, pstats.Stats(profile).total_calls


@pytest.mark.parametrize("size", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_new_checkpoint_sends_no_more_in_a_large_run(mixed, tmp_path, size):
    sizes = enumerate((100, 100, size))
    _, small, large = (cost_of_a_checkpoint(mixed.root, tmp_path / str(at), n) for at, n in sizes)
    # Places and IDs have more digits.
    assert large[0] < 1.3 * small[0] and large[1] < 1.05 * small[1]
