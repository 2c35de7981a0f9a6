"""Writing an HDF5 file so that a full disk is an ordinary error, and no text loses a character."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

NUL_ATTRIBUTE = "nul_written_as"


class GuardedFile(io.FileIO):
    """A file that hides the first error of a write from HDF5, and ignores all later writes.

    Once a write has failed, HDF5 can close neither the file nor anything in it. It prints a traceback for each object,
    and crashes the process at its exit.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        n_bytes = len(left)
        try:
            while left and self.error is None:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return n_bytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def check(self) -> None:
        """Raise the hidden error. Call this between writes, so that the work stops soon."""
        if self.error:
            raise self.error


@contextmanager
def guarded_file(path: Path) -> Iterator[GuardedFile]:
    """Yield a new file for HDF5 to write to, and raise its hidden error in place of any that follow from it."""
    with GuardedFile(path, "w+") as file:
        try:
            yield file
        finally:
            file.check()


def create_variable(group: Any, name: str, dims: Any, dtype: np.dtype, fill: Any, **options: Any) -> Any:
    """Create an h5netcdf variable whose chunks take no space until they are written, and read as `fill` till then."""
    stored = np.dtype(np.int8) if dtype.kind == "b" else dtype
    variable = group.create_variable(name, dims, stored, fillvalue=fill, fletcher32=True, **options)
    if dtype.kind == "b":
        variable.attrs["dtype"] = "bool"
    if variable.dtype.kind != "f":
        del variable.attrs["_FillValue"]  # xarray would turn the integers into floats.
    return variable


def without_nul(texts: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """Replace each NUL, which HDF5 strings cannot hold, by a character that none of the texts has.

    Return the texts, and the attribute that names that character. It is U+2400, the symbol for NUL, where possible.
    """
    if not any("\0" in text for text in texts.flat):
        return texts, {}
    used = set(itertools.chain.from_iterable(texts.flat))
    stand_in = next(each for each in map(chr, itertools.chain([0x2400], itertools.count(0xE000))) if each not in used)
    replaced = np.array([text.replace("\0", stand_in) for text in texts.flat], object)
    return replaced.reshape(texts.shape), {NUL_ATTRIBUTE: stand_in}
