"""The JSON documents of a store: group metadata, commits and the completion mark."""

import json
from collections.abc import Mapping
from typing import Any

import google_crc32c

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.format.attributes import Json

FORMAT_VERSION = 1
METADATA = "zarr.json"
# Commits lie inside an array's folder, because Zarr readers warn about unknown files in a group's folder.
COMMITS = "n_steps/commits"
COMPLETE = f"{COMMITS}/complete.json"


def commit_key(block: int) -> str:
    return f"{COMMITS}/{block}.json"


def damaged(folder: Folder, key: str, fault: str) -> DamagedStoreError:
    """Return the error for a damaged object. `fault` completes a sentence that starts with its path."""
    return DamagedStoreError(f"{folder}/{key} {fault}; copy it again, or run: stepstore verify --repair {folder}")


def dump(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def _read_json(folder: Folder, key: str) -> Json | None:
    data = folder.get(key)
    try:
        return None if data is None else dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise damaged(folder, key, "is not valid JSON") from error


def write_last(folder: Folder, key: str, document: Json) -> None:
    """Write a document durably. Use this for documents whose presence declares that other objects are complete."""
    folder.put_durably(key, dump(document))


def write_record(folder: Folder, key: str, record: Json) -> None:
    """Write a commit or a completion mark, together with a checksum of its contents."""
    write_last(folder, key, {**record, "crc32c": google_crc32c.value(dump(record))})


def read_record(folder: Folder, key: str) -> Json | None:
    """Read what `write_record` wrote and check its checksum. Return None if it is absent."""
    record = _read_json(folder, key)
    if record is not None and record.pop("crc32c", None) != google_crc32c.value(dump(record)):
        raise damaged(folder, key, "fails its checksum")
    return record


def group_metadata(kind: str, attrs: Json, members: Mapping[str, Json]) -> Json:
    """Return the contents of a group's zarr.json, which also holds the metadata of its members."""
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {**attrs, "stepstore": kind, "format_version": FORMAT_VERSION},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": dict(members)},
    }


def read_group_metadata(folder: Folder) -> Json | None:
    """Return the metadata of a stepstore group, or None if the folder is not one. Refuse an unknown format version."""
    metadata = _read_json(folder, METADATA)
    if metadata is None or "stepstore" not in metadata.get("attributes", {}):
        return None
    version = metadata["attributes"].get("format_version")
    if version != FORMAT_VERSION:
        raise StepstoreError(
            f"{folder} has format version {version}, and this stepstore reads version {FORMAT_VERSION}; "
            "upgrade stepstore."
        )
    return metadata


def kind_of(folder: Folder) -> str | None:
    """Return `store`, `model`, `weights` or `run`, or None for any other folder."""
    metadata = read_group_metadata(folder)
    return metadata["attributes"]["stepstore"] if metadata else None
