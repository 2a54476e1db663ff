"""Makes a row's Python import the snapshot, whichever way its environment leads to the live code, and label containers.

Python loads this at start-up, after the .pth files of editable installs. Live code that cannot be redirected, and that
has changed since the freeze, is noted in the attempt's journal. This runs in the user's interpreter, so it imports
nothing of evalshard and keeps to Python 3.6.
"""

import _thread
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))


def _within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


class FrozenImports:
    def __init__(self, live: str, frozen: str, run_folder: str, journal: str, recorded_at: str) -> None:
        self.live, self.journal, self.recorded_at = live, journal, float(recorded_at)
        self.frozen, self.run_folder = os.path.realpath(frozen), os.path.realpath(run_folder)
        self.row_id = os.environ.get("EVALSHARD_ROW_ID", "")
        self.start_path = set(sys.path)
        # The top-level modules that are the user's own code, but are not in the snapshot.
        self.unfrozen: set[str] = set()
        self.noted: set[str] = set()
        self._real_folders: dict[str, str] = {}
        self._busy: set[tuple[int, str]] = set()

    def real(self, path: str) -> str:
        folder, name = os.path.split(os.path.abspath(path))
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def frozen_copy(self, real: str) -> str:
        """The path in the snapshot; empty if there is none, or only a link back to the live one."""
        if not _within(real, self.live) or _within(real, self.frozen):
            return ""
        copy = self.frozen + real[len(self.live) :]
        return copy if os.path.exists(copy) and _within(os.path.realpath(copy), self.frozen) else ""

    def folder(self, path: str) -> str:
        return self.frozen_copy(os.path.realpath(path)) or path

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """Ask the other finders, and exchange a live file that they find for its frozen copy."""
        key = (_thread.get_ident(), name)
        if key in self._busy:  # Another finder is asking all the others too.
            return None
        self._busy.add(key)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec:
                    return self.redirect(spec, finder) if spec.has_location else spec
            return None
        finally:
            self._busy.discard(key)

    def redirect(self, spec: ModuleSpec, finder: object) -> "ModuleSpec | None":
        origin = str(spec.origin)
        real = os.path.realpath(origin) if os.path.islink(origin) else self.real(origin)
        if "-packages/" in real or _within(real, _STANDARD_LIBRARY):
            return spec
        copy = self.frozen_copy(real)
        if not copy:
            self.check_unfrozen(spec, real, finder)
            return spec
        from importlib.util import spec_from_file_location

        # Keep the loader of a tool that rewrites modules, as pytest does.
        loader = None if hasattr(spec.loader, "path") else spec.loader
        folders = spec.submodule_search_locations and [os.path.dirname(copy), *spec.submodule_search_locations[1:]]
        return spec_from_file_location(spec.name, copy, loader=loader, submodule_search_locations=folders)

    def check_unfrozen(self, spec: ModuleSpec, real: str, finder: object) -> None:
        if _within(real, self.run_folder):
            return
        if "." not in spec.name:
            entry = os.path.dirname(str(spec.origin))
            entry = os.path.dirname(entry) if spec.submodule_search_locations else entry
            # A folder that the program itself adds to the path is most often a cache of generated code.
            if finder is not PathFinder or entry in self.start_path or _within(os.path.realpath(entry), self.frozen):
                self.unfrozen.add(spec.name)
        is_unfrozen = spec.name.partition(".")[0] in self.unfrozen and os.path.isfile(real)
        if is_unfrozen and os.stat(real).st_mtime > self.recorded_at:
            self.note(real)

    def on_event(self, event: str, arguments: "tuple[Any, ...]") -> None:
        """Note a live file that is read by its absolute path, if it differs from its frozen copy."""
        if event != "open" or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        key = (_thread.get_ident(), "")
        if key in self._busy:
            return
        self._busy.add(key)
        try:
            path = os.fsdecode(arguments[0])
            real = self.real(path) if os.path.isabs(path) and "-packages/" not in path else ""
            copy = "" if real.endswith(".pyc") else self.frozen_copy(real)
            if copy and os.path.isfile(copy):
                with open(real, "rb") as live, open(copy, "rb") as frozen:
                    if live.read() != frozen.read():
                        self.note(real)
        except (OSError, ValueError):
            pass  # The program's own call reports this.
        finally:
            self._busy.discard(key)

    def note(self, path: str) -> None:
        import json

        if path not in self.noted:
            self.noted.add(path)
            name = os.fsencode(path).decode("utf-8", "backslashreplace")
            event = {"event": "code_changed", "row_id": self.row_id, "files": [name]}
            with open(self.journal, "ab", buffering=0) as journal:
                journal.write(json.dumps(event, separators=(",", ":")).encode() + b"\n")


class LabelledContainers:
    """Has Docker's SDK label its containers, so that they end with the row. worker/daemon_guard.py explains how."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> None:
        # The SDK imports this module just after its client for the API.
        if name == "docker.client" and "docker.api.container" in sys.modules:
            self.patch(sys.modules["docker.api.container"].ContainerApiMixin)

    def patch(self, mixin: "Any") -> None:
        original = mixin.create_container_from_config

        def create(client: "Any", config: "Any", *more: "Any", **named: "Any") -> "Any":
            import json
            import subprocess

            socket = getattr(getattr(client, "_custom_adapter", None), "socket_path", "")
            argv = [*json.loads(os.environ["EVALSHARD_CONTAINER_LABELLER"]), socket and "unix://" + socket]
            key, value = subprocess.check_output(argv).decode().strip().split("=")
            config["Labels"] = {**(config.get("Labels") or {}), key: value}
            return original(client, config, *more, **named)

        mixin.create_container_from_config = create


def start() -> None:
    own_folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != own_folder]
    if "EVALSHARD_CODE" in os.environ:
        imports = FrozenImports(*os.environ["EVALSHARD_CODE"].split("\n"))
        sys.path[:] = map(imports.folder, sys.path)
        sys.meta_path.insert(0, imports)
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(imports.on_event)
    if "EVALSHARD_CONTAINER_LABELLER" in os.environ:
        sys.meta_path.insert(0, LabelledContainers())
    # Load the sitecustomize module that this one hides, if there is one.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    start()
