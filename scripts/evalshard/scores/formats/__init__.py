"""One module for each format. Its `read` answers None for a file that is not its own."""

from collections.abc import Callable

from evalshard.scores.formats import inspect_ai, junit, lighteval, lm_eval, plain, roboclaws
from evalshard.scores.model import Reading, Source

# The first to answer decides, so the loosest stands last.
READERS: list[Callable[[Source], Reading | None]] = [
    inspect_ai.read,
    lighteval.read,
    lm_eval.read,
    roboclaws.read,
    junit.read,
    plain.read,
]
