"""Small result files in each harness's shape, and rows and cells made without a run."""

import contextlib
import io
import json
from types import SimpleNamespace

from evalshard import cli
from evalshard.manifest.rows import Row
from evalshard.manifest.table import Table
from evalshard.scores import Score
from evalshard.scores.aggregate import aggregate
from evalshard.state.history import History


def lm_eval(results, model="tiny", **more):
    counts = {task: {"original": 10, "effective": 10} for task in results}
    return {"results": results, "configs": {}, "n-samples": counts, "model_name": model, **more}


def inspect_log(status="success", completed=4, total=4, task_id="t1", model="mock/a", epochs=1, **more):
    metrics = {"accuracy": {"name": "accuracy", "value": 0.75}, "stderr": {"name": "stderr", "value": 0.25}}
    samples = [{"sample_id": number, "value": float(number > 0)} for number in range(4)]
    return {
        "version": 2,
        "status": status,
        "eval": {"task": "suite/sums", "task_id": task_id, "model": model, "config": {"epochs": epochs}},
        "results": {
            "total_samples": total,
            "completed_samples": completed,
            "scores": [{"name": "match", "scorer": "match", "metrics": metrics}],
        },
        "reductions": [{"scorer": "match", "samples": samples}],
        **more,
    }


def leaves(row_id, files, then="", **more):
    """A manifest row that writes these files, given as text or as JSON values, and then runs `then`."""
    pairs = [(name, text if isinstance(text, str) else json.dumps(text)) for name, text in files.items()]
    script = f'cd "$1"; shift; while [ $# -gt 0 ]; do printf %s "$2" > "$1"; shift 2; done; {then or ":"}'
    words = [word for pair in pairs for word in pair]
    return {"id": row_id, "command": ["sh", "-c", script, "sh", "{row_dir}", *words], **more}


def score(value, metric="acc", task="", **more):
    return Score(task=task, metric=metric, value=value, **more)


def cells_of(*entries, provider=None, **table):
    """An entry is a row's ID, its axes and its scores; with none, the row failed."""
    rows = {name: Row(id=name, argv=(), axes=axes, scores="*", provider=provider) for name, axes, *_ in entries}
    scores = {name: own for name, _, *own in entries if own}
    states = {name: "passed" if name in scores else "failed" for name in rows}
    run = SimpleNamespace(
        rows=rows,
        plan=SimpleNamespace(manifest_kind="native", preflight={}),
        history=History(),
        unmeasured_retry_counters=[],
    )
    collected = SimpleNamespace(run=run, states=states)
    return aggregate(collected, scores, Table(**table))


def seeded(values, first=0, metric="acc", **table):
    entries = [
        (f"r{seed}", {"seed": str(seed)}, *([] if value is None else [score(value, metric)]))
        for seed, value in enumerate(values, first)
    ]
    return cells_of(*entries, repeats=("seed",), **table)


def command(*words):
    """The exit code and the output of `evalshard`, run in this process."""
    out = io.StringIO()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            cli.main([str(word) for word in words])
    except SystemExit as ending:
        return ending.code, out.getvalue()
    raise AssertionError("evalshard did not exit")
