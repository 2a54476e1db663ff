"""Runs of any size that are written by hand, and a stand-in for the page that follows them."""

import itertools
import json

from msgspec.structs import replace

from evalshard.evidence.verify import decode_result
from evalshard.manifest.decide import Decide
from evalshard.manifest.table import Table
from evalshard.model.outcomes import RowResult
from evalshard.model.plan import Shard
from evalshard.model.receipts import AttemptClosed, AttemptOpened, DecisionOpened, Revised, RowsSkipped
from evalshard.model.revisions import Revision
from evalshard.scores import kept
from evalshard.scores.rows import RowFiles
from evalshard.state.run import Run
from evalshard.support import files
from evalshard.view.board import Board
from evalshard.worker import evidence

BY_STEP = Table(repeats=("seed",), x="step")
SKILLS = 0.01, 0.9, 0.9, 0.8, 0.9


class Synthetic:
    """A run of many rows whose plan is that of a real one. Its receipts and journals are written here, by hand."""

    def __init__(self, real, root, size, axis="step", table=BY_STEP, task_axis="task", axes_of=None, **plan):
        source, self.axis, self.task_axis = Run.open(real), axis, task_axis
        first, ids = source.rows["first"], [f"r{number}" for number in range(size)]
        axes_of = axes_of or (lambda at: {axis: str(at // 10), task_axis: f"t{at // 5 % 2}", "seed": str(at % 5)})
        rows = [replace(first, id=name, scores="s.json", axes=axes_of(at)) for at, name in enumerate(ids)]
        shards = tuple(
            Shard(shard_id=f"s{at}", pool="local", row_ids=(*ids[at : at + 50],)) for at in range(0, size, 50)
        )
        digest = files.write(root / "ops/source/rows.json", files.encode(rows))
        plan = replace(source.plan, rows_sha256=digest, shards=shards, blocked=(), table=table, **plan)
        self.run = Run(root, plan, rows)
        self.run.save(self.run.plan)

    def append(self, steps, tasks=("t0", "t1"), changed=(), **more):
        """Record a revision with the rows of these steps, as a watch does, and send them."""
        run, number = self.run, self.run.plan.revision + 1
        names = self.axis, self.task_axis, "seed"
        axes = [dict(zip(names, values, strict=True)) for values in itertools.product(steps, tasks, "01234")]
        rows = [replace(run.rows["r0"], id=f"r{at}", axes=own) for at, own in enumerate(axes, len(run.rows))]
        shard = Shard(shard_id=f"added{number}", pool="local", row_ids=tuple(row.id for row in rows), revision=number)
        revision = Revision(schema="evalshard_revision_v1", number=number, rows=(*rows, *changed), shards=(shard,))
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

    def finish_as_models(self, shard):
        for row_id in shard.row_ids:
            self.finish(shard, row_id, value=SKILLS[int(self.run.rows[row_id].axes["model"])])

    def finish(self, shard, row_id, metric="acc", value=None):
        value = value or int(row_id[1:]) % 100 / 100
        folder = self.run.layout.attempt(shard.shard_id, 1)
        digest = files.write(folder / "rows" / row_id / "s.json", files.encode({metric: value}))
        ending = {"outcome": "passed", "failure_class": "", "exit_code": 0, "command": ()}
        result = RowResult(row_id=row_id, shard_id=shard.shard_id, attempt=1, artifacts={"s.json": digest}, **ending)
        with (folder / evidence.JOURNAL).open("ab") as journal:
            journal.write(files.encode(result) + b"\n")


def finished(real, root, size, *layout):
    """A run whose first 50 rows have scores."""
    made = Synthetic(real, root, size, *layout)
    first = made.run.plan.shards[0]
    made.send(first)
    for row_id in first.row_ids:
        made.finish(first, row_id)
    return made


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
            if curve is not None:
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


def deciding(real, root, seeds):
    """Model 0 has been beaten and its other rows skipped. Model 3 will be beaten later, and the others are alike.

    Each job has ten seeds of all five models. The first five jobs have ended.
    """
    made = Synthetic(
        real,
        root,
        5 * seeds,
        table=Table(repeats=("seed",)),
        axes_of=lambda at: {"model": str(at % 5), "seed": str(at // 5)},
        decide=Decide(by="model", metric="acc", over="seed"),
    )
    run = made.run
    run.ledger.append(DecisionOpened(candidates=(*"01234",), order=(*map(str, range(seeds)),), rows_sha256=""))
    for shard in run.plan.shards[:5]:
        made.send(shard)
        made.finish_as_models(shard)
        made.close(shard)
    run.ledger.append(RowsSkipped(row_ids=(*(f"r{at}" for at in range(250, 5 * seeds, 5)),)))
    return made
