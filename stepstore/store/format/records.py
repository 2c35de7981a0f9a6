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
# Inside an array's folder, because Zarr readers warn about anything unknown that they find in a group's.
COMMITS = "n_steps/commits"
COMPLETE = f"{COMMITS}/complete.json"


def commit_key(block: int) -> str:
    return f"{COMMITS}/{block}.json"


def damaged(folder: Folder, key: str, fault: str) -> DamagedStoreError:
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
    """Durably write a document whose presence makes other objects count."""
    folder.put_durably(key, dump(document))


def write_record(folder: Folder, key: str, record: Json) -> None:
    write_last(folder, key, {**record, "crc32c": google_crc32c.value(dump(record))})


def read_record(folder: Folder, key: str) -> Json | None:
    record = _read_json(folder, key)
    if record is not None and record.pop("crc32c", None) != google_crc32c.value(dump(record)):
        raise damaged(folder, key, "fails its checksum")
    return record


def group_metadata(kind: str, attrs: Json, members: Mapping[str, Json]) -> Json:
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {**attrs, "stepstore": kind, "format_version": FORMAT_VERSION},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": dict(members)},
    }


def read_group_metadata(folder: Folder) -> Json | None:
    """The metadata of a stepstore group, or None if the folder is not one."""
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
    """`store`, `model`, `weights` or `run`; None for any other folder."""
    metadata = read_group_metadata(folder)
    return metadata["attributes"]["stepstore"] if metadata else None
