"""The connection to S3-compatible storage, which the usual AWS_* variables and files describe."""

import logging
import os
import re
import threading
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mindone_opensora.base.errors import UserError

# With its region. Private regions have domains of their own.
_OBS_HOST = re.compile(r"obs\.(?:([a-z]+-[a-z0-9-]+)\..+|myhuaweicloud\.com)")
_SILENCE = 30  # seconds, after which a request is made again
_CONNECTIONS = 32
_connecting = threading.Lock()


class Connection(NamedTuple):
    files: Any  # an s3fs.S3FileSystem
    server: str
    is_anonymous: bool


def connection() -> Connection:
    # Else botocore would ask a link-local address for credentials, which most clusters must not or cannot reach.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    with _connecting:
        return _connect(tuple(sorted(each for each in os.environ.items() if each[0].startswith("AWS_"))))


def _endpoint(profile: dict[str, Any]) -> str | None:
    address = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    if address and not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/[\w./-]*)?", address):
        raise UserError(
            "AWS_ENDPOINT_URL is not a server's plain address.",  # it may hold a password, so it is not shown
            "Write it as https://obs.cn-north-4.myhuaweicloud.com, without credentials.",
        )
    return address or None


@cache
def _connect(_environment: tuple) -> Connection:
    try:
        import s3fs
        from aiobotocore.session import AioSession
        from botocore.exceptions import BotoCoreError
        from botocore.handlers import set_list_objects_encoding_type_url
        from fsspec.asyn import get_loop, sync
    except ImportError as error:
        raise UserError(f"Reading s3:// addresses needs s3fs ({error}).", "Install the `s3` extra.") from None
    for library in ("botocore", "aiobotocore", "s3fs"):  # their debugging lines hold keys and tokens
        logging.getLogger(library).setLevel(logging.WARNING)
    settings: dict[str, Any] = {
        "connect_timeout": _SILENCE,
        "read_timeout": _SILENCE,
        "max_pool_connections": _CONNECTIONS,
        "retries": {"total_max_attempts": 1},
        # OBS and others refuse the trailing checksums that botocore sends by default.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    try:
        session = AioSession()
        endpoint = _endpoint(profile := session.get_scoped_config())
        if obs := _OBS_HOST.fullmatch(urlsplit(endpoint or "").hostname or ""):
            settings |= {"s3": {"addressing_style": (profile.get("s3") or {}).get("addressing_style", "virtual")}}
            settings |= {"region_name": session.get_config_variable("region") or obs[1]}
        # OBS's parallel file systems and SeaweedFS can repeat a page of a listing whose names are encoded.
        session.unregister("before-parameter-build.s3.ListObjects", set_list_objects_encoding_type_url)
        is_anonymous = sync(get_loop(), session.get_credentials) is None
        files = s3fs.S3FileSystem(
            is_anonymous, endpoint, session=session, config_kwargs=settings, skip_instance_cache=True
        )
        files.retries = 1
        files.connect()
    except BotoCoreError as error:  # its text may quote a line of the credentials file
        raise UserError(
            f"The settings for object storage cannot be used ({type(error).__name__}).",
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE and the files in ~/.aws.",
        ) from None
    return Connection(files, endpoint or str(urlsplit(files.s3.meta.endpoint_url).hostname), is_anonymous)
