"""Sends a job's finished rows and glimpses to storage while it runs, so that a lost node takes only running rows."""

from __future__ import annotations

import io
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from . import archives, evidence, glimpse, store

LOOK_S = 0.5
# The pause between glimpses of growing logs is this share of the job's age, up to the limit.
GLIMPSE_AGE_FRACTION, RAREST_GLIMPSE_S = 0.01, 5.0
# How long the end of the job waits for a part that is on its way. Its rows are otherwise sent with the rest.
FINISH_S = 2.0


class _Batch(NamedTuple):
    """Lines of the journal, where in it they start, and the rows whose results are among them."""

    offset: int
    lines: bytes
    row_ids: list[str]


class Relay:
    def __init__(
        self,
        spec: dict[str, Any],
        send_part: Callable[[int, Iterable[archives.Item]], None],
        send_glimpse: Callable[[bytes], None],
        most_parts: int,
    ) -> None:
        """With `most_parts`, later batches go into the earlier parts in turn, which are then sent again."""
        self._out, self._rows = spec["out"], len(spec["rows"])
        self._send_part, self._send_glimpse, self._most_parts = send_part, send_glimpse, most_parts
        self._glimpses = glimpse.Glimpses(self._out)
        self._shown: dict[str, Any] = {}
        self._batches: list[_Batch] = []
        self._offset = self._finished = 0
        self._began = self._shown_at = time.monotonic()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> set[str]:
        """Send no more parts. Returns the rows that are in storage."""
        self._ending.set()
        self._thread.join(FINISH_S)
        return {row_id for batch in list(self._batches) for row_id in batch.row_ids}

    def show_end(self) -> None:
        """Replace the last glimpse, if there was one, since it shows rows as running."""
        if self._shown and not self._thread.is_alive():
            self._try(self._show)

    def _loop(self) -> None:
        pause_s = LOOK_S
        while not self._ending.wait(pause_s):
            began = time.monotonic()
            self._try(self._show)
            if self._rows > 1:
                self._try(self._send_batch)
            # Leave most of the time to the rows.
            pause_s = min(60.0, max(LOOK_S, 3 * (time.monotonic() - began)))

    @staticmethod
    def _try(send: Callable[[], None]) -> None:
        from http.client import HTTPException

        try:
            send()
        except (OSError, ValueError, HTTPException):
            return  # It is tried again, and whatever is not in a part goes with the job's last archive.

    def _show(self) -> None:
        taken, now = self._glimpses.take(), time.monotonic()
        is_due = now - self._shown_at >= min(RAREST_GLIMPSE_S, GLIMPSE_AGE_FRACTION * (now - self._began))
        if taken != self._shown and (is_due or taken["journal"] != self._shown.get("journal")):
            self._send_glimpse(glimpse.encode(taken))
            self._shown, self._shown_at = taken, now

    def _send_batch(self) -> None:
        lines = evidence.whole_lines(f"{self._out}/{evidence.JOURNAL}", self._offset)
        batch = _Batch(self._offset, lines, [json.loads(raw)["row_id"] for raw in evidence.result_lines(lines)])
        if not lines or self._finished + len(batch.row_ids) == self._rows:
            return
        number, earlier = len(self._batches), []
        if self._most_parts:
            number %= self._most_parts
            earlier = self._batches[number :: self._most_parts]
        self._send_part(number, self._items([*earlier, batch]))
        self._batches.append(batch)
        self._offset += len(lines)
        self._finished += len(batch.row_ids)

    def _items(self, batches: list[_Batch]) -> Iterator[archives.Item]:
        for offset, lines, row_ids in batches:
            for row_id in row_ids:
                folder = f"{self._out}/rows/{row_id}"
                yield archives.Item(f"rows/{row_id}", denied=archives.denied_by(os.stat(folder).st_mode))
                yield from archives.walk(folder, f"rows/{row_id}/")
            yield archives.Item(f"{store.JOURNAL_PIECES}/{offset}", io.BytesIO(lines), len(lines))
