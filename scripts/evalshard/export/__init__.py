"""Hands a run to other tools. Nothing here writes to the run, so no export can change a verdict."""
