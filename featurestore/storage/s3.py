"""S3-compatible storage, for the store's files and for sources. Its settings come from AWS's own environment."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from featurestore.errors import StoreError, missing_package

try:
    import boto3
    from botocore import exceptions
    from botocore.config import Config
except ImportError:
    raise missing_package("S3", "boto3") from None

_CONFIG = Config(
    connect_timeout=4, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3}, max_pool_connections=64
)
_KEYS_PER_DELETE = 1_000
_CHECK_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_BUSY = ("SlowDown", "503", "ServiceUnavailable", "RequestLimitExceeded", "TooManyRequests", "InternalError", "500")
_ABANDONED_AFTER = timedelta(days=1)


class Listed(NamedTuple):
    size: int
    etag: str


class Access(NamedTuple):
    """What another library needs to reach the same server as the same user."""

    endpoint: str
    region: str
    key: str
    secret: str
    token: str | None


class Bucket:
    """Objects under `s3://bucket/prefix`, by their paths from there. Threads may share it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._name, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._translating():
            self._session = boto3.Session()
            self._client = self._session.client("s3", config=_CONFIG)

    def access(self) -> Access:
        with self._translating():
            if not (credentials := self._session.get_credentials()):
                raise exceptions.NoCredentialsError
            headers = self._client.head_bucket(Bucket=self._name)["ResponseMetadata"]["HTTPHeaders"]
            region = headers.get("x-amz-bucket-region") or self._client.meta.region_name
            endpoint = self._session.client("s3", region).meta.endpoint_url
            return Access(endpoint, region, *credentials.get_frozen_credentials()[:3])

    def objects(self, start: str, most: int | None = None) -> dict[str, Listed]:
        """Each object whose path starts with `start`."""
        prefix = self._prefix + start
        # A directory bucket lists only by prefixes that end in a slash.
        asked = prefix[: prefix.rfind("/") + 1] if self._name.endswith("--x-s3") else prefix
        limit = {"MaxItems": most, "PageSize": most} if most and asked == prefix else {}
        with self._translating():
            found = self._pages("list_objects_v2", "Contents", Prefix=asked, PaginationConfig=limit)
            return {
                each["Key"].removeprefix(self._prefix): Listed(each["Size"], each["ETag"])
                for each in found
                if each["Key"].startswith(prefix)
            }

    def sizes(self, start: str) -> dict[str, int]:
        """The size of each object whose path starts with `start`."""
        return {path: each.size for path, each in self.objects(start).items()}

    def size(self, path: str) -> int | None:
        """None if there is no such object. A listing tells that from a missing bucket, which HEAD does not."""
        return self.sizes(path).get(path)

    def download_as_listed(self, path: str, etag: str, target: Path) -> bool:
        """False if the object has been replaced or deleted since it was listed with `etag`."""
        with self._translating():
            try:
                body = self._client.get_object(Bucket=self._name, Key=self._prefix + path, IfMatch=etag)["Body"]
            except exceptions.ClientError as error:
                if error.response["Error"].get("Code") not in ("PreconditionFailed", "NoSuchKey"):
                    raise
                return False
            with target.open("wb") as file:
                shutil.copyfileobj(body, file, 2**20)
        return True

    def text(self, path: str) -> str:
        with self._translating():
            return str(self._client.get_object(Bucket=self._name, Key=self._prefix + path)["Body"].read().decode())

    def download(self, path: str, target: Path) -> bool:
        """False if there is no such object, which gc can bring about at any moment."""
        with target.open("wb") as file, self._translating():
            try:
                self._client.download_fileobj(self._name, self._prefix + path, file)
            except exceptions.ClientError as error:
                if error.response["Error"].get("Code") not in ("404", "NoSuchKey"):
                    raise
                self.size(path)  # refuses a missing bucket
                return False
        return True

    def upload(self, source: Path, path: str) -> None:
        """The object appears whole, or not at all."""
        with source.open("rb") as file, self._translating():
            self._client.upload_fileobj(file, self._name, self._prefix + path)

    def touch(self, path: str) -> None:
        with self._translating():
            self._client.put_object(Bucket=self._name, Key=self._prefix + path)

    def delete(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths), _KEYS_PER_DELETE):
            keys = [{"Key": self._prefix + path} for path in paths[start : start + _KEYS_PER_DELETE]]
            with self._translating():
                answer = self._client.delete_objects(Bucket=self._name, Delete={"Objects": keys, "Quiet": True})
                if errors := answer.get("Errors"):
                    raise exceptions.ClientError({"Error": errors[0]}, "DeleteObjects")

    def abandoned_uploads(self, folder: str, *, abort: bool) -> dict[str, int]:
        """By path, the bytes of the uploads under `folder/` that were begun over a day ago, and never finished.

        No listing of objects shows them, yet they are paid for. With `abort`, they are freed.
        """
        found: dict[str, int] = {}
        with self._translating():
            for upload in list(self._pages("list_multipart_uploads", "Uploads", Prefix=f"{self._prefix}{folder}/")):
                if datetime.now(UTC) - upload["Initiated"] > _ABANDONED_AFTER:
                    which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    path = upload["Key"].removeprefix(self._prefix)
                    parts = self._pages("list_parts", "Parts", **which)
                    found[path] = found.get(path, 0) + sum(part["Size"] for part in parts)
                    if abort:
                        self._client.abort_multipart_upload(Bucket=self._name, **which)
        return found

    def _pages(self, operation: str, items: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._name, **arguments)
        return (each for page in pages for each in page.get(items, ()))

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BotoCoreError, exceptions.ClientError, boto3.exceptions.Boto3Error, ValueError) as error:
            raise StoreError(f"cannot use the storage at {self.url}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    """The library's and the server's own messages can quote a key or a signed header, so none is passed on."""
    match error:
        case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
            return f"there are no credentials. {_CHECK_CREDENTIALS}"
        case exceptions.ConnectionError() | exceptions.ReadTimeoutError():
            return "the server cannot be reached. Check the network, and AWS_ENDPOINT_URL."
        case exceptions.ClientError() if error.response["Error"].get("Code") == "NoSuchBucket":
            return "there is no such bucket. Create it, or correct its name."
        case exceptions.ClientError() if (code := error.response["Error"].get("Code")) in _BUSY:
            return (
                f"the server is busy, and answered {code} to each attempt. Try again later, or run fewer jobs at once."
            )
        case exceptions.ClientError():
            return f"the server answered {error.response['Error'].get('Code')}. {_CHECK_CREDENTIALS}"
    return f"its client failed with {type(error).__name__}. Check the AWS_ variables, and the bucket's name."
