"""Which environment values are credentials, and how they are kept out of logs."""

from __future__ import annotations

import binascii
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .false_alarms import is_path, is_phrase, is_placeholder, is_word

CREDENTIAL_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH(ORIZATION)?|PAT|KEY)(_?\d+)?$"
    r"|(^|_)(API_?KEY|ACCESS_KEY|SECRET|PASSWORD|(AUTH|ACCESS|API)_?TOKEN)(_|$)|PASSWORD$",
    re.IGNORECASE,
)
SETTING_NAME = re.compile(
    r"(^|_)(MODEL|NAME|REGION|VERSION|FILE|PATH|DIR|SOCK|USER(NAME)?|PROJECT|TIMEOUT|PROFILE)$"
    r"|(^|_)(EOS|BOS|PAD|UNK|SEP|MASK|STOP)_TOKEN$|(^|_)(PUBLIC|GPG|SORT|CACHE|METRIC|INPUT|OUTPUT|ANSWER)_KEY$",
    re.IGNORECASE,
)
# These words, anywhere in a name, mark a credential only if the value also looks like a key.
CREDENTIAL_WORD = re.compile(r"(^|_)(TOKENS?|(API_?)?KEYS?|SECRETS|AUTH)(_|$)", re.IGNORECASE)
KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?!.*://)\S{12,}")
SETTING_WORD = re.compile(
    r"(^|_)(MODELS?|DEPLOYMENT|ENGINE|REGION|VERSION|EFFORT|MODE|FORMAT|TYPE)(_|$)", re.IGNORECASE
)
# The password in an address, as of a proxy, a package index or a database.
URL_LOGIN = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2(?:[ \t]+#.*|[ \t]*)$""", re.MULTILINE
)
NUMBER = re.compile(r"-?[\d.]{1,11}")
ENDPOINT_NAME = re.compile(r"(^|_)(URL|URI|ENDPOINT|HOST|BASE)$", re.IGNORECASE)
# A name that only ends in KEY is as often a dictionary's key, as in TEXT_KEY=question.
BARE_KEY = re.compile(
    r"(?!.*(API|ACCESS|SECRET|PRIVATE|AUTH|MASTER|SIGNING|ENCRYPTION))(.*_)?KEY(_?\d+)?", re.IGNORECASE
)
# Masking a shorter value would blank ordinary words and numbers.
SHORTEST_DECLARED, SHORTEST_GUESSED = 4, 8


def credentials(
    environ: Mapping[str, str], declared: Iterable[str] = (), not_secret: Collection[str] = (), folder: str = ""
) -> dict[str, str]:
    """Declared variables, and undeclared ones named like a credential. Settings such as a model name are neither.

    A value that is a path relative to `folder` is no credential.
    """
    declared = set(declared)
    found = {}
    for name, value in environ.items():
        value = value.strip()
        if CREDENTIAL_NAME.search(name):
            secret = len(value) >= (SHORTEST_DECLARED if name in declared else SHORTEST_GUESSED)
            secret = secret and (name in declared or not (BARE_KEY.fullmatch(name) and is_phrase(value)))
        elif CREDENTIAL_WORD.search(name) and KEY_LIKE.fullmatch(value):
            secret = True
        else:
            setting = SETTING_WORD.search(name) or NUMBER.fullmatch(value)
            secret = name in declared and len(value) >= SHORTEST_DECLARED and not setting
        if (
            secret
            and name not in not_secret
            and not is_placeholder(value)
            and not SETTING_NAME.search(name)
            and not is_path(value, folder)
        ):
            found[name] = value
    return found


def passwords(environ: Mapping[str, str]) -> dict[str, str]:
    """Find passwords inside URLs, whatever the variable is called."""
    found = {}
    for name, value in environ.items():
        for number, password in enumerate(filter(KEY_LIKE.fullmatch, URL_LOGIN.findall(value)), 1):
            if not is_placeholder(password):
                found[f"password {number} of {name}"] = password
    return found


def in_dotenv(path: str, shown: str = "") -> dict[str, str]:
    """Find the keys in a key file, which programs may load by themselves. `shown` is its name in messages."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return {}
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        assigned = {name: value for name, _, value in ASSIGNMENT.findall(file.read(1 << 20))}
    folder, file_name = os.path.split(path)
    return {
        f"{name} in {shown or file_name}": value
        for name, value in {**credentials(assigned, folder=folder), **passwords(assigned)}.items()
        # Skip what a shell would fill in, and words such as `dev-secret`.
        if not re.match(r"\$[({]|\$[A-Z_]+$|`", value) and not is_phrase(value)
    }


def is_key_file(name: str) -> bool:
    return name.startswith(".env") or name.endswith(".env")


def key_files_in(folder: str) -> list[str]:
    try:
        return sorted(os.path.join(folder, name) for name in os.listdir(folder) if is_key_file(name))
    except OSError:
        return []


def suspects(environ: Mapping[str, str], key_files: Mapping[str, str], not_secret: Collection[str]) -> dict[str, str]:
    """Find the credentials that `credentials` misses: passwords in URLs, and the values in these files, by name."""
    found = passwords(environ)
    for shown, path in key_files.items():
        found.update(in_dotenv(path, shown))
    return {name: value for name, value in found.items() if not is_exempt(name, not_secret)}


def key_files_of(workdir: str, others: Iterable[str] = ()) -> dict[str, str]:
    """The paths of the key files in a directory and of `others`, by their names relative to it."""
    paths = [*key_files_in(workdir), *(os.path.join(workdir, name) for name in others)]
    return {os.path.relpath(path, workdir): os.path.normpath(path) for path in paths}


def within_reach(
    environ: Mapping[str, str], declared: Iterable[str], key_files: Mapping[str, str], not_secret: Collection[str] = ()
) -> dict[str, str]:
    """Find every credential that a row could read, and that its logs must therefore mask."""
    found = credentials(environ, declared, not_secret)
    others = suspects(environ, key_files, not_secret)
    return {**found, **{name: value for name, value in others.items() if value not in found.values()}}


def of_job(spec: Mapping[str, Any]) -> dict[str, str]:
    """The credentials within reach of this worker's rows."""
    key_files = {**key_files_of(spec["cwd"]), **spec["key_files"]}
    return within_reach(os.environ, spec["secrets"], key_files, spec["not_secret"])


def searchable(found: Mapping[str, str], may_be_endpoints: Collection[str] = ()) -> dict[str, str]:
    """The credentials that no file may hold. The others are only masked in logs.

    Short values and single words would match by chance. Harnesses record a provider's plain endpoint in their results,
    and it grants no access.
    """
    return {
        name: value
        for name, value in found.items()
        if len(value) >= SHORTEST_GUESSED
        and not is_word(value)
        and not (name in may_be_endpoints and ENDPOINT_NAME.search(name) and "@" not in value and "?" not in value)
    }


def variable_of(name: str) -> str:
    """The variable in a credential's name, such as `password 1 of DB_URL in .env`."""
    return name.partition(" in ")[0].rpartition(" ")[2]


def is_exempt(name: str, not_secret: Collection[str]) -> bool:
    return name in not_secret or variable_of(name) in not_secret


def fingerprint(value: str, salt: str) -> str:
    """Sixteen bits of a digest: enough to tell one value from another, and too few to confirm a guess of it."""
    return hashlib.sha256(os.fsencode(salt + value)).hexdigest()[:4]


def endpoints(environ: Mapping[str, str]) -> dict[str, str]:
    """Find the URLs in the environment. They may appear in logs, but are kept out of files that are shared."""
    named = {name: value.strip().rstrip("/") for name, value in environ.items() if ENDPOINT_NAME.search(name)}
    return {name: value for name, value in named.items() if re.match(r"\w+://[^/]", value)}


def spellings(value: str) -> set[bytes]:
    """The value as it is, and escaped for JSON, for a URL and in base64 at each of its three alignments."""
    raw = os.fsencode(value)
    found = {raw, json.dumps(value)[1:-1].encode()}
    for unsafe in (rb"[^\w.~-]", rb"[^\w.~/-]"):
        for case in (b"%%%02X", b"%%%02x"):
            quoted = re.sub(unsafe, lambda match: case % match[0][0], raw)  # noqa: B023
            found |= {quoted, quoted.replace(b"%20", b"+")}
    if len(raw) >= SHORTEST_GUESSED:
        encoded = {binascii.b2a_base64(raw, newline=False)}
        for shift in range(3):
            # Keep only the characters that no neighbouring byte can change.
            text = binascii.b2a_base64(bytes(shift) + raw, newline=False)
            encoded.add(text[(shift * 8 + 5) // 6 : (shift + len(raw)) * 8 // 6])
        found |= encoded | {text.replace(b"+", b"-").replace(b"/", b"_") for text in encoded}
    return found


class Mask:
    """Replaces credentials by their names, also where a value is split between two reads."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        pairs = [(text, f"[masked {name}]".encode()) for name, value in secrets.items() for text in spellings(value)]
        self._pairs = sorted(pairs, key=lambda pair: (-len(pair[0]), pair))

    def whole(self, data: bytes) -> bytes:
        for text, label in self._pairs:
            data = data.replace(text, label)
        return data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Mask a chunk. Returns the part that is safe to write, and a tail that may be the start of a credential."""
        data = self.whole(data)
        cut = len(data)
        for text, _ in self._pairs:
            start = data.find(text[:1], max(0, len(data) - len(text) + 1), cut)
            while start >= 0 and not text.startswith(data[start:]):
                start = data.find(text[:1], start + 1, cut)
            if start >= 0:
                cut = start
        return data[:cut], data[cut:]
