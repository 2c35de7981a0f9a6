"""The checksum that follows the contents of an export to HDF5, whose own checksums leave out texts and attributes."""

import os
from functools import reduce

import google_crc32c

from stepstore.store.folders.base import Folder

HDF5_SUFFIXES = (".h5", ".hdf5", ".nc")
_PIECE_BYTES = 16 << 20


def _trailer(crc: int) -> bytes:
    return b"stepstore crc32c " + f"{crc:08x}".encode()


def append_checksum(path: os.PathLike[str]) -> None:
    """Add the checksum after the end that the file declares, where HDF5 does not look."""
    with open(path, "r+b") as file:
        file.write(_trailer(reduce(google_crc32c.extend, iter(lambda: file.read(_PIECE_BYTES), b""), 0)))


def fault_in_hdf5(folder: Folder, key: str, size: int) -> str | None:
    """Read a whole file, and say what is wrong with it, if anything."""
    end = max(0, size - len(_trailer(0)))
    trailer = folder.get(key, (end, size)) or b""
    if trailer[:-8] != _trailer(0)[:-8]:
        return "has no checksum at its end, so it is cut short or is no export of this release"
    pieces = (folder.get(key, (at, min(end, at + _PIECE_BYTES))) or b"" for at in range(0, end, _PIECE_BYTES))
    return None if trailer == _trailer(reduce(google_crc32c.extend, pieces, 0)) else "fails its checksum"
