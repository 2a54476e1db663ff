"""Decides which rows read a producer through a view of their own, so that they do not see each other's caches."""

import os
from collections.abc import Mapping

from evalshard.manifest.rows import Row, input_name
from evalshard.state.run import Run


def views_of(run: Run, row: Row, inputs: Mapping[str, str], attempt_name: str) -> dict[str, str]:
    """The place for the row's view, by the folder of each of its producers that has other readers.

    `inputs` has the path of each `${ROW:FILE}` of the attempt.
    """
    found, home = {}, ""
    for producer, file in row.inputs + row.gathered_files:
        path = inputs.get(input_name(producer, file))
        if path and len(run.consumers.get(producer, ())) > 1:
            home = home or str(run.layout.views(attempt_name).absolute().parent / "own")
            found[_folder_of(run, producer, path)] = f"{home}/{row.id}/{producer}"
    return found


def _folder_of(run: Run, producer: str, path: str) -> str:
    root, end = str(run.layout.root.absolute()), f"/{run.layout.rows.name}/{producer}"
    return path[: f"{path}/".index(f"{end}/", len(os.path.normpath(root)))] + end
