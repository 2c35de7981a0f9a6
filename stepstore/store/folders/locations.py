"""Turning a path or URL, as a user types it, into a `Folder`."""

import os
import re

from stepstore.errors import require_choice
from stepstore.store.folders.base import Folder
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.zipped import Archive, ZipFolder

Location = str | os.PathLike[str]


def open_folder(location: Location) -> Folder:
    """Return the folder at a local path or URL, which may lead into a zip file. The folder need not exist yet."""
    text, query = os.fspath(location).removeprefix("file://"), ""
    # The path inside a zip file may stand before a URL's query, or after it as in `x.zip?download=1/MODEL/RUN`.
    if queried := re.fullmatch(r"(https?://[^?]*\.zip)(\?[^/]*)(.*)|(https?://[^?]*)(\?.*)", text, flags=re.IGNORECASE):
        text, query = (queried[1] + queried[3], queried[2]) if queried[1] else (queried[4], queried[5])
    if zipped := re.fullmatch(r"(.*?\.zip)([/\\].*)?", text, flags=re.IGNORECASE):
        file = _plain_folder(zipped[1] + query)
        if (size := file.parent.size(file.name)) is not None:
            return ZipFolder(Archive(file.parent, file.name, size), (zipped[2] or "").replace("\\", "/"))
    return _plain_folder(text + query)


def _plain_folder(location: str) -> Folder:
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return LocalFolder(location)
    require_choice("URL scheme", scheme, ("s3", "http", "https", "hf"))
    # The clients are imported only when they are needed, since that takes longer than opening a local run.
    if scheme == "s3":
        from stepstore.store.folders.s3 import S3Folder

        return S3Folder(location)
    from stepstore.store.folders.web import HubFolder, WebFolder

    return HubFolder(location) if scheme == "hf" else WebFolder(location)
