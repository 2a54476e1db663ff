"""The code that rows run: which files it is, its frozen copy, and what has changed since.

Every name is relative to the project's folder, so a file elsewhere in its repository has one that starts with `../`.
"""

from evalshard.model.snapshot.frozen_copy import leftovers, take
from evalshard.model.snapshot.links import Linker, links_to_project, relink
from evalshard.model.snapshot.listing import Listing, differences, survey, uncommitted
from evalshard.model.snapshot.sharing import rest, wake

__all__ = [
    "Linker",
    "Listing",
    "differences",
    "leftovers",
    "links_to_project",
    "relink",
    "rest",
    "survey",
    "take",
    "uncommitted",
    "wake",
]
