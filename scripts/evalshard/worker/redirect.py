"""Leads a row's command and environment to the snapshot wherever they name the live code."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping

# Holds the sitecustomize module that redirects imports. It is first on every row's PYTHONPATH.
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
# Ways to start Python so that it does not load that module.
IGNORES_PYTHONPATH = re.compile(
    r"python[\d.]*( +-[a-zA-Z]+)*? +-[a-zA-Z]*[IES]\b|\benv +(-i|-|--ignore-environment) |(unset|-u) +PYTHONPATH\b"
)
_PATH = re.compile(r"""(>\s*["']?)?(?<![\w./~$})\0-])(/[^\s'"`:,;|&<>()=*?\[\]{}$\0]*)""")
_SETS_PYTHONPATH = re.compile(r"(?<![\w$])PYTHONPATH=(?=(.?))")
_SAFE_IN_A_SHELL = re.compile(r"[\w@%+./-]*")
_real_path = functools.lru_cache(maxsize=1024)(os.path.realpath)


class Redirect:
    def __init__(self, live: str, frozen: str, places: Iterable[str]) -> None:
        """`places` are the frozen files, relative to both the `live` repository and its `frozen` copy."""
        self.live, self.frozen = live, frozen
        self.places = set(places)
        # The rows of a job have most of their words in common.
        self._known_text = functools.lru_cache(maxsize=1024)(self.text)
        # A folder with nothing but a file such as .gitkeep is there for outputs, which belong in the live one.
        for place in [each for each in self.places if not os.path.basename(each).startswith(".")]:
            while (place := os.path.dirname(place)) not in self.places:
                self.places.add(place)
        self._last_parts = {*(each.rpartition("/")[2] for each in (live, *self.places)), "", ".", ".."}

    def path(self, path: str) -> str:
        """The frozen copy of an absolute path, or the path itself if it has none."""
        folder, name = os.path.split(path)
        is_link = os.path.islink(path)
        if not (is_link or name in self._last_parts):
            return path
        # The repository may be named through a link, as a home folder often is.
        for real in (path, os.path.join(_real_path(folder), name), _real_path(path) if is_link else ""):
            if f"{real}/".startswith(f"{self.live}/") and os.path.normpath(real)[len(self.live) + 1 :] in self.places:
                return self.frozen + real[len(self.live) :]
        return path

    def text(self, text: str) -> str:
        """The text with each absolute path redirected, except those that a shell would write to."""
        if "/" not in text:
            return text
        pieces, done = [], 0
        for match in _PATH.finditer(text):
            start = match.start(2)
            if match[1] or start < done:
                continue
            # A path may hold spaces, and then reaches to the end of the text or to a quote.
            readings = (re.split("['\"\0]", text[start:], maxsplit=1)[0], self._word(text, start), match[2])
            for path in filter(None, dict.fromkeys(readings)):
                if (frozen := self.path(path)) != path:
                    pieces += [text[done:start], frozen]
                    done = start + len(path)
                    break
        return "".join(pieces) + text[done:]

    def _word(self, text: str, start: int) -> str:
        """The path at `start`, if the only separators in it are those in the live repository's own path."""
        rest = _PATH.match(text[start + len(self.live) :]) if text.startswith(self.live, start) else None
        return self.live + rest[2] if rest else ""

    def command(self, argv: list[str]) -> tuple[list[str], bool]:
        """The command to start, and whether it may still reach the live code."""
        redirected = []
        reaches_live = bool(IGNORES_PYTHONPATH.search(" ".join(argv)))
        for before, word in zip(["", *argv], argv):
            new = self._known_text(word)
            if "PYTHONPATH=" in new:
                new = _SETS_PYTHONPATH.sub(lambda match: f"PYTHONPATH={STARTUP}{':' if match[1].strip() else ''}", new)
            is_script = new != word and re.fullmatch(r"-[a-z]*c", before)
            if is_script and not _SAFE_IN_A_SHELL.fullmatch(self.frozen + STARTUP):
                # How to quote the new path depends on the text around it, so leave the script as it is.
                new, reaches_live = word, True
            redirected.append(new)
        return redirected, reaches_live

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value if name == "HOME" or name.startswith(("EVALSHARD_", "SLURM_", "GIT_")) else self.text(value)
            for name, value in variables.items()
        }
