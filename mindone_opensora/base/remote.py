"""Reads and writes object storage. Every call waits for a server that is away, and any thread may make it.

A missing object raises FileNotFoundError. Every other failure is a `StorageError`, which says nothing against a file.
"""

import asyncio
import errno
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mindone_opensora.base.addresses import bucket_and_key
from mindone_opensora.base.addresses import is_remote as is_remote
from mindone_opensora.base.environment import positive_number
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.s3 import Connection, connection
from mindone_opensora.base.waiting import doing

TIMEOUT = "OPENSORA_STORAGE_TIMEOUT"
_LONGEST_PAUSE = 5.0  # seconds between two tries
_LEAST_TRIES = 3  # compiling holds Python's lock for minutes, in which no try is made
_PASSING_CODES = ("RequestTimeout", "SlowDown", "NoSuchUpload", "IncompleteBody")
_THREADS = 16
_own = threading.local()
T = TypeVar("T")
Item = TypeVar("Item")


class StorageError(UserError):
    """The server is away, or refuses."""


class StorageAway(StorageError):
    """A later try may succeed."""

    may_pass = True


class Changed(StorageError):
    """An object was replaced while it was being read."""


class Status(NamedTuple):
    size: int
    stamp: str  # changes with the bytes


def patience() -> float:
    return positive_number(TIMEOUT, 600)


def give_up_when(closed: threading.Event) -> None:
    """Once the event is set, this thread's calls raise CancelledError instead of waiting. For a pool's initializer."""
    _own.closed = closed


def in_threads(work: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Yield the results in order, while a few later ones are under way."""
    closed, pending = threading.Event(), deque[Future[T]]()
    pool = ThreadPoolExecutor(_THREADS, "storage", give_up_when, (closed,))
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        closed.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _missing(address: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object", address)


def _passing_cause(error: Exception, address: str, link: Connection) -> str:
    """Name a failure that waiting may cure, and raise any other. A server's own words may quote a key."""
    import aiohttp
    from botocore import exceptions, parsers

    cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
    if isinstance(cause, exceptions.ClientError):
        number = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = str(cause.response.get("Error", {}).get("Code", ""))
        answer = f"HTTP {number}" + (f" {code}" if code.isalpha() else "")
        if code == "NoSuchKey":
            raise _missing(address) from None
        is_gateways = number == 404 and not code.isalpha()  # which has no server behind it for now
        if (number >= 500 and number != 501) or number in (200, 408, 429) or code in _PASSING_CODES or is_gateways:
            return answer
        if number == 416:
            raise EOFError from None
        remedy = "Check the address, AWS_ENDPOINT_URL, AWS_DEFAULT_REGION, and the credentials and their rights."
        if link.is_anonymous and number in (401, 403):
            remedy = "No credentials are set. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        raise StorageError(f"The storage at {link.server} refuses {address} ({answer}).", remedy) from None
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE" in str(error).upper():
        raise StorageError(f"The certificate of {link.server} is not trusted.", "Set AWS_CA_BUNDLE.") from None
    lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, aiohttp.ClientError)
    if isinstance(error, (*lost, parsers.ResponseParserError, ConnectionError, TimeoutError, asyncio.TimeoutError)):
        return type(error).__name__
    if isinstance(error, exceptions.BotoCoreError | ValueError):  # a header's value, such as a token, may be quoted
        raise StorageError(
            f"Cannot ask {link.server} for {address} ({type(error).__name__}).", "Check it, and the AWS_* variables."
        ) from None
    raise error


def _patiently(address: str, request: Callable[[Any], T]) -> T:
    link, closed, first_failure = connection(), getattr(_own, "closed", None) or threading.Event(), 0.0
    with doing(f"Waiting for the storage at {link.server}"):
        for tries in itertools.count(1):
            if closed.is_set():
                raise CancelledError
            try:
                return request(link.files)
            except Exception as error:
                cause = _passing_cause(error, address, link)
            first_failure = first_failure or time.monotonic()
            if tries >= _LEAST_TRIES and time.monotonic() - first_failure >= patience():
                break
            closed.wait(min(0.05 * 2 ** min(tries, 10), _LONGEST_PAUSE))
    raise StorageAway(
        f"The storage at {link.server} has not served {address} for {patience():g} s ({cause}).",
        f"Check the server and AWS_ENDPOINT_URL, and run the command again. {TIMEOUT} sets how long it waits.",
    )


def _status(size: int, tag: str) -> Status:
    return Status(size, "{} {}".format(size, tag.strip('"')))


def status(address: str) -> Status:
    bucket, key = bucket_and_key(address)

    def ask(files: Any) -> Status:
        with suppress(FileNotFoundError):
            reply = files.call_s3("head_object", Bucket=bucket, Key=key)
            return _status(reply["ContentLength"], reply["ETag"])
        # That answer has no body, so only another can tell a missing object from a missing bucket or server.
        for each in files.call_s3("list_objects", Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", []):
            if each["Key"] == key:
                return _status(each["Size"], each["ETag"])
        raise _missing(address)

    return _patiently(address, ask)


def _get(address: str, stamp: str | None = None, **part: str) -> bytes:
    bucket, key = bucket_and_key(address)

    def get(files: Any) -> bytes:
        from fsspec.asyn import sync

        reply = files.call_s3("get_object", Bucket=bucket, Key=key, **part)
        try:
            if part and "ContentRange" not in reply:
                raise StorageError(f"The server of {address} does not serve parts of objects.", "Check any proxy.")
            size = int(reply["ContentRange"].rpartition("/")[2]) if part else reply["ContentLength"]
            if stamp and _status(size, reply["ETag"]).stamp != stamp:
                raise Changed(f"{address} was replaced while it was being read.", "Run the command again.")
            return sync(files.loop, reply["Body"].read)
        finally:
            files.loop.call_soon_threadsafe(reply["Body"].close)

    return _patiently(address, get)


def read_bytes(address: str) -> bytes:
    return _get(address)


def read_range(address: str, start: int, length: int, stamp: str | None = None) -> bytes:
    """Like a file, it gives fewer bytes at the object's end. With `stamp`, only that version is read."""
    with suppress(EOFError):
        return _get(address, stamp, Range=f"bytes={start}-{start + length - 1}") if length > 0 else b""
    return b""


def listed(folder_address: str, recursive: bool = True, most: int = 1000) -> Iterator[tuple[str, Status | None]]:
    """Yield each relative name, a page of `most` at a time. Unless recursive, a subfolder has no status."""
    bucket, key = bucket_and_key(folder_address)
    prefix = key.rstrip("/") + "/" if key.strip("/") else ""
    asked = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": most} | ({} if recursive else {"Delimiter": "/"})
    while True:
        try:  # in the first version of the call, as OBS's parallel file systems lack the second
            page = _patiently(folder_address, lambda files: files.call_s3("list_objects", **asked))
        except FileNotFoundError:
            raise StorageError(f"There is no bucket at {folder_address}.", "Check AWS_ENDPOINT_URL.") from None
        objects, folders = page.get("Contents", []), [each["Prefix"] for each in page.get("CommonPrefixes", [])]
        for each in (each for each in objects if not each["Key"].endswith("/")):  # which only marks a folder
            yield each["Key"][len(prefix) :], _status(each["Size"], each["ETag"])
        yield from ((folder[len(prefix) : -1], None) for folder in folders)
        if not page.get("IsTruncated"):
            return
        marker = page.get("NextMarker") or max([each["Key"] for each in objects] + folders, default="")
        if marker == asked.get("Marker", ""):
            raise StorageError(f"The server repeats a page of the listing of {folder_address}.", "Check any proxy.")
        asked["Marker"] = marker


def list_files(folder_address: str) -> dict[str, int]:
    """Return the sizes of all files in a folder and below it, as they are now."""
    return {name: found.size for name, found in listed(folder_address) if found}


def upload(local: Path, address: str) -> None:
    """The object appears whole, or not at all."""
    bucket, key = bucket_and_key(address)
    _patiently(address, lambda files: files.put_file(str(local), f"{bucket}/{key}", max_concurrency=2))


def delete(address: str) -> None:
    """An object that is missing already is no error."""
    bucket, key = bucket_and_key(address)
    with suppress(FileNotFoundError):
        _patiently(address, lambda files: files.call_s3("delete_object", Bucket=bucket, Key=key))
