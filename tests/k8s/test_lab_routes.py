import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytestmark = pytest.mark.kubernetes


def test_a_providers_rows_wait_until_a_pod_has_reached_it(remote, site):
    callers, statuses = [], [503, 401]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            callers.append(self.client_address[0])
            self.send_error(statuses.pop(0))

    remote.manifest(
        remote.traced("a", provider="acme"), providers={"acme": {"targets": ["kubernetes"], "env": ["URL"]}}
    )
    with HTTPServer((site.host_ip, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote.env["URL"] = f"http://{site.host_ip}:{server.server_port}/v1"
        remote.run(code=1)
        assert (remote.starts(), remote.result("a")["outcome"]) == ({}, "blocked")
        remote.run()
        server.shutdown()
    assert (remote.starts(), len(callers)) == ({"a": 1}, 2)
    assert site.host_ip not in callers
