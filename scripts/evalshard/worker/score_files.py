"""Which of a row's files its `scores` names. The driver reads scores with the same code."""

from __future__ import annotations

import fnmatch
import functools
import posixpath
import re


@functools.lru_cache(maxsize=256)
def score_glob(pattern: str) -> re.Pattern[str]:
    """Compile a glob that matches at any depth. If it names a folder, it matches everything under that folder."""
    simple = posixpath.normpath(pattern).replace("**/", "*").lstrip("/")
    return re.compile(f"(?:^|/)(?:{fnmatch.translate(simple)}|{fnmatch.translate(f'{simple}/*')})")
