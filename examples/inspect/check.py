"""Hold a run's scores.csv to what Inspect's own library reads from each row's log."""

import csv
import sys
from pathlib import Path

from inspect_ai.log import read_eval_log

root = Path(sys.argv[1])
theirs = {}
for path in root.glob("rows/*/*.eval"):
    results = read_eval_log(path, header_only=True).results
    metrics = results.scores[0].metrics
    theirs[path.parent.name] = (metrics["accuracy"].value, metrics["stderr"].value, results.completed_samples)
with (root / "scores.csv").open() as file:
    ours = [
        (line["row_id"], (float(line["value"]), float(line["stderr"]), int(line["n"]))) for line in csv.DictReader(file)
    ]
if not ours or sorted(ours) != sorted(theirs.items()):
    sys.exit(f"scores.csv has {ours}, but Inspect reads {theirs}")
print(f"All {len(ours)} scores in {root / 'scores.csv'} are Inspect's own.")
