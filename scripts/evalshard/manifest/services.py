"""A manifest's `services`: checks them, and fills them in for each row that uses one."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from evalshard.manifest import variables
from evalshard.manifest.forms import Entry, Resources, ServiceEntry, ServiceNumbers
from evalshard.manifest.rows import Service
from evalshard.manifest.template import BadTemplate, Template
from evalshard.support import documents
from evalshard.support.errors import UserError, suggest
from evalshard.worker import slots

_ADDRESS = re.compile(r"(?<![{$])\{([\w-]+)\.(?:url|port)\}")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,62}")
# The `max_rows` of a server that is already running, unless given: the most that the key allows.
_URL_ROWS = 1024
MAX_PER_ROW = 32
_AT_LAUNCH = ("port",)
# Turns the `command` or `shell` of an entry into templates, given the names of its two kinds of placeholders.
Argv = Callable[[ServiceEntry, list[str], Sequence[str]], list[Template]]


def checked(raw: Any, path: Path) -> Any:
    """Return the manifest's `services` ready to convert. Raises for what that would explain badly."""
    if not isinstance(raw, dict):
        return raw
    found = {}
    for name, item in raw.items():
        if not _NAME.fullmatch(str(name)):
            raise UserError(f"{path}: `{name}` cannot name a service; use a letter, then letters, digits, - or _")
        found[name] = _checked_entry(item, f"{path}: service {name}: ") if isinstance(item, dict) else item
    return found


def _checked_entry(item: dict[str, Any], where: str) -> dict[str, Any]:
    if sum(bool(item.get(key)) for key in ("command", "shell", "url")) != 1:
        raise UserError(f"{where}needs exactly one of `command`, `shell` and `url`")
    if not item.get("url") and not item.get("health_url"):
        raise UserError(
            f'{where}needs a `health_url`, such as "http://127.0.0.1:{{port}}/health" or "tcp://127.0.0.1:{{port}}"'
        )
    for key in ("resources", "cpus", "max_copies") if item.get("url") else ():
        if key in item:
            raise UserError(f"{where}one with a `url` is already running, so `{key}` would do nothing; remove it")
    words = [item.get(key) for key in ("url", "health_url", "max_rows", "max_copies", "timeout_s", "cpus")]
    words += item["command"] if isinstance(item.get("command"), list) else []
    for key in ("env", "resources"):
        words += item[key].values() if isinstance(item.get(key), dict) else []
    for word in words:
        if isinstance(word, dict):
            raise UserError(f"{where}YAML reads a bare {{{next(iter(word), '')}}} as a mapping; put it in quotes")
    item = {"max_rows": _URL_ROWS} | item if item.get("url") else item
    return item | {key: [item[key]] for key in ("secrets", "inputs") if item.get(key) and isinstance(item[key], str)}


def check_uses(entry: Entry, defined: Mapping[str, ServiceEntry]) -> None:
    """Check the entry's `uses`, and the placeholders through which its rows reach those services."""
    used = entry.uses
    if len(used) > MAX_PER_ROW:
        raise BadTemplate(f"`uses` names more than {MAX_PER_ROW} services; start the others from one of them")
    for name in used:
        if name not in defined:
            hint = suggest(name, defined) if defined else "add it to `services`"
            raise BadTemplate(f"`uses` names `{name}`, which is no service; {hint}")
        if used.count(name) > 1:
            raise BadTemplate(f"`uses` names `{name}` twice; remove one")
        if entry.resources.nodes > 1 and not defined[name].url:
            raise BadTemplate(f"service {name} would run on one node, so a row of several cannot use it; give a `url`")
    for match in _ADDRESS.finditer(f"{entry.command} {entry.shell} {entry.env}") if defined else ():
        if match[1] not in used and match[1] not in entry.matrix:
            hint = f"add `uses: [{match[1]}]`" if match[1] in defined else suggest(match[1], defined)
            raise BadTemplate(f"{match[0]} names no service that the row uses; {hint}")


class ServiceTemplate:
    """One service, ready to be filled in for the rows of one entry."""

    def __init__(self, name: str, entry: ServiceEntry, names: list[str], argv: Argv) -> None:
        self._name, self._entry = name, entry
        with self._named():
            self._parse(entry, names, argv)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except BadTemplate as error:
            raise BadTemplate(f"service {self._name}: {error}") from None

    def _parse(self, entry: ServiceEntry, names: list[str], argv: Argv) -> None:
        # Rows for which the service comes out the same get the same object, and it is checked only once.
        self._filled: dict[object, Service] = {}
        at_launch, size = () if entry.url else _AT_LAUNCH, entry.resources
        self._numbers = {
            key: Template(str(value), names)
            for key, value in {
                "cpus": size.cpus,
                "gpus": size.gpus,
                "mem_mb": size.mem_mb,
                "threads": entry.cpus,
                "timeout_s": entry.timeout_s,
                "max_rows": entry.max_rows,
                "max_copies": entry.max_copies,
            }.items()
            if value is not None
        }
        variables.refuse_secrets(entry.env, entry.secrets)
        has_gpus = size.has_gpus
        self._env = {
            key: Template(variables.checked_value(key, variables.as_text(value), has_gpus=has_gpus), names, at_launch)
            for key, value in sorted(entry.env.items())
        }
        self._argv = [] if entry.url else argv(entry, names, at_launch)
        self._url, self._health_url = Template(entry.url, names), Template(entry.health_url, names, at_launch)
        if any(not path or "*" in path for path in entry.inputs):
            raise BadTemplate("each of `inputs` must be one file or folder; in place of a glob, name its folder")
        self._reads = [Template(path, names) for path in entry.inputs]

    def fill(self, values: Mapping[str, str], row_ids: Collection[str], producers: list[str]) -> Service:
        """Each row whose output the service reads is appended to `producers`."""
        with self._named():
            return self._fill(values, row_ids, producers)

    def _fill(self, values: Mapping[str, str], row_ids: Collection[str], producers: list[str]) -> Service:
        argv = tuple([word.fill(values, row_ids, producers) for word in self._argv])
        env = tuple([(key, text.fill(values, row_ids, producers)) for key, text in self._env.items()])
        url, health_url = self._url.fill(values), self._health_url.fill(values)
        reads = tuple([path.fill(values) for path in self._reads])
        numbers = {key: text.fill(values) for key, text in self._numbers.items()}
        key = (argv, env, url, health_url, reads, *numbers.values())
        if key not in self._filled:
            given = documents.convert(numbers, ServiceNumbers, f"service {self._name}")
            self._filled[key] = service = Service(
                name=self._name,
                argv=argv,
                url=url,
                health_url=health_url,
                health_status=self._entry.health_status,
                env=env,
                reads=reads,
                timeout_s=given.timeout_s,
                silence_s=self._entry.silence_s,
                threads=given.threads or given.cpus or 0,
                resources=Resources(cpus=given.cpus or 1, gpus=given.gpus, mem_mb=given.mem_mb),
                max_rows=given.max_rows,
                max_copies=given.max_copies or 0,
                secrets=self._entry.secrets,
            )
            _check_addresses(service)
        return self._filled[key]


def require_memory(served: Sequence[Service], row_mem_mb: int) -> None:
    """Refuse a job whose memory would leave out a service's, since it asks for the sum of what is stated."""
    unstated = [each.name for each in served if not each.url and not each.resources.mem_mb]
    if unstated and (row_mem_mb or any(each.resources.mem_mb for each in served)):
        raise BadTemplate(
            f"service {unstated[0]} needs `mem_mb` in its `resources`, because the row or another of its services "
            "states one, and their job gets only the sum"
        )


def _check_addresses(service: Service) -> None:
    port = slots.slot(slots.PORT)
    if service.url:
        _check_url("url", service.url, ())
    if service.health_url:
        _check_url("health_url", service.health_url.replace(port, "1"), ("http", "https", "tcp"))
    is_told = any(slots.PORT in slots.names(text) for text in service.texts)
    if is_told != (port in service.health_url):
        has, lacks = ("command or `env`", "`health_url`")[:: 1 if is_told else -1]
        raise BadTemplate(f"its {has} has {{port}}, but its {lacks} does not; write it in both")


def _check_url(key: str, text: str, schemes: Sequence[str]) -> None:
    try:
        parts = urlsplit(text)
        has_port = bool(parts.port) or parts.scheme != "tcp"
        fits = parts.hostname and has_port and (parts.scheme in schemes or (parts.scheme and not schemes))
    except ValueError:
        fits = False
    if not fits or re.search(r"[\0-\x20]", text):
        raise BadTemplate(f"`{key}` must be an address such as http://HOST:PORT/PATH or tcp://HOST:PORT")
    if parts.password:
        raise BadTemplate(f"`{key}` holds a password, which the run would store; pass it through `secrets`")
