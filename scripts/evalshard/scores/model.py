"""The input and the output of a format's reader."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import IO, Any

from msgspec import Struct

from evalshard.manifest.score_mapping import Better as Better
from evalshard.manifest.table import Merge
from evalshard.support.documents import unique_keys
from evalshard.support.errors import UserError

MAX_BYTES = 1 << 30
HEAD_BYTES = 1 << 16
_NUMBER = re.compile(r"\s*([+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?)\s*%?\s*", re.I | re.ASCII)
_UNMEASURED = re.compile(r"n/a|\.?nan|-?\.?inf(inity)?", re.I)


class Unreadable(UserError):
    """A result file is missing, damaged or holds no scores."""


class Unfinished(Unreadable):
    """The harness reports that it did not finish, so its numbers do not count."""


class Score(Struct, frozen=True, kw_only=True, gc=False):
    """One number, under the harness's own names. None is unknown, never zero; `value` can be NaN or infinite."""

    task: str
    metric: str
    value: float
    stderr: float | None = None
    # `n` samples were scored. `planned` is the task's size, or the number that the harness set out to score.
    n: int | None = None
    planned: int | None = None
    # The row ran a chosen part of its task, and `planned` counts the whole task.
    is_part: bool = False
    # As stated by the harness. If None, the metric's name decides.
    merge: Merge | None = None
    better: Better | None = None
    # The lowest and highest value that the metric can take, such as (0, 100) for a percentage. None if not stated.
    range: tuple[float, float] | None = None
    # The value is the share of `n` samples that succeeded, on the scale of `range`, which is then always set.
    is_rate: bool = False
    # The score summarises other tasks in the same file.
    group: bool = False
    # Each sample's value by its ID, where they were asked for and the harness kept them.
    # The values are on the scale of `value`.
    samples: dict[str, float] | None = None


class FileScores(Struct, frozen=True, kw_only=True):
    """What one file holds."""

    scores: list[Score]
    # These tell apart two files that score the same task.
    model: str = ""
    arguments: str = ""
    # `unfinished` says why the harness did not finish. A later try at the same evaluation has the same `retry_key`.
    unfinished: str = ""
    retry_key: str = ""
    # The file is plain JSON that holds more than numbers, so it may be settings rather than scores.
    has_other_content: bool = False
    # The keys whose values were not read as scores, and those of them that are lists with results in them.
    left_out: list[str] = []
    unread_lists: list[str] = []
    # The harness whose file this is, if one was recognised.
    harness: str = ""


class ResultFile:
    """A file that may hold scores.

    `others` names the files in `folder` that a reader may also open, and `read_with` those that are being read too.
    """

    def __init__(
        self,
        folder: str,
        name: str,
        others: Collection[str] = (),
        samples: bool = False,
        read_with: Collection[str] = (),
    ) -> None:
        self.folder, self.name, self.others, self.wants_samples = folder, name, others, samples
        self.read_with, self.path = read_with, f"{folder}/{name}"
        with self.open() as file:
            self.head = file.read(HEAD_BYTES)
            self.size = len(self.head) if len(self.head) < HEAD_BYTES else os.fstat(file.fileno()).st_size
        # The first byte after white space and any UTF-8 or UTF-16 byte order mark.
        self.first = self.head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1]

    def open(self, name: str = "") -> IO[bytes]:
        return os.fdopen(os.open(f"{self.folder}/{name or self.name}", os.O_RDONLY | os.O_NOFOLLOW), "rb", HEAD_BYTES)

    def content(self) -> bytes:
        if self.size < HEAD_BYTES:
            return self.head
        require_small(self.size)
        with self.open() as file:
            return file.read()

    @property
    def document(self) -> dict[str, Any]:
        """The JSON object that the file holds; empty if it holds something else."""
        return self.json if self.first == b"{" else {}

    @cached_property
    def json(self) -> Any:
        # Refuse duplicate keys, since either value might be the score. Large files come from harnesses, and skip this
        # check.
        pairs = unique_keys if self.size < HEAD_BYTES else None
        return json.loads(self.content(), object_pairs_hook=pairs)


def require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"larger than {MAX_BYTES >> 30} GiB")


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def value_of(value: Any) -> float:
    """Convert to a float.

    What a harness writes for a metric that it could not compute, such as null or "N/A", gives NaN.
    """
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number_in(value: object) -> float | None:
    """The number that a value is or spells, else None. "85%" gives 85, and "N/A" gives NaN."""
    if not isinstance(value, str):
        return value_of(value) if is_number(value) else None
    if found := _NUMBER.fullmatch(value):
        return float(found[1])
    return value_of(value.replace(".", "")) if _UNMEASURED.fullmatch(value) else None


def error_of_mean(values: Collection[float]) -> float | None:
    n = len(values)
    if n < 2:
        return None
    mean = sum(values) / n
    return error_of(math.sqrt(sum((value - mean) * (value - mean) for value in values) / (n - 1) / n))


def error_of_share(part: float, n: int) -> float | None:
    return math.sqrt(part / n * (1 - part / n) / (n - 1)) if n > 1 else None


def error_of(value: object) -> float | None:
    number = value_of(value)
    return number if 0 <= number < math.inf else None


def count_of(value: object) -> int | None:
    number = value_of(value)
    return int(number) if 0 <= number < 1 << 53 and number.is_integer() else None


def direction(higher_is_better: object) -> Better | None:
    if not isinstance(higher_is_better, bool):
        return None
    return "higher" if higher_is_better else "lower"


def numbered(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Key samples by their ID and its occurrence, so that samples which share an ID stay apart."""
    seen: Counter[str] = Counter()
    samples = {}
    for key, value in pairs:
        samples[f"{key}\0{seen[key]}"] = value
        seen[key] += 1
    return samples
