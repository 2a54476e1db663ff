"""Finds the paths that a command names, and tells which of them are inputs outside the frozen code."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, dropwhile, pairwise
from pathlib import Path

from evalshard.manifest.shell import SHELLS
from evalshard.model.snapshot import Listing
from evalshard.worker.evidence import LINK

# Words that are followed by a program, and programs that only write to the paths that they are given.
WRAPPERS = {"env", "exec", "time", "nohup", "nice", "srun", "if", "then", "else", "elif", "while", "until", "do", "!"}
WRITERS = {"tee", "touch", "mkdir", "rm"}
SHARED_ROOTS = {"/", "/bin", "/etc", "/home", "/lib", "/mnt", "/opt", "/scratch", "/tmp", "/usr", "/var", "/var/tmp"}
DEVICES = ("/dev", "/proc", "/sys")
_SLOT = re.compile(r"\0[^\0]*\0")
# Stands for a placeholder that is filled at launch. A path that holds one is the run's own.
_HOLE = "\x01"
_TOKEN = re.compile(
    r"""\#.*|(?P<redirect>[\d&]?>[>|&]?)|(?P<end>\$\(|[\n;|&(`])"""
    r"""|(?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$(?!\()|[^\s;|&()<>`'"\\$])+)"""
)
_QUOTING = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)""")
_URL = re.compile(r"\b(?!file:|sqlite:)[a-z][\w+]*://[^\s,'\"]*")
_PLAIN = re.compile(r"[\w./+~-]*")
# A path may hold spaces and other separators, so a word is cut in several ways.
_CUTS = (re.compile(r"[^=,]+"), re.compile(r"[^'\"]+"), re.compile(r"""[^\s=,:;'"()\[\]{}<>|]+"""))
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_ASSIGNMENT = re.compile(r"\w+=")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")
# The rows of a run share most of their words, so the answers for this many are kept.
_KEPT_WORDS = 1 << 13


def candidates(argv: Sequence[str]) -> list[str]:
    """The texts in a command that may be paths which it reads. The program and redirection targets are left out."""
    return list(_in_command([_SLOT.sub(_HOLE, word) if "\0" in word else word for word in argv]))


@lru_cache(maxsize=_KEPT_WORDS)
def pieces(word: str) -> tuple[str, ...]:
    """The word, and its parts in a form such as `pretrained=PATH,dtype=half`."""
    if _PLAIN.fullmatch(word):
        return (word,)
    word = _URL.sub("", _SLOT.sub(_HOLE, word))
    parts = {word, word.partition("=")[2], *(part for cut in _CUTS for part in cut.findall(word))}
    # A glob stands for the folder that it searches.
    folders = {os.path.dirname(re.split(r"[*?]", part)[0]) for part in parts if "*" in part or "?" in part}
    return tuple(sorted(part.removeprefix("@") for part in parts | folders if _HOLE not in part))


def _in_command(words: Sequence[str]) -> Iterator[str]:
    program, previous = "", ""
    for word in words:
        if program in SHELLS and _SCRIPT_OPTION.fullmatch(previous):
            yield from _in_script(word)
        elif not program and not _ASSIGNMENT.match(word) and not word.startswith("-"):
            program = "" if word in WRAPPERS else word.rpartition("/")[2]
        elif program not in WRITERS:
            yield from pieces(word)
        previous = word


def _path_in_variable(match: re.Match[str]) -> str:
    """The value of a shell variable, if it is a path. Any other may be a credential, and must not be recorded."""
    value = os.environ.get(match[1] or match[2], "")
    return value if os.path.exists(value) else _HOLE


def _in_script(script: str) -> Iterator[str]:
    folder = ""
    for words in _split_script(script):
        if words[0] == "cd" and len(words) == 2:
            folder = os.path.join(folder, os.path.expanduser(words[1]))
        else:
            named = _in_command(words)
            yield from (os.path.join(folder, os.path.expanduser(each)) for each in named if each) if folder else named


def _split_script(script: str) -> Iterator[list[str]]:
    """The words of each command of a shell script, less the targets of its redirections."""
    words: list[str] = []
    is_target = False
    for token in _TOKEN.finditer(script.replace("\\\n", "") + "\n"):
        if word := token["word"]:
            if not is_target:
                word = _unquoted(word)
                words.append(_VARIABLE.sub(_path_in_variable, word) if "$" in word else word)
        elif token["end"] and words:
            yield words
            words = []
        is_target = bool(token["redirect"])


@lru_cache(maxsize=_KEPT_WORDS)
def _unquoted(word: str) -> str:
    return _QUOTING.sub(lambda match: match[1] or match[2] or match[3] or "", word)


def from_program(words: Sequence[str]) -> list[str]:
    """A command's words from its program on, without the variables and wrappers before that."""
    return list(dropwhile(lambda word: word in WRAPPERS or word.startswith("-") or _ASSIGNMENT.match(word), words))


def commands(argv: Sequence[str]) -> Iterator[list[str]]:
    """The command's own words, and those of each command in a script that it gives to a shell."""
    words = [_SLOT.sub(_HOLE, word) for word in argv]
    yield words
    program, *arguments = from_program(words) or [""]
    for option, script in pairwise(arguments) if os.path.basename(program) in SHELLS else ():
        if _SCRIPT_OPTION.fullmatch(option):
            yield from (each for inner in _split_script(script) for each in commands(inner))


def is_shared_or_a_device(path: str) -> bool:
    if path in SHARED_ROOTS or path == "/dev/shm":
        return True
    return not path.startswith("/dev/shm/") and any(f"{path}/".startswith(f"{each}/") for each in DEVICES)


def name_in(workdir: str, text: str) -> str:
    """The one name of a path: relative if it is in the project, and otherwise absolute."""
    path = os.path.normpath(os.path.join(workdir, os.path.expanduser(text)))
    return path.replace("//", "/", 1).removeprefix(f"{workdir}/")


class Project:
    """Tells inputs from the project's code, its assets and the run's own files."""

    def __init__(self, workdir: Path, root: Path, code: Listing, assets: Iterable[str]) -> None:
        self.workdir, self.code = str(workdir), code
        self._root = os.path.realpath(root)
        self._names: dict[str, str] = {}
        self._assets = {self.name(path) for path in assets}

    def name(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = name_in(self.workdir, text)
        return self._names[text]

    @cached_property
    def _top_names(self) -> set[str]:
        return {"", ".", "..", *(os.listdir(self.workdir) if os.path.isdir(self.workdir) else ())}

    def may_exist(self, text: str) -> bool:
        """A quick test that spares most words a look at the disk."""
        return bool(text) and (text[0] == "~" or text.partition("/")[0] in self._top_names)

    def is_asset(self, name: str) -> bool:
        return bool(self._assets) and not self._assets.isdisjoint(accumulate(name.split("/"), "{}/{}".format))

    def is_code(self, name: str) -> bool:
        """Whether this is a file of the code. A link out of the project is not, since its target was not frozen."""
        digest = self.code.code.get(os.path.relpath(name, self.workdir) if name.startswith("/") else name)
        return digest is not None and not digest.startswith(LINK)

    def is_input(self, name: str) -> bool:
        """Whether the path exists, and is neither code, an asset, a device, a shared root nor the run's own."""
        path = os.path.join(self.workdir, name)
        if not os.path.exists(path) or self.is_code(name) or self.is_asset(name):
            return False
        real, mode = os.path.realpath(path), os.stat(path).st_mode
        inside = f"{real}/"
        holds_the_run = any(f"{each}/".startswith(inside) for each in (self._root, self.workdir))
        if holds_the_run or inside.startswith(f"{self._root}/") or real == os.path.expanduser("~"):
            return False
        if is_shared_or_a_device(real) or is_shared_or_a_device(path):
            return False
        # The sticky bit marks a folder that all users write to.
        return stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and not mode & stat.S_ISVTX and not self._is_all_code(name))

    @cached_property
    def _folders_of_code(self) -> set[str]:
        """The folders that hold frozen code, and nothing that is only linked."""
        links = [*self.code.linked, *(name for name, digest in self.code.code.items() if digest.startswith(LINK))]
        with_code, with_links = (
            {str(up) for name in names for up in Path(name).parents} for names in (self.code.code, links)
        )
        return with_code - with_links

    def _is_all_code(self, name: str) -> bool:
        return (
            self.code.in_git
            and os.path.relpath(os.path.join(self.workdir, name), self.workdir) in self._folders_of_code
        )
