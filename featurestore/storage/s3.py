"""The store's files on S3-compatible storage. Credentials and the endpoint come from AWS's own environment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from featurestore.errors import StoreError, missing_package

try:
    import boto3
    from botocore import exceptions
    from botocore.config import Config
except ImportError:
    raise missing_package("setting 'storage'", "boto3") from None

_CONFIG = Config(connect_timeout=4, read_timeout=30, retries={"total_max_attempts": 3}, max_pool_connections=64)
_KEYS_PER_DELETE = 1_000
_CHECK_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class Bucket:
    """Objects under `s3://bucket/prefix`, by their paths from there. Threads may share it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._name, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._translating():
            self._client = boto3.Session().client("s3", config=_CONFIG)

    def sizes(self, start: str) -> dict[str, int]:
        """The size of each object whose path starts with `start`."""
        with self._translating():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._name, Prefix=self._prefix + start
            )
            found = (each for page in pages for each in page.get("Contents", ()))
            return {each["Key"].removeprefix(self._prefix): each["Size"] for each in found}

    def size(self, path: str) -> int | None:
        """None if there is no such object. A listing tells that from a missing bucket, which HEAD does not."""
        return self.sizes(path).get(path)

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
            return "there is no such bucket. Create it, or correct the setting 'storage'."
        case exceptions.ClientError():
            return f"the server answered {error.response['Error'].get('Code')}. {_CHECK_CREDENTIALS}"
    return f"its client failed with {type(error).__name__}. Check the AWS_ variables, and the bucket's name."
