"""Reads the scores that harnesses leave. Importing this loads no parser and no pandas."""

from evalshard.scores.model import Score, Unfinished, Unreadable
from evalshard.scores.reading import read

__all__ = ["Score", "Unfinished", "Unreadable", "read"]
