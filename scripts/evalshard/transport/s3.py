"""A store in an S3 bucket. A task has neither a client nor credentials, only a presigned URL for each object."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalshard.backends.base import Unreachable
from evalshard.errors import Refusal
from evalshard.transport.base import Transport, receive
from evalshard.transport.bundles import Bundle
from evalshard.worker import store

# The longest life that S3 gives a presigned URL.
EXPIRES_S = 7 * 86400


class S3Transport(Transport):
    def __init__(self, url: str, endpoint: str = "", task_endpoint: str = "") -> None:
        """`url` is s3://BUCKET/PREFIX. Credentials and the region come from where boto3 looks for them."""
        super().__init__()
        if not find_spec("boto3"):
            raise Refusal("storage in S3 needs boto3; install evalshard with its `s3` extra")
        self.bucket, _, self.prefix = url.removeprefix("s3://").partition("/")
        self._endpoint, self._task_endpoint = endpoint, task_endpoint

    @staticmethod
    def _new_client(endpoint: str) -> Any:
        import boto3
        from botocore.config import Config

        settings = Config(signature_version="s3v4", connect_timeout=5, read_timeout=60, retries={"max_attempts": 1})
        return boto3.Session().client("s3", endpoint_url=endpoint or None, config=settings)

    @cached_property
    def _client(self) -> Any:
        return self._new_client(self._endpoint)

    @cached_property
    def _signer(self) -> Any:
        """The host is part of what is signed."""
        return self._new_client(self._task_endpoint) if self._task_endpoint else self._client

    def _key(self, name: str) -> str:
        return f"{self.prefix.strip('/')}/{name}".lstrip("/")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error, S3UploadFailedError
        from botocore import exceptions

        try:
            try:
                yield
            except S3UploadFailedError as error:
                raise error.__context__ or error from None
        except exceptions.ClientError as error:
            status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
            passing = status >= 500 or status == 429 or code == "RequestTimeout"
            raise (Unreachable if passing else Refusal)(f"S3: {error}") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, Boto3Error) as error:
            raise Unreachable(f"S3 does not answer: {type(error).__name__}") from None
        except exceptions.BotoCoreError as error:
            raise Refusal(f"S3: {error}") from None

    def _exists(self, name: str) -> bool:
        with self._talking():
            try:
                self._client.head_object(Bucket=self.bucket, Key=self._key(name))
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return False
                raise
        return True

    def missing(self, keys: Sequence[str]) -> Collection[str]:
        return [key for key in keys if not self._exists(f"{store.STAGED}/{key}/{store.ARCHIVE_MARKER}")]

    def put(self, bundle: Bundle) -> None:
        with tempfile.TemporaryDirectory() as folder:
            bundle.write_archive(Path(folder))
            for name in (store.ARCHIVE, store.ARCHIVE_MARKER):
                key = self._key(f"{store.STAGED}/{bundle.key}/{name}")
                with self._talking():
                    self._client.upload_file(f"{folder}/{name}", self.bucket, key)

    def reserve(self, prefix: str) -> None:
        """A bucket has no folders to make."""

    def has_output(self, prefix: str) -> bool:
        return self._exists(f"{prefix}/{store.OUTPUT}")

    def download(self, prefix: str, folder: Path) -> None:
        if self.has_output(prefix):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as archive:
                with self._talking():
                    self._client.download_fileobj(self.bucket, self._key(f"{prefix}/{store.OUTPUT}"), archive)
                archive.seek(0)
                receive(archive, folder)

    def _signed(self, action: str, name: str) -> str:
        with self._talking():
            target = {"Bucket": self.bucket, "Key": self._key(name)}
            return str(self._signer.generate_presigned_url(action, target, ExpiresIn=EXPIRES_S))

    def input_url(self, key: str) -> str:
        return self._signed("get_object", f"{store.STAGED}/{key}/{store.ARCHIVE}")

    def output_url(self, prefix: str) -> str:
        return self._signed("put_object", f"{prefix}/{store.OUTPUT}")
