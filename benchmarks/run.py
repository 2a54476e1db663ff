"""make bench [BENCH="CASE... --repeats N"]. Each case is a module in cases/ with `run(bench)`."""

import argparse
from importlib import import_module
from pathlib import Path

from harness import Bench

CASES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
print("| Work | Contender | Median | Ratio to the first |\n|---|---|---|---|")
for name in args.cases or CASES:
    import_module(f"cases.{name}").run(Bench(args.repeats))
