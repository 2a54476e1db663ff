"""Turns the `command` or `shell` of a row or a service into templates for its arguments."""

import re
from collections.abc import Sequence

from evalshard.manifest import variables
from evalshard.manifest.forms import Entry, ServiceEntry
from evalshard.manifest.shell import BASH, SHELLS
from evalshard.manifest.template import BadTemplate, Template, refuse_folded, split

_BASH = [Template(word, ()) for word in BASH]
_ASSIGNMENT = re.compile(r"\w+=")


def argv(entry: Entry | ServiceEntry, names: list[str], at_launch: Sequence[str]) -> list[Template]:
    if entry.shell:
        # Check only one-line scripts, since a longer one may embed another language.
        if "\n" not in entry.shell.strip():
            refuse_folded(entry.shell)
        return [*_BASH, Template(entry.shell, names, at_launch, shell=True)]
    words = (
        split(entry.command) if isinstance(entry.command, str) else [variables.as_text(word) for word in entry.command]
    )
    if not words:
        raise BadTemplate("`command` is empty")
    if _ASSIGNMENT.match(words[0]):
        raise BadTemplate(
            "no shell sees `command`, so it cannot begin with NAME=value; use the `env` key, or put `env` before that"
        )
    script = _script_at(words)
    return [Template(word, names, at_launch, for_shell=at == script) for at, word in enumerate(words)]


def _script_at(words: list[str]) -> int | None:
    """The position of the script in a command such as `bash -c SCRIPT`."""
    has_shell = False
    for at, word in enumerate(words):
        if has_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return at + 1
        has_shell = word.rpartition("/")[2] in SHELLS or (has_shell and not word.endswith(".sh"))
    return None
