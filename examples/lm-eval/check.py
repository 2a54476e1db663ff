"""Hold a run's scores.csv to the result file that lm-eval wrote in each row."""

import csv
import json
import sys
from pathlib import Path

root = Path(sys.argv[1])
theirs = {}
for path in root.glob("rows/*/*/results_*.json"):
    document = json.loads(path.read_text())
    for metric in ("acc", "acc_norm"):
        found, n = document["results"]["capitals"], document["n-samples"]["capitals"]["effective"]
        theirs[path.parents[1].name, f"{metric},none"] = (found[f"{metric},none"], found[f"{metric}_stderr,none"], n)
with (root / "scores.csv").open() as file:
    ours = {
        (line["row_id"], line["metric"]): (float(line["value"]), float(line["stderr"]), int(line["n"]))
        for line in csv.DictReader(file)
    }
if not ours or ours != theirs:
    sys.exit(f"scores.csv has {ours}, but lm-eval wrote {theirs}")
print(f"All {len(ours)} scores in {root / 'scores.csv'} are lm-eval's own.")
