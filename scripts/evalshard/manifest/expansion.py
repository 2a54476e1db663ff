"""Expands the entries of a manifest to rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, cast

from msgspec.structs import replace

from evalshard.manifest import axes, commands, entries, gathering, graph, services, variables
from evalshard.manifest.axes import Axis, Exclusion
from evalshard.manifest.forms import Entry, Inputs, Resources, ServiceEntry
from evalshard.manifest.mistakes import Mistakes
from evalshard.manifest.rows import SMALLEST, ProviderUse, Row
from evalshard.manifest.template import BadTemplate, Names, NoSuchRow, Template, folder_name
from evalshard.support.documents import NOTHING
from evalshard.support.errors import UserError, suggest

# Placeholders that the worker fills. An axis named `port` or `state_dir` takes the place of ours.
AT_LAUNCH = ("row_dir", "port", "state_dir")
# The keys whose text, or list of texts, takes only the placeholders of the matrix.
_TEXTS = ("depends_on", "after", "needs", "scene", "scores", "provider", "concurrency_group")


class Source(NamedTuple):
    """An entry of the manifest that is ready to expand."""

    number: int
    typed: entries.Typed
    axes: list[Axis]
    names: Names
    excluded: list[Exclusion]


class _Named(NamedTuple):
    row_id: str
    # Its value on each axis.
    own: dict[str, str]
    # Those values with their fields.
    values: dict[str, str]


@dataclass
class Context:
    """What all entries of one manifest share."""

    providers: Mapping[str, ProviderUse]
    services: Mapping[str, ServiceEntry]
    mistakes: Mistakes
    # False if an entry has no rows because of a mistake, so that a name which matches no row may still be right.
    has_all_ids: bool = True
    # Whether an entry has no rows yet, because its glob has no match.
    awaits_rows: bool = False
    # For each row ID: the number of its entry, and its value on each axis.
    row_ids: dict[str, tuple[int, dict[str, str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.index = graph.Index(self.row_ids)


def expand(sources: Sequence[Source], context: Context) -> list[Row]:
    """The rows of all entries. If any mistake has been noted, they are not complete."""
    mistakes, named = context.mistakes, []
    # IDs come first, because a command may refer to a row that stands after it.
    for source in sources:
        try:
            named.append((source, list(_name(source, context))))
        except BadTemplate as error:
            mistakes.add(("rows", source.number, "id"), str(error))
            named.append((source, []))
            context.has_all_ids = False
    rows: list[Row] = []
    for source, combinations in named:
        if "uses" in source.typed.bad_keys:
            continue
        before = len(mistakes)
        templates = _EntryTemplates(source, combinations, context)
        if len(mistakes) == before and not source.typed.bad_keys & {"command", "shell"}:
            rows += templates.rows()
    if len(rows) < len(context.row_ids):
        # Stand-ins for the rows with a mistake, so that the others can still be checked.
        made = {row.id: row for row in rows}
        rows = [made.get(row_id) or Row(id=row_id, argv=("?",)) for row_id in context.row_ids]
    reported = set()
    for row_id, text in graph.mistakes(rows):
        if (number := context.row_ids[row_id][0]) not in reported:
            reported.add(number)
            mistakes.add(("rows", number), text)
    return rows


def _name(source: Source, context: Context) -> Iterator[_Named]:
    pattern, seen, row_id = source.typed.entry.id, context.row_ids, None
    template = Template(pattern.strip(), source.names.without("row_id"))
    for own, values in axes.combinations(source.axes, source.excluded):
        try:
            row_id = folder_name(template.fill(values))
        except KeyError as error:
            raise axes.lacking(error.args[0], source.axes, own) from None
        if row_id in seen:
            other, its = seen[row_id]
            is_own = other == source.number
            unused = [axis for axis in own if its.get(axis) != own[axis] and f"{{{axis}}}" not in pattern]
            fix = f"add {{{unused[0]}}} to the `id`" if is_own and unused else "give each row its own `id`"
            first = f"{its} and {own}" if is_own else f"this and {context.mistakes.row_name(other)}"
            raise BadTemplate(f"duplicate ID `{row_id}`: {first} both get it; {fix}")
        seen[row_id] = (source.number, own)
        yield _Named(row_id, own, values)
    if row_id is None:
        if not any(axis.is_glob for axis in source.axes):
            raise BadTemplate("`exclude` leaves no combination, so the row would vanish; keep one, or remove the row")
        context.awaits_rows = True


class _Numbers(NamedTuple):
    """What follows from an entry's numbers, once their placeholders are filled."""

    entry: Entry
    resources: Resources | None
    more_mem_mb: tuple[int, ...]


class _EntryTemplates:
    """The texts of one entry, each parsed once. A mistake is noted under the key that holds it."""

    def __init__(self, source: Source, combinations: list[_Named], context: Context) -> None:
        self._source, self._combinations, self._context = source, combinations, context
        self._entry = entry = source.typed.entry
        self._numbers: dict[tuple[str, ...], _Numbers] = {}
        self._producers: dict[str, list[str]] = {}
        # The `globbed` of the row that is being filled.
        self._globbed: dict[str, tuple[str, ...]] = {}
        self._at_launch: Sequence[str] = AT_LAUNCH
        self._match_paths = [f"{axis.name}.path" for axis in source.axes if axis.is_glob]
        # The key that is being parsed or filled.
        self._key = ""
        self._argv: list[Template] = []
        self._env: dict[str, Template] = {}
        self._services: list[services.ServiceTemplate] = []
        self._texts: dict[str, list[Template]] = {}
        self._number_texts: dict[str, Template] = {}
        for key in ("uses", "shell" if entry.shell else "command", "env", "inputs", *_TEXTS, *source.typed.numbers):
            if key in ("uses", *source.typed.numbers) or getattr(entry, key):
                try:
                    self._parse(key)
                except (BadTemplate, UserError) as error:
                    context.mistakes.add(("rows", source.number, key), str(error))

    def _parse(self, key: str) -> None:
        entry, names, defined = self._entry, self._source.names, self._context.services
        if key == "uses":
            # After a typo in `uses`, take any service's address, so that a correct one is not reported as well.
            meant = entry.uses if defined.keys() >= {*entry.uses} else (*entry.uses, *defined)
            self._at_launch = [*AT_LAUNCH, *(f"{name}.{part}" for name in meant for part in ("url", "port"))]
            services.check_uses(entry, defined)
            self._services = [
                services.ServiceTemplate(name, defined[name], names, commands.argv) for name in entry.uses
            ]
        elif key in ("command", "shell"):
            self._argv = commands.argv(entry, names, self._at_launch)
        elif key == "env":
            self._env = {name: Template(text, names, self._at_launch) for name, text in self._env_texts(entry).items()}
        elif key == "inputs":
            inputs = entry.inputs if isinstance(entry.inputs, Inputs) else Inputs(paths=entry.inputs)
            if any(not path or "*" in path for path in inputs.paths):
                raise BadTemplate("each of `inputs` must be one file or folder; in place of a glob, name its folder")
            self._texts["inputs"] = [Template(text, names) for text in inputs.paths]
            self._texts["ignore"] = [Template(text, names) for text in inputs.ignore]
        elif key in entries.NUMBERS:
            texts = entries.texts(self._source.typed.numbers[key])
            self._number_texts |= {text: Template(text, names) for text in texts}
        elif key == "scores":
            glob = entry.scores if isinstance(entry.scores, str) else entry.scores.file
            if "{row_dir}" in glob:
                raise BadTemplate("`scores` is looked for under the row's folder already; leave out {row_dir}/")
            self._texts[key] = [Template(glob, names)]
        else:
            given = getattr(entry, key)
            self._texts[key] = [Template(text, names) for text in ([given] if isinstance(given, str) else given)]

    def _env_texts(self, entry: Entry) -> dict[str, str]:
        defined = self._context.services
        has_gpus = bool(entry.resources.gpus) or "gpu" in entry.needs
        has_gpus = has_gpus or any(defined[name].resources.has_gpus for name in entry.uses if name in defined)
        return {
            name: variables.checked_value(name, variables.as_text(value), has_gpus=has_gpus)
            for name, value in entry.env.items()
        }

    def rows(self) -> list[Row]:
        """The entry's rows, up to the first that holds a mistake."""
        rows = []
        for row_id, own, values in self._combinations:
            try:
                try:
                    rows.append(self._row(row_id, own, {**values, "row_id": row_id}))
                except KeyError as error:
                    raise axes.lacking(error.args[0], self._source.axes, own) from None
            except (BadTemplate, UserError) as error:
                if self._context.has_all_ids or not isinstance(error, NoSuchRow):
                    self._context.mistakes.add(("rows", self._source.number, self._key), str(error))
                break
        return rows

    def _filled(self, key: str, values: Mapping[str, str]) -> list[str]:
        if key not in self._texts:
            return []
        self._key = key
        return [each.fill(values) for each in self._texts[key]]

    def _row(self, row_id: str, own: dict[str, str], values: Mapping[str, str]) -> Row:
        context, row_ids = self._context, self._context.row_ids
        entry, resources, more_mem_mb = self._numbers_for(values)
        named = (producer for text in self._filled("depends_on", values) for producer in self._producers_named(text))
        producers = list(dict.fromkeys(named)) if entry.depends_on else []
        after = [each for text in self._filled("after", values) for each in self._producers_named(text)]
        self._globbed = {}
        provider = "".join(self._filled("provider", values))
        if provider and provider not in context.providers:
            raise BadTemplate(
                f"provider `{provider}` is not defined; add it, with its `targets`, to `providers` "
                f"in the manifest or the config ({suggest(provider, context.providers)})"
            )
        self._key = "uses"
        served = tuple([each.fill(values, row_ids, producers) for each in self._services])
        if served:
            services.require_memory(served, resources.mem_mb if resources else 0)
        self._key = "shell" if entry.shell else "command"
        argv = tuple([word.fill(values, row_ids, producers, self._gather) for word in self._argv])
        self._key = "env"
        env = {name: text.fill(values, row_ids, producers, self._gather) for name, text in self._env.items()}
        if env:
            variables.refuse_secrets(env, entry.secrets + (context.providers[provider].env if provider else ()))
        needs = self._filled("needs", values)
        if "gpu" not in entry.needs and (entry.resources.gpus or any(each.resources.gpus for each in served)):
            needs.append("gpu")
        scores = "".join(self._filled("scores", values))
        if after or self._globbed:
            must_pass = set(producers)
            after = [each for each in dict.fromkeys(chain(after, *self._globbed.values())) if each not in must_pass]
        row = Row(
            id=row_id,
            argv=argv,
            env=env,
            axes=own,
            matched=tuple([values[name] for name in self._match_paths]) if self._match_paths else (),
            depends_on=(*producers, *after),
            after=tuple(after),
            globbed=self._globbed,
            reads=tuple(self._filled("inputs", values)),
            ignored_inputs=tuple(self._filled("ignore", values)),
            needs=tuple(needs),
            services=served,
            scene="".join(self._filled("scene", values)),
            scores=scores,
            score_mapping=None if isinstance(entry.scores, str) else replace(entry.scores, file=scores),
            resources=resources,
            more_mem_mb=more_mem_mb,
            retries=cast(dict[str, int], entry.retries),
            states_cpus=self._source.typed.states_cpus,
            timeout_s=entry.timeout_s,
            expected_s=entry.expected_s,
            provider=context.providers.get(provider),
            secrets=entry.secrets,
            concurrency_group="".join(self._filled("concurrency_group", values)),
            optional=entry.optional,
        )
        if row.globbed:
            self._key = "shell" if entry.shell else "command"
            gathering.check(row)
        return row

    def _gather(self, glob: str, is_certain: bool) -> bool:
        try:
            found = self._producers_named(glob.removeprefix("@"))
        except NoSuchRow:
            if is_certain:
                raise
            return False
        if found or is_certain:
            self._globbed[glob] = tuple(found)
        return glob in self._globbed

    def _numbers_for(self, values: Mapping[str, str]) -> _Numbers:
        entry, written = self._entry, self._source.typed.numbers
        self._key = next(iter(written), "")
        filled = tuple([each.fill(values) for each in self._number_texts.values()])
        if filled not in self._numbers:
            texts = dict(zip(self._number_texts, filled, strict=True))
            for self._key, value in written.items():
                if empty := [text for text in entries.texts(value) if "{" in text and texts[text] in NOTHING]:
                    raise BadTemplate(f"`{self._key}`: {empty[0]} is empty for row {values['row_id']}; give a number")
                given = entries.convert({self._key: entries.map_texts(value, texts.__getitem__)})
                entry = replace(entry, **{self._key: getattr(given, self._key)})
            if "resources" in written:
                # These checks depend on the GPUs and the nodes.
                self._env_texts(entry)
                services.check_uses(entry, self._context.services)
            first = entry.resources.first
            if "gpu" in entry.needs and not entry.resources.gpus:
                first = replace(first, gpus=1)
            resources = None if first == SMALLEST else first
            self._numbers[filled] = _Numbers(entry, resources, entry.resources.memory_steps[1:])
        return self._numbers[filled]

    def _producers_named(self, text: str) -> list[str]:
        """The rows that an ID or a pattern names. A pattern never matches the rows of its own entry."""
        if text not in self._producers:
            context, name = self._context, "*".join(map(folder_name, text.split("*")))
            if "*" in name:
                matches = context.index.matching(name)
                found = [each for each in matches if context.row_ids[each][0] != self._source.number]
            else:
                found = [name] if name in context.row_ids else []
            if not found and not ("*" in name and context.awaits_rows):
                raise NoSuchRow(graph.missing(text if "*" in name else name, context.row_ids))
            self._producers[text] = found
        return self._producers[text]
