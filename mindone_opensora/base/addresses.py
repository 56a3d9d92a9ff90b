"""Addresses in object storage, as users write them."""

import re

from mindone_opensora.base.errors import UserError

SCHEME = "s3://"
_ANY_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+]{1,9})://")
_ADDRESS = re.compile(r"s3://([A-Za-z0-9][A-Za-z0-9._-]*)(?:/(.*))?", re.S)
_SIGNED = re.compile(r"\?.*=", re.S)
_HOW = "Write s3://BUCKET/FOLDER, and set AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."


def is_remote(address: str) -> bool:
    return address.startswith(SCHEME)


def is_address(text: str) -> bool:
    """Whether it is an address of any kind, and so no local path."""
    return bool(_ANY_SCHEME.match(text))


def check_address(text: str, subject: str = "An address") -> None:
    """Refuse what is neither a local path nor a plain s3:// address. It may hold credentials, so it is not shown."""
    if not (scheme := _ANY_SCHEME.match(text)):
        return
    if not is_remote(text):
        raise UserError(f"{subject} begins with {scheme[1]}://, and only s3:// addresses are read.", _HOW)
    if not (found := _ADDRESS.fullmatch(text)) or _SIGNED.search(text):
        raise UserError(f"{subject} holds credentials, or names no bucket.", _HOW)
    if ".." in (found[2] or "").split("/"):
        raise UserError(f"{subject} has `..` in it, which object storage does not follow.", "Write it out.")


def without_credentials(text: str) -> str:
    """Return the text, or only the scheme of an address that may hold any."""
    scheme = _ANY_SCHEME.match(text)
    if not scheme or not (_SIGNED.search(text) or ("@" in text and not _ADDRESS.fullmatch(text))):
        return text
    return f"{scheme[1]}://..."


def bucket_and_key(address: str) -> tuple[str, str]:
    bucket, _, key = address.removeprefix(SCHEME).partition("/")
    if not _ADDRESS.fullmatch(address):
        raise UserError("An address holds credentials, or names no bucket.", _HOW)
    if ".." in key.split("/"):  # some servers and proxies would resolve it
        raise FileNotFoundError(2, "No such object", address)
    return bucket, key
