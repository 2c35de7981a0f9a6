"""Which arrays a run has, and how they are cut into chunks and packed into shards."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stepstore.selection.steps import PROMPT_START
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import PromptSteps
from stepstore.store.format.sites import SITES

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
LOGITS = ("logits", "top_token", "top_logit")
"""The arrays that hold a run's logits: the first, or the other two."""
PREFILL = "prefill"
"""The child group that holds a run's prompt positions. The names of its arrays start with this and a slash."""
PER_PROMPT_STEP = {name: kind for name, kind in PER_STEP.items() if name != "char_end"}
"""The small arrays of that group."""
CHUNK_BYTES = 1 << 20
_MOST_WAITING_TILES = 8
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
        rows = _tile_rows(width)
        blocks_in_batch = math.ceil(batch_size / min(32, rows // 8))
        prompts = min(n_prompts, batch_size // blocks_in_batch)
        return cls(prompts, min(max_steps, rows // prompts))


def _tile_rows(width: int) -> int:
    return int(min(256, 2 ** int(math.log2(max(8, CHUNK_BYTES // (4 * width))))))


def prompt_depth(prompt_steps: PromptSteps, sites: Iterable[str] = ()) -> int:
    """Return for how many positions before step 0 any of these sites is recorded, if the prompt is long enough."""
    is_whole = prompt_steps == "all" or any(site in SITES and SITES[site].covers_prompt for site in sites)
    return -PROMPT_START if is_whole else int(prompt_steps or 0)


@dataclass(frozen=True)
class Prefill:
    """The sizes of a run's prompt positions. They are aligned at their ends, so that the last one is step -1."""

    lengths: np.ndarray
    """How many positions of each prompt are recorded."""
    tile: Tile
    """Its prompts are only a part of a block."""
    prompt_steps: PromptSteps

    @classmethod
    def choose(
        cls, prompt_steps: PromptSteps, sites: Iterable[str], n_input: np.ndarray, width: int, block_size: int
    ) -> "Prefill | None":
        """Return the sizes, or None if no position is recorded.

        Prompts are read one after another, so a tile has few prompts and about as many steps as a prompt.
        """
        lengths = np.minimum(n_input.astype(np.int64) - 1, prompt_depth(prompt_steps, sites))
        if not (longest := int(lengths.max())):
            return None
        rows = _tile_rows(width)
        n_tiles = math.ceil(longest / min(rows, 2 ** math.ceil(math.log2(max(1, lengths.mean())))))
        steps = math.ceil(longest / n_tiles)
        # The writer holds the positions of a tile's first prompts until its last one is read.
        most = max(1, min(rows // steps, _MOST_WAITING_TILES * rows // longest))
        prompts = next(count for count in range(most, 0, -1) if block_size % count == 0)
        return cls(lengths, Tile(prompts, steps), prompt_steps)

    @property
    def n_steps(self) -> int:
        return int(self.lengths.max())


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
    prefill: Prefill | None = None

    @property
    def per_prompt(self) -> Mapping[str, str]:
        """The small arrays with one value for each prompt, and their types."""
        return ({"answer_step": "int32"} if self.has_reasoning else {}) | PER_PROMPT

    @property
    def band_size(self) -> int:
        """The number of prompts in a band, which is about a hundredth of the run, in whole blocks."""
        files_of_band = len(self.widths) + len(PER_STEP) + len(self.per_prompt) + 1
        files_of_band += len(self._prefill_widths) + len(PER_PROMPT_STEP) if self.prefill else 0
        n_bands = min(_MOST_BANDS, _MOST_FILES // files_of_band)
        return self.tile.prompts * math.ceil(self.n_prompts / self.tile.prompts / n_bands)

    def tiled_specs(self) -> list[ArraySpec]:
        """Return the large arrays, which have a vector for each step and are written tile by tile."""
        return [self._tiled(name, width, self.tile, self.max_steps) for name, width in self.widths.items()]

    @property
    def _prefill_widths(self) -> dict[str, int]:
        prompt_steps = self.prefill.prompt_steps if self.prefill else None
        return {name: width for name, width in self.widths.items() if prompt_depth(prompt_steps, [name])}

    def prefill_specs(self) -> list[ArraySpec]:
        """Return the large and the small arrays of the prompt positions."""
        if self.prefill is None:
            return []
        tile, n_steps = self.prefill.tile, self.prefill.n_steps
        tiled = [self._tiled(name, width, tile, n_steps) for name, width in self._prefill_widths.items()]
        return [
            replace(spec, name=in_prefill(spec.name)) for spec in (*tiled, *self._per_step(PER_PROMPT_STEP, n_steps))
        ]

    def band_specs(self) -> list[ArraySpec]:
        """Return all the arrays that are written band by band."""
        return [*self.tiled_specs(), *self.small_specs(), *self.prefill_specs()]

    def _tiled(self, name: str, width: int, tile_size: Tile, n_steps: int) -> ArraySpec:
        site, tile = SITES.get(name), (tile_size.prompts, tile_size.steps)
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
            name, "int32" if name == "top_token" else "float32", {"step": n_steps, **sizes}, (*tile, *chunk)
        )

    def small_specs(self) -> list[ArraySpec]:
        """Return the arrays with one value for each step or prompt, which are written once for each block."""
        per_prompt = [self._spec(name, kind, {}, (self.tile.prompts,)) for name, kind in self.per_prompt.items()]
        return [*self._per_step(PER_STEP, self.max_steps), *per_prompt]

    def _per_step(self, types: Mapping[str, str], n_steps: int) -> list[ArraySpec]:
        chunk = self.tile.prompts, min(n_steps, _SMALL_CHUNK_STEPS)
        return [self._spec(name, kind, {"step": n_steps}, chunk) for name, kind in types.items()]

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
        firsts = np.arange(0, self.n_prompts, self.band_size)
        n_files = len(firsts) * (len(self.per_prompt) + 1)
        for spec in (spec for spec in self.band_specs() if "step" in spec.dims):
            lengths = self.lengths_in(spec, n_steps)
            for longest in np.maximum.reduceat(lengths, firsts).tolist():
                n_files += len(cells_covering(steps_written(spec, longest), spec.object_shape[1]))
        return n_files

    def lengths_in(self, spec: ArraySpec, n_steps: np.ndarray) -> np.ndarray:
        """Return how many steps each prompt has in an array, given the lengths of the generations."""
        if self.prefill is None or not is_prefill(spec):
            return n_steps
        return prefill_lengths(spec, self.prefill.prompt_steps, self.prefill.lengths)


def _tiles_in_shard(n_tiles: int, chunks_per_tile: int) -> int:
    """Return how many of a block's tiles a shard spans. `chunks_per_tile` counts those of all the band's blocks."""
    for_small_index = min(_MOST_SHARD_TILES, _MOST_SHARD_CHUNKS // chunks_per_tile)
    for_few_files = math.ceil(n_tiles / _MOST_SHARDS_IN_BAND)
    return min(n_tiles, max(for_small_index, for_few_files))


def layer_dimension(name: str) -> str:
    """Name the dimension and coordinate of an array that has its own list of layers."""
    return f"{name}_layer"


def in_prefill(name: str) -> str:
    """Return the name of the array that has an array's prompt positions."""
    return f"{PREFILL}/{name}"


def is_prefill(spec: ArraySpec) -> bool:
    return spec.name.startswith(in_prefill(""))


def own_name(spec: ArraySpec) -> str:
    """Return an array's name within its own group."""
    return spec.name.removeprefix(in_prefill(""))


def first_step(spec: ArraySpec) -> int:
    """Return the step that an array has at index 0."""
    return -spec.shape[1] if is_prefill(spec) else 0


def prefill_lengths(spec: ArraySpec, prompt_steps: PromptSteps, n_positions: np.ndarray) -> np.ndarray:
    """Return how many steps each prompt has in an array of the prefill, given its positions before step 0."""
    depth = prompt_depth(prompt_steps, [own_name(spec)]) if is_tiled(spec) else spec.shape[1]
    return np.minimum(n_positions, min(depth, spec.shape[1]))


def steps_written(spec: ArraySpec, longest: int) -> range:
    """Return the indices along `step` that must be written, given the most steps that a chunk's prompts have."""
    count = longest if is_tiled(spec) else max(1, longest)
    return range(spec.shape[1] - count, spec.shape[1]) if is_prefill(spec) else range(count)


def cells_covering(indices: range, size: int) -> range:
    """Return the numbers of the chunks or shards of some size that hold these indices."""
    return range(indices[0] // size, indices[-1] // size + 1) if indices else range(0)


def is_tiled(spec: ArraySpec) -> bool:
    """Tell whether an array holds a vector for each step, and so is cut into tiles."""
    return len(spec.dims) > 2


def tile_of(specs: Mapping[str, ArraySpec], *, prefill: bool = False) -> Tile:
    """Return the tile of a run with these arrays, or of its prefill. With none tiled, it is a chunk of tokens."""
    tiled = (spec for spec in specs.values() if is_tiled(spec) and is_prefill(spec) == prefill)
    return Tile(*next(tiled, specs[in_prefill("token") if prefill else "token"]).chunks[:2])
