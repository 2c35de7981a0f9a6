"""Writing one block of prompts: its tiles as the steps advance, and its commit at the end."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from stepstore.store.format import arrays, records
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.attributes import Json
from stepstore.store.format.blocks import block_prompts, block_specs
from stepstore.store.format.group import Group
from stepstore.store.format.layout import is_tiled
from stepstore.store.writing.groups import put_object


def clear_block(run: Group, block: int) -> None:
    """Delete whatever has been written of a block."""
    # n_steps is deleted first, so that plain Zarr readers never count steps whose data has gone.
    for spec in reversed(block_specs(run)):
        run.folder.delete(spec.key((block,)))


class WriterPool:
    """Threads that compress and write. `submit` waits while they are behind, which bounds the memory in use."""

    def __init__(self, threads: int, backlog: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="stepstore-writer")
        self._room = threading.Semaphore(backlog)
        self._pending: set[Future[Any]] = set()

    def __enter__(self) -> "WriterPool":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # This also runs after Ctrl-C, so that blocks which are fully generated get their commits.
        self._pool.shutdown()
        if error_type is None:
            self._raise_failures()

    def submit(self, job: Callable[..., Any], *args: Any) -> Future[Any]:
        self._room.acquire()
        self._raise_failures()
        future = self._pool.submit(job, *args)
        future.add_done_callback(lambda _: self._room.release())
        self._pending.add(future)
        return future

    def _raise_failures(self) -> None:
        for future in [future for future in self._pending if future.done()]:
            self._pending.remove(future)
            future.result()


def _laid_out(spec: ArraySpec, rows: np.ndarray, prompts: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the chunks of a tile, given (row, [layer,] unit) values and each row's prompt and step within the tile."""
    for index in arrays.grid(spec.object_shape[2:], spec.chunks[2:]):
        columns: Any = arrays.region(index, spec.chunks[2:])
        chunk, values = spec.blank(spec.chunks), rows[:, *columns]
        chunk[prompts, steps, ..., : values.shape[-1]] = values
        yield chunk


class BlockWriter:
    """Writes one block. Put each tile and call `end` for each prompt, once and in any order. Then call `commit`."""

    def __init__(self, run: Group, block: int, pool: WriterPool) -> None:
        self._run, self._block, self._pool = run, block, pool
        self.prompts = block_prompts(run, block)
        self._ends: dict[int, Mapping[str, Any]] = {}
        self._written: list[Future[Json]] = []
        self._cleared = pool.submit(self._clear)

    def put_tile(self, spec: ArraySpec, tile: int, chunks: Iterable[np.ndarray]) -> None:
        """Write a tile from its whole chunks. A writer thread iterates over them, so they may be made lazily."""
        self._written.append(self._pool.submit(self._write_tile, spec, tile, chunks))

    def put_rows(self, values: Mapping[str, np.ndarray], prompts: np.ndarray, steps: np.ndarray) -> None:
        """Write one tile of some arrays, from (row, [layer,] unit) values for all the rows that the tile has."""
        for name, rows in values.items():
            spec = self._run.specs[name]
            tiles, within = np.divmod(steps, spec.chunks[1])
            self.put_tile(spec, int(tiles[0]), _laid_out(spec, rows, prompts - self.prompts.start, within))

    def end(self, prompt: int, values: Mapping[str, Any]) -> None:
        """Take one prompt's small arrays: a value for each of `PER_PROMPT`, and a vector for each of `PER_STEP`."""
        self._ends[prompt] = values

    def commit(self) -> None:
        """Queue the writing of the small arrays and the commit. It happens once all tiles are on disk."""
        self._pool.submit(self._commit)

    def wait_for_tiles(self) -> None:
        wait([future for future in self._written if not future.done()])

    def _is_overtaken(self) -> bool:
        """Tell whether another writer has committed this block. That happens if this one was wrongly taken for dead."""
        return self._run.folder.size(records.commit_key(self._block)) is not None

    def _clear(self) -> None:
        if not self._is_overtaken():
            clear_block(self._run, self._block)

    def _write_tile(self, spec: ArraySpec, tile: int, chunks: Iterable[np.ndarray]) -> Json:
        self._cleared.result()
        if self._is_overtaken():
            return {}
        encoded = (spec.encode_chunk(chunk.reshape(spec.chunks)) for chunk in chunks)
        return put_object(self._run.folder, spec, (self._block, tile, 0, 0)[: len(spec.dims)], encoded)

    def _small_chunk(self, spec: ArraySpec) -> bytes:
        chunk = spec.blank(spec.chunks)
        for row, prompt in enumerate(self.prompts):
            values = self._ends[prompt][spec.name]
            chunk[(row, slice(len(values))) if "step" in spec.dims else row] = values
        return spec.encode_chunk(chunk)

    def _commit(self) -> None:
        # The pool is first in, first out, so every job waited for here is already running or done.
        self._cleared.result()
        objects = {key: entry for future in self._written for key, entry in future.result().items()}
        folder = self._run.folder
        # If another writer has started this block meanwhile, it has deleted our tiles and will commit its own.
        if self._is_overtaken() or any(folder.size(key) != entry["size"] for key, entry in objects.items()):
            return
        for spec in itertools.filterfalse(is_tiled, block_specs(self._run)):
            if spec.name == "n_steps":
                folder.sync(objects)
            objects |= put_object(folder, spec, (self._block, 0)[: len(spec.dims)], [self._small_chunk(spec)])
        folder.sync([self._run.specs["n_steps"].key((self._block,))])
        commit = {"n_steps": [int(self._ends[prompt]["n_steps"]) for prompt in self.prompts], "objects": objects}
        records.write_record(folder, records.commit_key(self._block), commit)
