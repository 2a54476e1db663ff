from types import SimpleNamespace

import pytest

from evalshard.backends import glimpse
from evalshard.live.rows import LiveRows
from evalshard.state.journal import Journal
from evalshard.worker import evidence
from evalshard.worker.glimpse import Glimpses


@pytest.mark.parametrize("is_mounted", [False, True])
def test_a_services_log_is_read_from_a_running_job_before_any_row_starts(tmp_path, is_mounted):
    (tmp_path / evidence.service_log("llm", False)).write_text("loading\n")
    sent = glimpse.decode(evidence.line(Glimpses(str(tmp_path)).take()), compressed=False)
    seen = glimpse.Glimpse(folder=str(tmp_path)) if is_mounted else sent
    logs = LiveRows.remote_service_logs(SimpleNamespace(is_remote=bool, _glimpse=lambda _: seen), "attempt")
    assert {name: piece.data for name, piece in logs.items()} == {"service-llm.log": b"loading\n"}


def test_a_glimpse_shows_a_loading_service_and_no_try_that_was_thrown_away(tmp_path):
    events = [{"event": "started", "row_id": "a"}, {"event": evidence.DISCARDED, "row_id": "a"}]
    events.append({"event": evidence.SERVICE_LOST, "service": "llm"})
    (tmp_path / evidence.JOURNAL).write_bytes(b"".join(evidence.line(each | {"at": "now"}) for each in events))
    journal = Journal(tmp_path).take(Glimpses(str(tmp_path)).take()["journal"].encode())
    assert (journal.running, journal.services["llm"].loads) == ({}, [("now", "")])
