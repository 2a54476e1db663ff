"""Stands in for a product run."""

import sys
from pathlib import Path

from roboclaws import script

options = script.parse(sys.argv[1:])
code = script.act(options)
if "output_dir" in options:
    folder = Path(options["output_dir"], "0101_0000", "seed-7")
    folder.mkdir(parents=True)
    (folder / "runtime_metric_map.json").write_text('{"built_by": "the stand-in"}')
sys.exit(code)
