"""Turning a path or URL, as a user types it, into a `Folder`."""

import os
import re

from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError
from stepstore.messages.url_secrets import HIDDEN
from stepstore.store.folders.base import Folder, shown_urls
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.zipped import Archive, ZipFolder

Location = str | os.PathLike[str]


def open_folder(location: Location) -> Folder:
    """Return the folder at a local path or URL, which may lead into a zip file. The folder need not exist yet."""
    given = os.fspath(location).removeprefix("file://")
    text, query = given, ""
    if text.lower().startswith(("http://", "https://")):
        text, query = _without_query(text)
    if zipped := re.fullmatch(r"(.*?\.zip)([/\\].*)?", text, flags=re.IGNORECASE):
        file = _plain_folder(zipped[1] + query)
        if (size := file.parent.size(file.name)) is not None:
            return ZipFolder(Archive(file.parent, file.name, size), (zipped[2] or "").replace("\\", "/"))
    return _plain_folder(given)


def _without_query(url: str) -> tuple[str, str]:
    """Split a URL from its query. The path inside a zip file may follow the query: `x.zip?download=1/MODEL/RUN`."""
    base, mark, query = url.partition("?")
    # The fields of a signed query may hold slashes too, so the path is looked for in the last field only.
    if base.lower().endswith(".zip") and (inside := query.find("/", query.rfind("&") + 1)) >= 0:
        base, query = base + query[inside:], query[:inside]
    return base, mark + query


def _plain_folder(location: str) -> Folder:
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return LocalFolder(location)
    location = shown_urls.get(location, location)
    if f"//{HIDDEN}@" in location or f"?{HIDDEN}" in location:
        raise StepstoreError(f"{location} has {HIDDEN} where a secret was hidden; give the whole URL.")
    require_choice("URL scheme", scheme, ("s3", "http", "https", "hf"))
    # The clients are imported only when they are needed, since that takes longer than opening a local run.
    if scheme == "s3":
        from stepstore.store.folders.s3 import S3Folder

        return S3Folder(location)
    from stepstore.store.folders.web import HubFolder, WebFolder

    return HubFolder(location) if scheme == "hf" else WebFolder(location)
