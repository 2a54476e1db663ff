"""Placeholders in a manifest's text, and the splitting and quoting of commands."""

import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from evalshard.manifest.rows import input_name
from evalshard.support.errors import closest, suggest
from evalshard.worker import slots

_NAME = r"[^\W\d][\w ./-]*"
_TOKEN = re.compile(
    rf"\{{\{{(?P<literal>{_NAME})\}}\}}"
    rf"|\$\{{(?P<row>(?:[^{{}}:$]|\{{{_NAME}\}})+):(?P<file>(?:[^{{}}]|\{{{_NAME}\}})+)\}}"
    rf"|(?<!\$)\{{(?P<name>{_NAME})\}}"
)
_FORMATTED = re.compile(rf"(?<!\$)\{{({_NAME}):[\d.<>^]*[dfegs%]\}}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}""", re.DOTALL)
# Matches a backslash that ends a line, which shlex would keep. The group matches escapes and quoted text.
_CONTINUATION = re.compile(r"""\\\n|(\\.|'[^']*'|"(?:\\.|[^"\\])*")""", re.DOTALL)
_FOLDED = re.compile(r"(?<=\s)\\ (?=\S)")
_OPERATOR = re.compile(r"\|\|?|>>?|&&|(?<!\S)[<&](?!\S)|;(?!\S)")
_EXPANSION = re.compile(r"\$[A-Za-z_]\w*|\$\(|(?<!\S)#")
_TILDE = re.compile(rf"({_QUOTED.pattern})|(?<!\S)(?<!\\ )~(?=/)", re.DOTALL)
_LOOKALIKE = re.compile("[\u00a0\u202f\u3000\u2018\u2019\u201c\u201d]")
_SHELL_SIGN = re.compile(r"[|<>&;$#]")
# A command whose quotes are all closed, and in which no backslash escapes anything.
_WITHOUT_ESCAPES = re.compile(r"""[^'"\\]*(?:(?:'[^']*'|"[^"\\]*")[^'"\\]*)*""")
_WORD = re.compile(r"""(?:[^ \t\r\n'"]+|'[^']*'|"[^"]*")+""")
_PIECE = re.compile(r""""[^"]*"|'[^']*'|[^'"]+""")
_SHELL_SYNTAX = re.compile(r"""\\.|\$\(|<<<|<<-?[ \t]*(['"\\]?)(\w+)['"]?|(?<![^\s;])#|['"()\n]""", re.DOTALL)
# An open `((`, `[[`, `$[`, `${` or `$'`, or an `eval` or a second shell, up to the end of the text.
_EVALUATED = re.compile(
    r"(\(\((?:(?!\)\)).)*|\[\[(?:(?!\]\]).)*|\$\[[^]]*|\$\{(?:[^{}]|\{[^{}]*\})*|(?<![^\s=])\$'[^']*"
    r"|(?<![^\s;(|&/])(eval|let|(ba|da|z)?sh +-[a-z]*c) [^\n]*)\Z",
    re.DOTALL,
)
_NOT_PLAIN = re.compile(r"[^\w@%+=:,./-]")
_GLOB = re.compile(r"[\w.+=@*-]+")
_QUOTED_GLOB = re.compile(r"""(?<!\\)(["'])\0\1(\$\{(?!@)[^:\0]*\*[^\0]*)\0\1""")
_FILE_NAME = re.compile(r"\w[\w./-]*\.[A-Za-z]\w*")
# Is given the GLOB or @GLOB of a `${GLOB:FILE}`, and whether the text can mean nothing else. Says if it names rows.
Gather = Callable[[str, bool], bool]
_UNFIT = re.compile(r"[^\w.+=@-]")


class BadTemplate(Exception):
    """A mistake in a placeholder or a command. The caller adds the file and the row to the message."""


class NoSuchRow(BadTemplate):
    """A name or a pattern that matches no row."""


class Field(NamedTuple):
    name: str
    context: str
    # Matches a value that no quoting would keep as text at this place of a script.
    unsafe: re.Pattern[str] | None = None


class Names(list[str]):
    """The placeholders that the matrix fills."""

    # The axes whose values are mappings, so that `{AXIS.anything}` is meant as a field.
    with_fields: Collection[str] = ()
    # The placeholders whose values come from a file or a file name.
    from_outside: Collection[str] = ()

    def without(self, name: str) -> "Names":
        rest = Names(self)
        rest.remove(name)
        rest.with_fields, rest.from_outside = self.with_fields, self.from_outside
        return rest


class Reference(NamedTuple):
    row: "Template"
    file: "Template"
    context: str
    # The context of a GLOB's files. Unlike one file, they are quoted in a script that a command hands to a shell too.
    glob_context: str


def is_name(text: str) -> bool:
    return bool(re.fullmatch(_NAME, text))


def folder_name(text: str) -> str:
    return _UNFIT.sub("_", unicodedata.normalize("NFC", text))


def home() -> str:
    return os.path.expanduser("~").rstrip("/")


class Template:
    """Text whose placeholders are found once, and then filled for each row of a matrix."""

    def __init__(
        self,
        text: str,
        names: Collection[str],
        at_launch: Collection[str] = (),
        *,
        shell: bool = False,
        for_shell: bool = False,
    ) -> None:
        """`fill` gets the values of `names`, and the worker those of `at_launch`. A name in both is in `names`.

        `shell` says that the text is a script. `for_shell` says that it is a word which a command hands to a shell:
        there only values from outside the manifest are quoted, since its own may be meant as code.
        """
        if "\0" in text:
            raise BadTemplate("a NUL character cannot be passed to a program; remove it")
        self.names = names
        # The whole text, if it is the same for every row.
        self.fixed: str | None = text
        if "{" not in text:
            self.parts: list[str | Field | Reference] = [text] if text else []
            return
        self.parts = []
        for match in _FORMATTED.finditer(text) if ":" in text else ():
            if match[1] in names or match[1] in _spelt_strictly(at_launch):
                raise BadTemplate(
                    f"{match[0]}: values cannot be formatted; write {{{match[1]}}}, and its values as wanted"
                )
        from_outside = names.from_outside if isinstance(names, Names) else ()
        end = 0
        for match in _TOKEN.finditer(text):
            self.parts.append(text[end : match.start()])
            end = match.end()
            if (shell or for_shell) and match["name"] in from_outside:
                context = _context(text, match.start())
                self.parts.append(Field(match["name"], context, _unsafe(text, match.start(), context)))
                continue
            context = _context(text, match.start()) if shell else slots.RAW
            part = _part(match, names, at_launch, context)
            if for_shell and isinstance(part, Reference):
                part = part._replace(glob_context=_context(text, match.start()))
            self.parts.append(part)
        self.parts.append(text[end:])
        self.parts = [part for part in self.parts if part != ""]
        texts = [part for part in self.parts if isinstance(part, str)]
        self.fixed = "".join(texts) if len(texts) == len(self.parts) else None

    def fill(
        self,
        values: Mapping[str, str],
        row_ids: Collection[str] = (),
        producers: list[str] | None = None,
        gather: Gather | None = None,
    ) -> str:
        """Fill in the values. Each row that the text refers to is appended to `producers`."""
        if self.fixed is not None:
            return self.fixed
        filled = ""
        for part in self.parts:
            if isinstance(part, str):
                filled += part
            elif isinstance(part, Field):
                if part.unsafe and part.unsafe.search(values[part.name]):
                    raise BadTemplate(
                        f"the shell could run {values[part.name]!r} as code where {{{part.name}}} stands; "
                        "pass it through `env`, and use that variable"
                    )
                filled += slots.quote(values[part.name], part.context)
            elif gather and (slot := _gathered(part, values, row_ids, gather)):
                filled += slot
            else:
                filled += _refer(part, values, row_ids, [] if producers is None else producers)
        return _QUOTED_GLOB.sub(_bare, filled) if gather and "*" in filled else filled


def _spelt_strictly(at_launch: Collection[str]) -> list[str]:
    """The names whose near misses are mistakes. Those of `port` and `state_dir` are common in other languages."""
    return [name for name in at_launch if name not in ("port", "state_dir")]


def _unsafe(script: str, position: int, context: str) -> re.Pattern[str] | None:
    """What a value must not hold at this position of a bash script, if there quoting alone does not make it text."""
    before = script[:position]
    if context != slots.RAW and (before.count("`") % 2 or _EVALUATED.search(before)):
        return _NOT_PLAIN
    if context in (slots.RAW, slots.HEREDOC):
        ends = "|".join(match[2] for match in _SHELL_SYNTAX.finditer(before) if match[2])
        return re.compile(rf"^\t*({ends})$", re.MULTILINE)
    return re.compile("\n") if "#" in before.rpartition("\n")[2] else None


def _part(
    match: re.Match[str], names: Collection[str], at_launch: Collection[str], context: str
) -> str | Field | Reference:
    name = match["name"]
    if match["literal"]:
        return match[0][1:-1]
    if not name:
        return Reference(Template(match["row"], names), Template(match["file"], names), context, context)
    if name in names:
        return Field(name, context)
    if name in at_launch:
        return slots.slot(match[0], context)
    is_field = isinstance(names, Names) and any(name.startswith(f"{axis}.") for axis in names.with_fields)
    is_near = closest(name, [*names, *_spelt_strictly(at_launch)], 0.8)
    names = [*names, *at_launch]
    # Leave the braces as text, since they may belong to a jq or awk program.
    if re.search("[ ./]", name) and not is_field and not is_near:
        return match[0]
    raise BadTemplate(f"unknown placeholder {{{name}}}; {suggest(name, names)} (write {{{{{name}}}}} for the text)")


def _bare(match: re.Match[str]) -> str:
    """Drop the quotes around a `${GLOB:FILE}`, which would leave an empty argument if no row has passed."""
    return slots.slot(match[2], slots.BARE)


def _gathered(part: Reference, values: Mapping[str, str], row_ids: Collection[str], gather: Gather) -> str:
    """The slot for a `${GLOB:FILE}` or `${@GLOB:FILE}`; empty for anything else, such as the shell's `${*:2}`."""
    written = "".join(each if isinstance(each, str) else "_" for each in part.row.parts)
    if not ("*" in written or written[0] == "@") or written == "@" or not _GLOB.fullmatch(written):
        return ""
    # A `*` in a value is text, and became `_` in the IDs.
    glob = "".join(
        each if isinstance(each, str) else folder_name(values[each.name])
        for each in part.row.parts
        if not isinstance(each, Reference)
    )
    file = part.file.fill(values)
    is_file_name = bool(_FILE_NAME.fullmatch(file))
    if glob in row_ids or file[:1] in "-=?+" or (written == "*" and not is_file_name):
        return ""
    if not gather(glob, is_file_name):
        return ""
    _require_inside(glob, file)
    return slots.slot(input_name(glob, file), part.glob_context)


def _require_inside(producer: str, file: str) -> None:
    if file.startswith("/") or ".." in file.split("/"):
        raise BadTemplate(f"{input_name(producer, file)} must name a file inside the folder of row {producer}")


def _refer(part: Reference, values: Mapping[str, str], row_ids: Collection[str], producers: list[str]) -> str:
    typed, file = part.row.fill(values), part.file.fill(values)
    producer = folder_name(typed)
    if producer in row_ids and file[0] not in "-=?+":
        _require_inside(producer, file)
        if producer not in producers:
            producers.append(producer)
        return slots.slot(input_name(producer, file), part.context)
    # Pass shell and Hydra expressions through, which look alike. Refuse what looks like a misspelt reference.
    named_file = _FILE_NAME.fullmatch(file) and "." not in typed
    if file[0].isalpha() and (named_file or closest(producer, producers, 0.65)):
        raise NoSuchRow(f"{input_name(typed, file)} names no row; {suggest(producer, row_ids)}")
    if part.context != slots.RAW and isinstance(part.row.names, Names):
        used = [each.name for each in (*part.row.parts, *part.file.parts) if isinstance(each, Field)]
        if any(name in part.row.names.from_outside and _NOT_PLAIN.search(values[name]) for name in used):
            raise BadTemplate(
                f"the shell could run a value in {input_name(typed, file)} as code; pass it through `env`"
            )
    safe = {name: slots.quote(value, part.context) for name, value in values.items()}
    return input_name(part.row.fill(safe), part.file.fill(safe))


def split(command: str) -> list[str]:
    """Split by shell quoting rules, and expand a leading `~/`. Refuse what only a shell would act on."""
    if not command.isascii() and (pasted := _LOOKALIKE.search(_unquoted_text(command))):
        raise BadTemplate(
            f"`command` holds a {unicodedata.name(pasted[0]).lower()}, which neither separates nor quotes words; "
            "type a plain one, or put it in quotes"
        )
    refuse_folded(command)
    bare = _unquoted_text(command) if _SHELL_SIGN.search(command) else ""
    if operator := _OPERATOR.search(bare) or _EXPANSION.search(bare):
        raise BadTemplate(
            f"no shell sees `command`, so `{operator[0]}` would reach the program as text; "
            "use `shell` instead of `command`, or quote it"
        )
    if "~/" in command:
        command = _TILDE.sub(lambda match: match[1] or shlex.quote(home()), _CONTINUATION.sub(_joined, command))
    if _WITHOUT_ESCAPES.fullmatch(command):
        # Many times quicker than shlex.
        return [_without_quotes(word) if "'" in word or '"' in word else word for word in _WORD.findall(command)]
    try:
        return shlex.split(_CONTINUATION.sub(_joined, command))
    except ValueError as error:
        raise BadTemplate(
            f"`command` cannot be split ({str(error).lower()}); close the quote, or give a list"
        ) from None


def _unquoted_text(command: str) -> str:
    """The command with a dot in the place of each part that is quoted or escaped."""
    return _QUOTED.sub(".", _CONTINUATION.sub(_joined, command))


def _without_quotes(word: str) -> str:
    return "".join([piece[1:-1] if piece[0] in "'\"" else piece for piece in _PIECE.findall(word)])


def refuse_folded(text: str) -> None:
    """Refuse a line continuation that YAML has folded. Its backslash would glue a space to the next word."""
    if "\\ " in text:
        for match in _QUOTED.finditer(text):
            if match[0] == "\\ " and _FOLDED.match(text, match.start()):
                raise BadTemplate(
                    "a `\\` would glue a space to the next word, as when lines have been joined; remove it"
                )


def _joined(match: re.Match[str]) -> str:
    kept = match[1] or ""
    return re.sub(r"\\\n|(\\.)", r"\1", kept) if kept.startswith('"') else kept


def _context(script: str, position: int) -> str:
    """Which kind of quotes are open at this position of a bash script."""
    stack, heredoc, index = [slots.BARE], None, 0
    while match := _SHELL_SYNTAX.search(script, index, position):
        token, index, inside = match[0], match.end(), stack[-1]
        if inside == slots.SINGLE:
            index = match.start() + 1
            if token[0] == "'":
                stack.pop()
        elif token == "$(" or (token == "(" and inside == slots.BARE):
            stack.append(slots.BARE)
        elif inside == slots.DOUBLE:
            if token == '"':
                stack.pop()
            elif match[2]:
                index = match.start() + 2
        elif token in ("'", '"'):
            stack.append(token)
        elif token == ")" and len(stack) > 1:
            stack.pop()
        elif token == "#":
            index = (script + "\n").index("\n", index)
        elif match[2]:
            heredoc = match
        elif token == "\n" and heredoc:
            closing = re.compile(rf"^\t*{heredoc[2]}$", re.MULTILINE).search(script, index)
            if not closing or closing.start() > position:
                return slots.RAW if heredoc[1] else slots.HEREDOC
            heredoc, index = None, closing.end()
    return stack[-1]
