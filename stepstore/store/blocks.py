"""Writing one block of prompts: its tiles as the steps advance, and its commit last."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstore.store import arrays, records
from stepstore.store.arrays import ArraySpec, Json
from stepstore.store.group import Group, put_object
from stepstore.store.layout import is_tiled


def block_specs(run: Group) -> list[ArraySpec]:
    """The arrays that blocks write, with n_steps last."""
    return sorted((spec for spec in run.specs.values() if not run.is_fixed(spec)), key=lambda s: s.name == "n_steps")


def block_prompts(run: Group, block: int) -> range:
    spec = run.specs["n_steps"]
    return range(block * spec.chunks[0], min((block + 1) * spec.chunks[0], spec.shape[0]))


def count_blocks(run: Group) -> int:
    spec = run.specs["n_steps"]
    return -(-spec.shape[0] // spec.chunks[0])


def clear_block(run: Group, block: int) -> None:
    # n_steps goes first, so that plain readers never count steps whose data has gone.
    for spec in reversed(block_specs(run)):
        run.folder.delete(spec.key((block,)))


class WriterPool:
    """Threads that compress and write. `submit` waits while they are behind, which bounds the memory held."""

    def __init__(self, threads: int, backlog: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="stepstore-writer")
        self._room = threading.Semaphore(backlog)
        self._pending: set[Future[Any]] = set()

    def __enter__(self) -> "WriterPool":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()  # also after Ctrl-C: blocks that are already generated get their commits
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


@dataclass(frozen=True)
class _Piece:
    """Rows of one forward pass that fall in one tile. It shares the pass's array; nothing is copied until a flush."""

    values: np.ndarray
    rows: np.ndarray
    prompts: np.ndarray
    steps: np.ndarray
    ready: Callable[[], object]


def _encode(spec: ArraySpec, pieces: list[_Piece]) -> Iterator[bytes]:
    for piece in pieces:
        piece.ready()
    scratch = spec.blank(spec.chunks)  # every chunk of a tile has the same valid cells, so it is blanked once
    for index in arrays.grid(spec.object_shape[2:], spec.chunks[2:]):
        columns: Any = arrays.region(index, spec.chunks[2:])
        for piece in pieces:
            values = piece.values[piece.rows, *columns]
            scratch[piece.prompts, piece.steps, ..., : values.shape[-1]] = values
        yield spec.encode_chunk(scratch[..., : values.shape[-1]])


class BlockWriter:
    """Takes each prompt's steps in order, and the prompts in any order."""

    def __init__(self, run: Group, block: int, pool: WriterPool) -> None:
        self._run, self._block, self._pool = run, block, pool
        self.prompts = block_prompts(run, block)
        specs = block_specs(run)
        self._tiled = [spec for spec in specs if is_tiled(spec)]
        self._small = {spec.name: spec.blank(spec.chunks) for spec in specs if not is_tiled(spec)}
        self._tile_steps = (self._tiled or [run.specs["token"]])[0].chunks[1]
        self._n_steps = self._small["n_steps"][: len(self.prompts)]
        self._running = np.ones(len(self.prompts), bool)
        self._pieces: dict[int, dict[str, list[_Piece]]] = defaultdict(lambda: defaultdict(list))
        self._written: list[Future[Json]] = []
        self._cleared = pool.submit(self._clear)

    def add(
        self,
        values: Mapping[str, np.ndarray],
        rows: np.ndarray,
        prompts: np.ndarray,
        steps: np.ndarray,
        ready: Callable[[], object] = lambda: None,
    ) -> None:
        """Record `values[name][rows]` at these prompts and steps. `ready` returns once the values may be read."""
        local = prompts - self.prompts.start
        np.maximum.at(self._n_steps, local, steps + 1)
        for name in self._small.keys() & values.keys():
            self._small[name][local, steps] = values[name][rows]
        tiles, within = np.divmod(steps, self._tile_steps)
        for tile in np.unique(tiles).tolist():
            here = tiles == tile
            for spec in self._tiled:
                piece = _Piece(values[spec.name], rows[here], local[here], within[here], ready)
                self._pieces[tile][spec.name].append(piece)

    def end(self, prompt: int, completion: str, char_end: list[int], finish_reason: str) -> None:
        local = prompt - self.prompts.start
        self._small["completion"][local] = completion
        self._small["char_end"][local, : len(char_end)] = char_end
        self._small["finish_reason"][local] = finish_reason
        self._running[local] = False

    def flush(self) -> None:
        """Hand over the tiles that every prompt has left, and the commit once all have ended."""
        if self._running.any():
            self.flush_tiles(before=self._n_steps[self._running].min())
        else:
            self.flush_tiles(before=np.inf)
            self._pool.submit(self._commit)

    def flush_tiles(self, before: float) -> None:
        """Hand over the tiles held so far that lie wholly before a step. Nothing may be added to them afterwards."""
        for tile in sorted(tile for tile in self._pieces if (tile + 1) * self._tile_steps <= before):
            pieces = self._pieces.pop(tile)
            self._written += [self._pool.submit(self._write_tile, s, tile, pieces.pop(s.name)) for s in self._tiled]

    def wait_for_tiles(self) -> None:
        wait([future for future in self._written if not future.done()])

    def _is_overtaken(self) -> bool:
        """Whether another writer has committed this block, as when this one was taken for dead."""
        return self._run.folder.size(records.commit_key(self._block)) is not None

    def _clear(self) -> None:
        if not self._is_overtaken():
            clear_block(self._run, self._block)

    def _write_tile(self, spec: ArraySpec, tile: int, pieces: list[_Piece]) -> Json:
        self._cleared.result()
        if self._is_overtaken():
            return {}
        return put_object(self._run.folder, spec, (self._block, tile, 0, 0)[: len(spec.dims)], _encode(spec, pieces))

    def _commit(self) -> None:
        # The pool is first in, first out, so every job waited for here is already running or done.
        self._cleared.result()
        objects = {key: entry for future in self._written for key, entry in future.result().items()}
        folder = self._run.folder
        # A rival that began this block meanwhile has cleared these tiles, and will commit its own.
        if self._is_overtaken() or any(folder.size(key) != entry["size"] for key, entry in objects.items()):
            return
        for name, values in self._small.items():
            if name == "n_steps":
                folder.sync(objects)
            spec = self._run.specs[name]
            objects |= put_object(folder, spec, (self._block, 0)[: values.ndim], [spec.encode_chunk(values)])
        folder.sync([self._run.specs["n_steps"].key((self._block,))])
        commit = {"n_steps": self._n_steps.tolist(), "objects": objects}
        records.write_record(folder, records.commit_key(self._block), commit)
