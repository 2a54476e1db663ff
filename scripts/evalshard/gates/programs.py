"""Which programs a row calls, as far as its command shows without running it."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_PYTHON = re.compile(r"python[\d.]*")
_PLAIN = re.compile(r"[\w./+-]+")
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\d?[<>]&\d?|&>""", re.DOTALL)
_SEPARATOR = re.compile(r"[|;&\n]+")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELLS = ("sh", "bash")
# Built into the shell, and without effect on where later programs are found.
_HARMLESS = frozenset(["echo", "printf", "set", "test", "true", "false", "pwd", "umask", "ulimit", "wait", "exit"])
# After any of these a script may look for programs elsewhere, define its own, or not reach them.
_OPAQUE = frozenset(
    re.findall(
        r"\S+",
        ". source cd pushd export unset eval exec command time trap read local declare alias type hash shopt "
        "module conda mamba micromamba if for while until case select function",
    )
)


class Program(NamedTuple):
    name: str
    # What an interpreter is given.
    script: str = ""
    module: str = ""

    @property
    def is_python(self) -> bool:
        return bool(_PYTHON.fullmatch(os.path.basename(self.name)))


def programs(argv: Sequence[str]) -> tuple[Program, ...]:
    if os.path.basename(argv[0]) not in _SHELLS or "-c" not in argv[:-1]:
        return _called(tuple(argv[:8] if argv[0] == "env" else argv[:4]))
    found, script = [Program(argv[0])], _QUOTED.sub("\0", argv[argv.index("-c") + 1])
    for part in _SEPARATOR.split(script):
        words = part.split()
        if not words or words[0].startswith("#"):
            continue
        called = _called(tuple(words[:8]))
        if not called or called[0].name in _OPAQUE or re.search(r"[(`]|<<", part):
            break
        found += [] if called[0].name in _HARMLESS else called
        if "||" in script:
            break  # What follows may be a fallback for a program that is absent.
    return tuple(found)


@lru_cache(maxsize=1024)
def _called(words: tuple[str, ...]) -> tuple[Program, ...]:
    while words and (words[0] == "env" or _ASSIGNMENT.match(words[0])):
        if words[0].partition("=")[0].endswith("PATH"):
            return ()
        words = words[1:]
    if not words or words[0].startswith("-") or not _PLAIN.fullmatch(words[0].replace(" ", "_")):
        return ()
    program, rest = Program(words[0]), [word for word in words[1:] if word not in ("-u", "-B", "-O")]
    if program.is_python and rest[:1] == ["-m"] and rest[1:] and _PLAIN.fullmatch(rest[1]):
        return (program._replace(module=rest[1]),)
    interprets = program.is_python or os.path.basename(program.name) in _SHELLS
    if interprets and rest and not rest[0].startswith("-") and _PLAIN.fullmatch(rest[0]):
        return (program._replace(script=rest[0]),)
    return (program,)
