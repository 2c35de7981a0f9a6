"""Folders on S3-compatible storage."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from stepstore.errors import StepstoreError, first_line
from stepstore.store.folders.base import ByteRange, Folder, Upload, has_stem
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.folders.retrying import RequestError, retrying

R = TypeVar("R")
_SMALLEST_PART, _MOST_PARTS = 8 << 20, 9_900  # S3 allows 10,000 parts, of at least 5 MB.
_BROKEN = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_connecting = threading.Lock()


@lru_cache(maxsize=4)
def _connect(process: int, variables: frozenset[tuple[str, str]]) -> Any:
    """Return a client for these AWS variables. A forked process must not use its parent's, hence the process id."""
    given = dict(variables)
    config = Config(
        retries={"total_max_attempts": 1},  # `retrying` does that, since it tells the user about long waits.
        max_pool_connections=128,
        connect_timeout=10,
        read_timeout=120,
        # Every chunk has a checksum of its own, and many providers refuse the newer kinds that boto3 would add.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        signature_version=UNSIGNED if given.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1") else None,
    )
    session = boto3.Session(region_name=given.get("AWS_REGION"))
    return session.client("s3", endpoint_url=given.get("AWS_ENDPOINT"), config=config)


def _client() -> Any:
    variables = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _connecting:
        return _connect(os.getpid(), variables)


class S3Folder(Folder):
    """A folder at `s3://BUCKET/PATH`. Credentials are found as by the AWS command line: variables, profiles or SSO."""

    writable = is_remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._bucket, _, self._prefix = self.location.removeprefix("s3://").partition("/")

    def __truediv__(self, key: str) -> "S3Folder":
        return S3Folder(f"{self.location}/{key}")

    @property
    def parent(self) -> "S3Folder":
        return S3Folder(self.location.rpartition("/")[0]) if self._prefix else self

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def _below(self, prefix: str) -> str:
        return f"{self._path(prefix)}/".lstrip("/")

    def request(
        self, key: str, send: Callable[[Any, dict[str, str]], R], *expected: str, patience: float | None = None
    ) -> R | str:
        """Call `send` with the client and an object's bucket and key. An `expected` error code is returned."""

        def attempt() -> R | str:
            try:
                return send(_client(), {"Bucket": self._bucket, "Key": self._path(key)})
            except exceptions.ClientError as error:
                code, reply = str(error.response["Error"].get("Code")), error.response["ResponseMetadata"]
                if code in expected:
                    return code
                status = 408 if code == "RequestTimeout" else reply["HTTPStatusCode"]
                raise RequestError(f"{status} {code}", status, reply["HTTPHeaders"]) from error
            except _BROKEN as error:
                raise RequestError(first_line(error)) from error
            except exceptions.BotoCoreError as error:
                raise StepstoreError(
                    f"Cannot use {self} ({first_line(error)}); check the address, and set AWS_PROFILE or your keys, "
                    "or AWS_SKIP_SIGNATURE=true for a public bucket."
                ) from error

        return retrying(attempt, f"{self}/{key}", patience=patience)

    @cached_property
    def listable(self) -> bool:
        def send(client: Any, _: object) -> Any:
            return client.list_objects_v2(Bucket=self._bucket, Prefix=self._below(""), MaxKeys=1)

        return self.request("", send, "AccessDenied") != "AccessDenied"

    def _get(self, key: str, byte_range: ByteRange | None, patience: float | None = None) -> dict[str, Any] | None:
        def send(client: Any, where: dict[str, str]) -> dict[str, Any]:
            wanted = {"Range": f"bytes={byte_range[0]}-{byte_range[1] - 1}"} if byte_range else {}
            reply = client.get_object(**where, **wanted)
            return {**reply, "Body": reply["Body"].read()}

        reply = self.request(key, send, "NoSuchKey", "InvalidRange", "AccessDenied", patience=patience)
        # To a key that may not list, S3 denies access to an absent object instead of saying that it is absent.
        if reply == "AccessDenied" and self.listable:
            raise StepstoreError(f"Access to {self}/{key} is denied; check your credentials, then try again.")
        if reply == "InvalidRange":  # The object ends before the range begins.
            return {"Body": b""}
        return None if isinstance(reply, str) else reply

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        reply = self._get(key, byte_range)
        return reply["Body"] if reply else None

    def size(self, key: str) -> int | None:
        # HEAD would not do, since its errors have no code that tells a wrong key from an absent object.
        reply = self._get(key, (0, 1)) if self._path(key) else None
        return int(reply.get("ContentRange", "/0").rpartition("/")[2]) if reply else None

    def _listed(self, operation: str, field: str, *expected: str, **options: str) -> list[dict[str, str]]:
        """Return the entries of all the pages of a listing."""

        def send(client: Any, _: object) -> list[dict[str, str]]:
            pages = client.get_paginator(operation).paginate(Bucket=self._bucket, **options)
            return [entry for page in pages for entry in page.get(field, ())]

        entries = self.request("", send, *expected)
        return [] if isinstance(entries, str) else entries

    def _key_of(self, entry: dict[str, str]) -> str:
        return entry["Key"].removeprefix(self._below(""))

    def walk(self, prefix: str = "") -> list[str]:
        entries = self._listed("list_objects_v2", "Contents", Prefix=self._below(prefix))
        return sorted(self._key_of(entry) for entry in entries if not entry["Key"].endswith("/"))

    def children(self) -> list[str]:
        entries = self._listed("list_objects_v2", "CommonPrefixes", Prefix=self._below(""), Delimiter="/")
        return sorted(entry["Prefix"].rstrip("/").rpartition("/")[2] for entry in entries)

    def upload(self, key: str, most_bytes: int = 0) -> "S3Upload":
        return S3Upload(self, key, max(_SMALLEST_PART, math.ceil(most_bytes / _MOST_PARTS)))

    def _delete_all(self, keys: Iterable[str]) -> None:
        def delete(key: str) -> None:
            self.request(key, lambda client, where: client.delete_object(**where), "NoSuchKey")

        list(map_requests(self, delete, keys))

    def delete(self, key: str) -> None:
        self._delete_all([key, *self.walk(key)])

    def clear(self, stem: str) -> None:
        found = map(self._key_of, self._listed("list_objects_v2", "Contents", Prefix=self._path(stem)))
        self._delete_all([key for key in found if has_stem(key, stem)])
        # The parts of a killed job's uploads are invisible, but they are billed until they are aborted.
        unsupported = ("AccessDenied", "NotImplemented")
        for entry in self._listed("list_multipart_uploads", "Uploads", *unsupported, Prefix=self._path(stem)):
            if has_stem(self._key_of(entry), stem):
                self.abort(self._key_of(entry), entry["UploadId"])

    def abort(self, key: str, upload_id: str) -> None:
        def send(client: Any, where: dict[str, str]) -> None:
            client.abort_multipart_upload(**where, UploadId=upload_id)

        self.request(key, send, "NoSuchUpload", "AccessDenied", patience=0)

    def sync(self, keys: Iterable[str]) -> None:
        """Do nothing, since S3 has made a write durable by the time it acknowledges it."""

    def get_with_tag(self, key: str, patience: float) -> tuple[bytes, str] | None:
        """Return an object and its ETag, which identifies this version of it, or None if it is absent."""
        reply = self._get(key, None, patience)
        return (reply["Body"], reply["ETag"]) if reply else None

    def put_if(self, key: str, data: bytes, tag: str | None, patience: float) -> str | None:
        """Write only if the object still has this ETag, or is absent if `tag` is None.

        Return the new ETag, or None if the condition did not hold.
        """

        def put(**condition: str) -> str | None:
            reply = self.request(
                key,
                lambda client, where: client.put_object(**where, Body=data, **condition),
                *("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"),
                patience=patience,
            )
            return None if isinstance(reply, str) else str(reply["ETag"])

        # Some servers recognise an ETag only without its quotation marks.
        return put(IfNoneMatch="*") if tag is None else put(IfMatch=tag) or put(IfMatch=tag.strip('"'))


class S3Upload(Upload):
    """A multipart upload, which holds less than one part in memory. A small object takes only one request."""

    def __init__(self, folder: S3Folder, key: str, part_bytes: int) -> None:
        self._folder, self._key, self._part_bytes = folder, key, part_bytes
        self._unsent, self._size, self._lock = bytearray(), 0, threading.Lock()
        self._id: str | None = None
        self._tags: dict[int, str] = {}

    def _request(self, operation: str, **options: Any) -> Any:
        def send(client: Any, where: dict[str, str]) -> Any:
            return getattr(client, operation)(**where, **options)

        if (reply := self._folder.request(self._key, send, "NoSuchUpload")) == "NoSuchUpload":
            raise FileNotFoundError(f"The upload of {self._folder}/{self._key} was aborted")
        return reply

    def append(self, parts: Sequence[bytes]) -> int:
        full, size = {}, self._part_bytes
        with self._lock:
            start = self._size
            for part in parts:
                self._unsent += part
                self._size += len(part)
            while len(self._unsent) > size:  # Some providers need all parts but the last to be of one size.
                full[(self._size - len(self._unsent)) // size + 1] = self._unsent[:size]
                del self._unsent[:size]
            if full and self._id is None:
                self._id = self._request("create_multipart_upload")["UploadId"]
        for number, data in full.items():
            self._send(number, data)
        return start

    def _send(self, number: int, data: bytearray) -> None:
        self._tags[number] = self._request("upload_part", UploadId=self._id, PartNumber=number, Body=data)["ETag"]

    def finish(self, *, durably: bool = False) -> None:
        if self._id is None:
            self._request("put_object", Body=self._unsent)
        else:
            self._send(len(self._tags) + 1, self._unsent)
            parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
            self._request("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
        self._id, self._unsent = None, bytearray()

    def discard(self) -> None:
        if self._id is not None:
            with suppress(StepstoreError):  # The next attempt at this object aborts the upload instead.
                self._folder.abort(self._key, self._id)
