"""Spares a command the time of freeing a large run, object by object, just before it exits."""

import gc


def leave_to_exit(*objects: object) -> None:
    """Never free these objects. They are put into a cycle, which the garbage collector is then told to ignore."""
    cycle: list[object] = [objects]
    cycle.append(cycle)
    gc.freeze()
