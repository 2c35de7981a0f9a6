"""Asking a server for a byte range, and checking that it answered with that range."""

import re
from collections.abc import Mapping

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import ByteRange, Folder


def range_header(byte_range: ByteRange | None) -> dict[str, str]:
    return {"Range": f"bytes={byte_range[0]}-{byte_range[1] - 1}"} if byte_range else {}


def check_range(folder: Folder, byte_range: ByteRange, headers: Mapping[str, str]) -> int | None:
    """Refuse a reply that holds other bytes than were asked for, since those would be taken for damage to the store.

    Return the size of the whole object, if the reply gives it. Header names are in lower case.
    """
    (start, stop), length = byte_range, headers.get("content-length", "")
    if "content-range" not in headers:
        if start == 0 and length.isdecimal() and int(length) <= stop:  # The range covers the whole object.
            return int(length)
        raise StepstoreError(
            f"The server of {folder} answers no byte ranges; use one that does, unlike python -m http.server."
        )
    if sent := re.fullmatch(r"bytes[ =](\d+)-(\d+)/(?:(\d+)|\*)", headers["content-range"].strip()):
        size, sent_stop = int(sent[3]) if sent[3] else None, int(sent[2]) + 1
        if int(sent[1]) == start and (sent_stop <= stop if size is None else sent_stop in (stop, min(stop, size))):
            return size
    raise StepstoreError(
        f"The server of {folder} sent {headers['content-range']!r} when asked for bytes {start}-{stop - 1}; "
        "copy the store to a disk, or use another server."
    )


def require_size(folder: Folder, size: int | None) -> int:
    if size is None:
        raise StepstoreError(f"The server of {folder} does not tell the sizes of files; copy the store to a disk.")
    return size
