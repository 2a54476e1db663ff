"""An S3 server process (moto) for the length of a `with` block."""

import contextlib
import os
import socket
import subprocess

import boto3

from project import BIN, wait_until

BUCKET = "evals"
# Complete, so that no client looks for the user's own credentials or for a cloud's metadata address.
ENVIRON = {
    "AWS_ACCESS_KEY_ID": "key-id-of-the-test",
    "AWS_SECRET_ACCESS_KEY": "secret-key-of-the-test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def isolate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in ENVIRON.items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def s3_server(host="127.0.0.1"):
    """Gives a client of the server, which has one empty bucket. Call `isolate` first."""
    with socket.create_server((host, 0)) as reserved:
        port = reserved.getsockname()[1]

    def listens():
        assert server.poll() is None, "the S3 server ended"
        with socket.socket() as caller:
            return caller.connect_ex((host, port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([BIN / "moto_server", "-H", host, "-p", str(port)], **quiet) as server:
        try:
            wait_until(listens, "the S3 server")
            client = boto3.Session().client("s3", endpoint_url=f"http://{host}:{port}")
            client.create_bucket(Bucket=BUCKET)
            yield client
        finally:
            server.kill()
