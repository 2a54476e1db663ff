"""The axes of a matrix: their values and fields, and the combinations that get a row."""

import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evalshard.manifest import sheet
from evalshard.manifest.forms import AxisSource, AxisValues, Value
from evalshard.manifest.globs import Glob
from evalshard.manifest.outside import Outside
from evalshard.manifest.rows import MAX_ROWS
from evalshard.manifest.template import BadTemplate, Names, is_name
from evalshard.manifest.variables import as_text
from evalshard.support.errors import UserError, suggest

RESERVED = ("row_id", "row_dir")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_GLOB_FIELDS = ("name", "path", "step")
# For each placeholder that it names, the values that it leaves out.
Exclusion = dict[str, set[str]]


@dataclass(frozen=True)
class Axis:
    name: str
    values: Sequence[str] | range
    # For each value that is a mapping, its fields by their placeholders, such as `model.path`.
    fields: Mapping[str, dict[str, str]] = field(default_factory=dict)
    from_outside: bool = False
    is_glob: bool = False

    @property
    def field_names(self) -> list[str]:
        if self.is_glob:
            return [f"{self.name}.{key}" for key in _GLOB_FIELDS]
        return list(dict.fromkeys(itertools.chain.from_iterable(self.fields.values())))

    @property
    def has_distinct_steps(self) -> bool:
        steps = {each.get(f"{self.name}.step") for each in self.fields.values()} - {None}
        return self.is_glob and 0 < len(steps) == len(self.values)

    def filled_bytes(self, text: str) -> int:
        """The most that one value can add to this text."""
        if isinstance(self.values, range) or f"{{{self.name}" not in text:
            return 0
        longest = {self.name: max(map(len, self.values), default=0)}
        for name, value in (pair for each in self.fields.values() for pair in each.items()):
            longest[name] = max(longest.get(name, 0), len(value))
        return sum(text.count(f"{{{name}}}") * size for name, size in longest.items())


def read(name: str, given: AxisValues, outside: Outside, *, used: bool) -> Axis:
    if name in RESERVED or (used and not is_name(name)):
        raise BadTemplate(f"`{name}` cannot be an axis; rename it, starting with a letter")
    try:
        if isinstance(given, AxisSource):
            axis = _from_source(name, given, outside)
        else:
            axis = _listed(name, given if isinstance(given, tuple) else (given,))
    except (BadTemplate, UserError) as error:
        raise BadTemplate(f"axis `{name}`: {error}") from None
    if not axis.values and not axis.is_glob:
        raise BadTemplate(f"axis `{name}` has no values, so the row would vanish; give it one, or remove the row")
    return axis


def _listed(
    name: str, given: Sequence[Value | Mapping[str, Value]], *, from_outside: bool = False, is_glob: bool = False
) -> Axis:
    values, fields = [], dict[str, dict[str, str]]()
    for number, each in enumerate(given, 1):
        if each is None or isinstance(each, str | bool):
            values.append(as_text(each))
            continue
        if not each.get("name"):
            raise BadTemplate(f"value {number} is a mapping, so it needs a `name`, for which {{{name}}} stands")
        values.append(as_text(each["name"]))
        if values[-1] in fields:
            raise BadTemplate(f"two values have the name `{values[-1]}`, so the table would mix them; rename one")
        fields[values[-1]] = {f"{name}.{key}": as_text(value) for key, value in each.items()}
    if "\0" in "".join(itertools.chain(values, *(each.values() for each in fields.values()))):
        raise BadTemplate("holds a NUL character; remove it")
    return Axis(name, values, fields, from_outside, is_glob)


def _from_source(name: str, source: AxisSource, outside: Outside) -> Axis:
    if (source.range is not None) + bool(source.file) + bool(source.glob) != 1:
        raise BadTemplate("needs exactly one of `range`, `file` and `glob`")
    if not source.glob and (source.ready or source.every):
        raise BadTemplate("`ready` and `every` belong to a `glob`; remove them")
    if "\0" in "".join((source.file, source.glob, *source.ready)):
        raise BadTemplate("holds a NUL character; remove it")
    if source.glob:
        return _from_glob(name, Glob(pattern=source.glob, ready=source.ready, every=source.every or 0), outside)
    if source.file:
        return _listed(name, _in_file(outside.file(source.file), Path(source.file)), from_outside=True)
    limits = source.range or ()
    if not 0 < len(limits) <= 3 or limits[2:] == (0,) or max(map(abs, limits)) >= 1 << 62:
        raise BadTemplate("write `range: [start, end]`, with the end excluded")
    return Axis(name, range(*limits))


def _from_glob(name: str, axis: Glob, outside: Outside) -> Axis:
    if any("**" in text or "{" in text for text in (axis.pattern, *axis.ready)):
        raise BadTemplate("`glob` and `ready` take `*`, `?` and `[...]`, but no `**` or braces; write `*/` for a level")
    # A run remembers a match by its pattern, so the first `ready` that held would let it count for both.
    if any(other.pattern == axis.pattern and {*other.ready} != {*axis.ready} for other in outside.matches):
        raise BadTemplate(f"an earlier axis has the glob `{axis.pattern}` with other `ready` files; give both the same")
    matches = outside.matches_of(axis)
    if not matches and not outside.may_be_empty:
        wanted = f" and holds {', '.join(axis.ready)}" if axis.ready else ""
        wanted += f" at a step that is a multiple of {axis.every}" if axis.every else ""
        raise BadTemplate(
            f"nothing matches `{axis.pattern}`{wanted} (looked from {outside.workdir}); "
            "to wait for matches that are yet to come, give `watch` in the config"
        )
    values = []
    for match in matches:
        if not match.path.isascii() and any(unicodedata.category(each) == "Cs" for each in match.path):
            raise BadTemplate(f"the name {match.path!a} is not UTF-8; rename it")
        step = {} if match.step is None else {"step": str(match.step)}
        values.append({"name": match.name, "path": match.path, **step})
    return _listed(name, values, from_outside=True, is_glob=True)


def _in_file(data: bytes, path: Path) -> Sequence[str | dict[str, str]]:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml", ".json", ".xls", ".ods"):
        raise BadTemplate(f"{path}: values come from a text file, or from a .csv, .tsv or .xlsx sheet")
    found: Iterator[str | dict[str, str]]
    found = _in_sheet(data, path) if suffix in sheet.SUFFIXES else _in_text(data, path)
    values: list[str | dict[str, str]] = list(itertools.islice(found, MAX_ROWS + 1))
    if len(values) > MAX_ROWS:
        raise BadTemplate(f"{path}: has more than {MAX_ROWS:,} values; split it")
    return values


def _in_text(data: bytes, path: Path) -> Iterator[str]:
    try:
        yield from filter(None, map(str.strip, io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")))
    except UnicodeDecodeError:
        raise BadTemplate(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _in_sheet(data: bytes, path: Path) -> Iterator[dict[str, str]]:
    header, lines = sheet.read_table(data, path, ("name",))
    if not header:
        raise BadTemplate(f"{path}: found no header with the column `name`; add one")
    keys = [sheet.key_of(title) for title in header]
    if twice := [key for at, key in enumerate(keys) if key and key in keys[:at]]:
        raise BadTemplate(f"{path}: the column `{twice[0]}` is given twice; keep one")
    for number, cells in lines:
        # A field goes by its title as it is typed, and also in lower case with `_` for spaces.
        value = {key: cell for titles in (header, keys) for key, cell in zip(titles, cells, strict=True) if key}
        if not value["name"] or cells == header:
            raise BadTemplate(f"{path}: line {number} has no `name` of its own; give it one, or remove the line")
        if _TOTAL.fullmatch(value["name"]) and not all(cells[at] for at, key in enumerate(keys) if key):
            raise BadTemplate(f"{path}: line {number} looks like a line of totals; remove it, or fill its empty cells")
        yield value


def placeholders(axes: Sequence[Axis]) -> Names:
    if not axes:
        return Names(["row_id"])
    names = Names([*(axis.name for axis in axes), "row_id"])
    for axis in axes:
        if clash := set(names).intersection(axis.field_names):
            raise BadTemplate(f"{{{min(clash)}}} is both an axis and a field of `{axis.name}`; rename one")
        names += axis.field_names
    names.with_fields = [axis.name for axis in axes if axis.fields or axis.is_glob]
    names.from_outside = {name for axis in axes if axis.from_outside for name in (axis.name, *axis.field_names)}
    return names


def exclusion(given: Mapping[str, Value | tuple[Value, ...]], axes: Sequence[Axis]) -> Exclusion:
    """One item of `exclude`. A value that the manifest's own axis lacks is taken for a typing mistake."""
    if not given:
        raise BadTemplate("an empty item of `exclude` would leave out every row; remove it")
    owners = {name: axis for axis in axes for name in (axis.name, *axis.field_names)}
    found = {}
    for name, values in given.items():
        if name not in owners:
            raise BadTemplate(f"`exclude` names `{name}`, which is no axis; {suggest(name, owners)}")
        found[name] = set(map(as_text, values if isinstance(values, tuple) else (values,)))
        if not (axis := owners[name]).from_outside:
            known = dict.fromkeys(_values_of(name, axis))
            if unknown := found[name] - known.keys():
                raise BadTemplate(f"`exclude`: {name} is never `{min(unknown)}`; {suggest(min(unknown), known)}")
    return found


def _values_of(name: str, axis: Axis) -> Iterator[str]:
    if name == axis.name:
        return map(str, axis.values)
    return (each[name] for each in axis.fields.values() if name in each)


def combinations(
    axes: Sequence[Axis], excluded: Collection[Exclusion]
) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """For each row: its value on each axis, and those values together with their fields."""
    names, mapped = [axis.name for axis in axes], [axis for axis in axes if axis.fields]
    if not all(axis.values for axis in axes):
        return
    for combination in itertools.product(*(map(str, axis.values) for axis in axes)):
        values = own = dict(zip(names, combination, strict=True))
        for axis in mapped:
            values = values | axis.fields.get(own[axis.name], {})
        if not excluded or not any(all(values.get(name) in each[name] for name in each) for each in excluded):
            yield own, values


def lacking(placeholder: str, axes: Sequence[Axis], own: Mapping[str, str]) -> BadTemplate:
    """The mistake of a row that uses a field which its value does not have."""
    axis = next(axis.name for axis in axes if placeholder in axis.field_names)
    key = placeholder.removeprefix(f"{axis}.")
    return BadTemplate(f"{{{placeholder}}}: the value `{own[axis]}` has no `{key}`; give it one, or `exclude` it")
