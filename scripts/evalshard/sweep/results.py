"""Scores from the result files that the probe brought back."""

import base64
import math
import tempfile
from pathlib import Path

from evalshard import scores
from evalshard.scores import Score, Unreadable
from evalshard.sweep.hosts import Answer


def scores_in(answer: Answer) -> list[Score]:
    """At least one, each a finite number; or else `Unreadable` says why not."""
    if "error" in answer:
        raise Unreadable(answer["error"])
    if not answer["files"]:
        raise Unreadable("there is no result file")
    with tempfile.TemporaryDirectory(prefix="evalshard-") as folder:
        for name, content in answer["files"].items():
            # The names come from another machine.
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise Unreadable(f"{name} is outside the result folder")
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(base64.b64decode(content))
        found = scores.read(folder, "*") if len(answer["files"]) == 1 else scores.read(folder)
    numeric = [score for score in found if math.isfinite(score.value)]
    if not numeric:
        raise Unreadable("its results hold no numeric score")
    return numeric
