"""Turning a path or URL, as a user types it, into a `Folder`."""

import os
import re

from stepstore.errors import require_choice
from stepstore.store.folders.base import Folder
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.remote import SCHEMES, RemoteFolder
from stepstore.store.folders.zipped import Archive, ZipFolder

Location = str | os.PathLike[str]


def open_folder(location: Location) -> Folder:
    """Return the folder at a local path or URL, which may lead into a zip file. The folder need not exist yet."""
    text = os.fspath(location).removeprefix("file://")
    if zipped := re.fullmatch(r"(.*?\.zip)(/.*)?", text, flags=re.IGNORECASE):
        file = _plain_folder(zipped[1])
        if file.parent.size(file.name) is not None:
            return ZipFolder(Archive(file.parent, file.name), zipped[2] or "")
    return _plain_folder(text)


def _plain_folder(location: str) -> Folder:
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return LocalFolder(location)
    require_choice("URL scheme", scheme, SCHEMES)
    return RemoteFolder(location)
