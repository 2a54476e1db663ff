"""What can be seen of a running job whose files are not in the run folder. worker/glimpse.py makes it."""

import zlib

import msgspec
from msgspec import Struct

from evalshard.support.errors import UserError


class LogPiece(Struct, frozen=True):
    # Where in the log `data` starts.
    start: int = 0
    data: bytes = b""
    # When the log was last written, in Unix seconds; 0 if there is no log.
    written_at: float = 0

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def cut(self, start: int, most: int) -> "LogPiece":
        """Up to `most` bytes from `start` on, as far as this piece has them. A negative `start` counts from the end."""
        start = max(self.start, self.end + start if start < 0 else start)
        return LogPiece(start, self.data[start - self.start :][: most if most >= 0 else None], self.written_at)


class Glimpse(Struct, frozen=True):
    """A running job's journal and the ends of its logs. It shows progress, and is never used for verification."""

    # The attempt's folder, if this machine has it mounted. The other fields are then empty.
    folder: str = ""
    journal: str = ""
    # By row ID and then by file name, the ends of the logs.
    logs: dict[str, dict[str, LogPiece]] = {}
    # By file name, the ends of the logs of its services and sidecars.
    service_logs: dict[str, LogPiece] = {}


def decode(data: bytes, *, compressed: bool) -> Glimpse:
    try:
        sent = msgspec.json.decode(zlib.decompress(data) if compressed else data, type=Glimpse)
    except (zlib.error, msgspec.DecodeError, UnicodeError) as error:
        raise UserError(f"a job's note of its progress cannot be read: {error}") from None
    return Glimpse(journal=sent.journal, logs=sent.logs, service_logs=sent.service_logs)
