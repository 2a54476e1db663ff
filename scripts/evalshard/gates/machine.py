"""A rented machine's settings, completed from its preset and from this checkout."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from evalshard.gates.settings import Machine
from evalshard.support import git
from evalshard.support.errors import UserError, plain

PRESETS = {
    "plain": {"disk": "~/evalshard", "python": "/usr/bin/python3", "shutdown_command": "shutdown -h now"},
    "autodl": {
        "disk": "/root/autodl-tmp",
        "python": "/root/miniconda3/bin/python",
        "shutdown_command": "/usr/bin/shutdown",
    },
}
_FORMS = {
    "host": (r"([\w.][\w.-]*@)?\w[\w.-]*", "USER@HOST, with the port in --port"),
    "name": (r"\w[\w.-]*", "letters, digits or -_."),
    # rsync and sftp would expand wildcards even in quotes.
    "disk": (r"(~(?=/|$)|/)[^*?\[\]\\]*", "a path that starts with / or ~/ and has none of *?[]\\"),
    "python": (r"~?/.+", "a full path, because a detached shell may have another PATH"),
    "branch": (r"[^-].*", "a branch"),
    "origin": (r"[^-].*", "a repository"),
}


@dataclass(frozen=True)
class Target:
    machine: Machine
    # The project's path inside the repository: empty, or ending in a slash.
    prefix: str

    @property
    def checkout(self) -> str:
        return f"{self.machine.disk.rstrip('/')}/{self.machine.name}"

    @property
    def project(self) -> str:
        return f"{self.checkout}/{self.prefix}".rstrip("/")

    @property
    def ops(self) -> str:
        """The folder for logs and scripts. It is outside the checkout, so that git sees no change."""
        return f"{self.checkout}-ops"

    @property
    def is_here(self) -> bool:
        return Path(self.project).expanduser().resolve() == Path.cwd().resolve()


def _git(*arguments: str) -> str:
    return git.ask(Path(), *arguments) or ""


def has_unpushed_work() -> bool:
    return bool(_git("status", "--porcelain") or _git("rev-list", "-1", "HEAD", "--not", "--remotes"))


def _as_ssh_address(origin: str) -> str:
    """Turn an HTTP address into an SSH one.

    A deploy key works only over SSH, and an HTTP address may hold a token, which must not be printed.
    """
    if not origin.startswith(("https://", "http://")):
        return origin
    address = urlsplit(origin)
    return f"git@{address.hostname}:{address.path.lstrip('/')}"


def split(text: str, key: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"the machine's `{key}`: {str(error).lower()} in {text}") from None


def complete(machine: Machine) -> Target:
    origin = machine.origin or _as_ssh_address(_git("remote", "get-url", "origin"))
    if re.search(r"://[^/]*:[^/]*@|^https?://[^/]*@", origin):
        raise UserError("the origin's address holds a credential; give its SSH address, for the deploy key")
    requirements = Path("requirements.txt").exists()
    defaults = PRESETS[machine.preset] | {
        "origin": origin,
        "branch": _git("branch", "--show-current"),
        "name": re.split("[/:]", origin.rstrip("/"))[-1].removesuffix(".git"),
        "install": "-r requirements.txt" if requirements else "-e ." if Path("pyproject.toml").exists() else "",
    }
    machine = msgspec.structs.replace(
        machine, **{key: getattr(machine, key) or value for key, value in defaults.items()}
    )
    for key in ("origin", "branch"):
        if not getattr(machine, key):
            raise UserError(
                f"this checkout has no {key}; push it to a repository that the machine can reach, or give --{key}"
            )
    for key, value in msgspec.structs.asdict(machine).items():
        form, words = _FORMS.get(key, (".*", "text on one line"))
        if isinstance(value, str) and value and not (re.fullmatch(form, value) and plain(value) == value):
            raise UserError(f"the machine's `{key}` cannot be {value!r}; give {words}")
    return Target(machine, _git("rev-parse", "--show-prefix"))
