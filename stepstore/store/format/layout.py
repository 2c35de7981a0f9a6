"""Which arrays a run has, and how they are cut into chunks and packed into shards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stepstore.sites import SITES
from stepstore.store.format.arrays import ArraySpec, Index

PER_STEP = {
    "token": "int32",
    "token_logit": "float32",
    "token_logprob": "float32",
    "end_prob": "float32",
    "norm_scale": "float32",
    "char_end": "int32",
}
"""The small arrays with one value for each step, and their types. Every run has them."""
# n_steps is written last, since it tells plain Zarr readers that the rest of a block is there.
PER_PROMPT = {"completion": "string", "finish_reason": "string", "n_steps": "int32"}
"""The small arrays with one value for each prompt that every run has, and their types."""
CHUNK_BYTES = 1 << 20
_SMALL_CHUNK_STEPS = 256
# A kill loses the bands that are open, so there should be many. Each has a file in every array, so not too many.
_MOST_BANDS, _MOST_FILES = 100, 1_850
# Zarr's index has 16 bytes for every chunk that a shard could hold, so a shard must not span a large token limit.
_MOST_SHARD_TILES, _MOST_SHARD_CHUNKS = 512, 1 << 16
_MOST_SHARDS_IN_BAND = 96  # This keeps an array's folder under 10,000 files.


@dataclass(frozen=True)
class Tile:
    """The size of a tile, which is the prompts of one block over a range of steps."""

    prompts: int
    """The number of prompts in a block."""
    steps: int

    @classmethod
    def choose(cls, width: int, n_prompts: int, max_steps: int, batch_size: int) -> "Tile":
        """Choose a tile so that one layer of this width takes at most 1 MB, and whole blocks about fill a batch.

        A tile has few steps, because the writer holds it in memory and pads it past the end of each generation.
        """
        rows = min(256, 2 ** int(math.log2(max(8, CHUNK_BYTES // (4 * width)))))
        blocks_in_batch = math.ceil(batch_size / min(32, rows // 8))
        prompts = min(n_prompts, batch_size // blocks_in_batch)
        return cls(prompts, min(max_steps, rows // prompts))


@dataclass(frozen=True)
class RunLayout:
    """The sizes of a run that is about to be written, from which the specs of its arrays follow."""

    n_prompts: int
    max_steps: int
    tile: Tile
    widths: Mapping[str, int]
    """The width of each tiled array: the stored sites, and any of `edit`, `logits`, `top_token` and `top_logit`."""
    layers: Sequence[int]
    own_layers: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The layers of those arrays, such as `edit`, that hold other layers than the sites do."""
    has_reasoning: bool = False

    @property
    def per_prompt(self) -> Mapping[str, str]:
        """The small arrays with one value for each prompt, and their types."""
        return ({"answer_step": "int32"} if self.has_reasoning else {}) | PER_PROMPT

    @property
    def band_size(self) -> int:
        """The number of prompts in a band, which is about a hundredth of the run, in whole blocks."""
        files_of_band = len(self.widths) + len(PER_STEP) + len(self.per_prompt) + 1
        n_bands = min(_MOST_BANDS, _MOST_FILES // files_of_band)
        return self.tile.prompts * math.ceil(self.n_prompts / self.tile.prompts / n_bands)

    def tiled_specs(self) -> list[ArraySpec]:
        """Return the large arrays, which have a vector for each step and are written tile by tile."""
        return [self._tiled(name, width) for name, width in self.widths.items()]

    def _tiled(self, name: str, width: int) -> ArraySpec:
        site, tile = SITES.get(name), (self.tile.prompts, self.tile.steps)
        sizes: dict[str, int]
        if name in self.own_layers:
            sizes, chunk = {layer_dimension(name): len(self.own_layers[name]), "unit": width}, [1, width]
        elif site and site.has_layers:
            sizes, chunk = {"layer": len(self.layers), site.unit_dim: width}, [1, width]
        elif name == "logits":  # A tile of the whole vocabulary would be far too large for one chunk.
            sizes, chunk = {"vocab": width}, [math.ceil(width / math.ceil(4 * math.prod(tile) * width / CHUNK_BYTES))]
        else:
            sizes, chunk = {site.unit_dim if site else "rank": width}, [width]
        return self._spec(
            name, "int32" if name == "top_token" else "float32", {"step": self.max_steps, **sizes}, (*tile, *chunk)
        )

    def small_specs(self) -> list[ArraySpec]:
        """Return the arrays with one value for each step or prompt, which are written once for each block."""
        chunk = self.tile.prompts, min(self.max_steps, _SMALL_CHUNK_STEPS)
        return [
            *(self._spec(name, kind, {"step": self.max_steps}, chunk) for name, kind in PER_STEP.items()),
            *(self._spec(name, kind, {}, chunk[:1]) for name, kind in self.per_prompt.items()),
        ]

    def _spec(self, name: str, data_type: str, sizes: Mapping[str, int], chunks: Index) -> ArraySpec:
        """Return an array whose shards each hold one band over a range of steps. `sizes` leaves out the prompts."""
        counts = [
            math.ceil(size / chunk) for size, chunk in zip((self.band_size, *sizes.values()), chunks, strict=True)
        ]
        if "step" in sizes:
            n_blocks, n_tiles, *within_tile = counts
            counts[1] = _tiles_in_shard(n_tiles, n_blocks * math.prod(within_tile))
        shards = tuple(count * chunk for count, chunk in zip(counts, chunks, strict=True))
        shape = self.n_prompts, *sizes.values()
        return ArraySpec(name, ("prompt", *sizes), shape, data_type, chunks, None if shards == chunks else shards)

    def count_files(self, n_steps: np.ndarray) -> int:
        """Return how many files the bands of generations with these lengths take, their commits included."""
        longest = np.maximum.reduceat(n_steps, np.arange(0, self.n_prompts, self.band_size)).tolist()
        with_steps = [spec for spec in (*self.tiled_specs(), *self.small_specs()) if "step" in spec.dims]
        shards = sum(math.ceil(steps_written(spec, n) / spec.object_shape[1]) for spec in with_steps for n in longest)
        return shards + len(longest) * (len(self.per_prompt) + 1)


def _tiles_in_shard(n_tiles: int, chunks_per_tile: int) -> int:
    """Return how many of a block's tiles a shard spans. `chunks_per_tile` counts those of all the band's blocks."""
    for_small_index = min(_MOST_SHARD_TILES, _MOST_SHARD_CHUNKS // chunks_per_tile)
    for_few_files = math.ceil(n_tiles / _MOST_SHARDS_IN_BAND)
    return min(n_tiles, max(for_small_index, for_few_files))


def layer_dimension(name: str) -> str:
    """Name the dimension and coordinate of an array that has its own list of layers."""
    return f"{name}_layer"


def steps_written(spec: ArraySpec, longest: int) -> int:
    """Return how many steps an array's chunks cover in a block, given the length of its longest generation."""
    return longest if is_tiled(spec) else max(1, longest)


def is_tiled(spec: ArraySpec) -> bool:
    """Tell whether an array holds a vector for each step, and so is cut into tiles."""
    return len(spec.dims) > 2


def tile_of(specs: Mapping[str, ArraySpec]) -> Tile:
    """Return the tile of a run with these arrays. If no array is tiled, it is a chunk of the tokens."""
    return Tile(*next(filter(is_tiled, specs.values()), specs["token"]).chunks[:2])
