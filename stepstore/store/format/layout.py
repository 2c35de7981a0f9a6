"""Which arrays a run has, and how they are cut into tiles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stepstore.sites import SITES
from stepstore.store.format.arrays import ArraySpec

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
"""The small arrays with one value for each prompt, and their types."""
CHUNK_BYTES = 1 << 20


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
    """The width of each tiled array: the recorded sites, and any of `edit`, `logits`, `top_token` and `top_logit`."""
    layers: Sequence[int]
    edit_layers: Sequence[int] = ()

    def tiled_specs(self) -> list[ArraySpec]:
        """Return the large arrays, which have a vector for each step and are written tile by tile."""
        return [self._tiled(name, width) for name, width in self.widths.items()]

    def _tiled(self, name: str, width: int) -> ArraySpec:
        extent, tile = (self.n_prompts, self.max_steps), (self.tile.prompts, self.tile.steps)

        def flat(last_dim: str, data_type: str = "float32") -> ArraySpec:
            return ArraySpec(name, ("prompt", "step", last_dim), (*extent, width), data_type, (*tile, width))

        def layered(layer_dim: str, depth: int, last_dim: str) -> ArraySpec:
            dims, shape = ("prompt", "step", layer_dim, last_dim), (*extent, depth, width)
            return ArraySpec(name, dims, shape, "float32", (*tile, 1, width), (*tile, depth, width))

        if site := SITES.get(name):
            return layered("layer", len(self.layers), site.unit_dim) if site.has_layers else flat(site.unit_dim)
        if name == "edit":
            return layered("edit_layer", len(self.edit_layers), "unit")
        if name == "logits":
            # A tile of the whole vocabulary would be far too large for one chunk.
            chunk = math.ceil(width / math.ceil(4 * math.prod(tile) * width / CHUNK_BYTES))
            return replace(flat("vocab"), chunks=(*tile, chunk), shards=(*tile, chunk * math.ceil(width / chunk)))
        return flat("rank", "int32" if name == "top_token" else "float32")

    def small_specs(self) -> list[ArraySpec]:
        """Return the arrays with one value for each step or prompt, which are written once for each block."""
        block, shape = self.tile.prompts, (self.n_prompts, self.max_steps)
        return [
            *(ArraySpec(name, ("prompt", "step"), shape, kind, (block, shape[1])) for name, kind in PER_STEP.items()),
            *(ArraySpec(name, ("prompt",), shape[:1], kind, (block,)) for name, kind in PER_PROMPT.items()),
        ]


def is_tiled(spec: ArraySpec) -> bool:
    """Tell whether an array holds a vector for each step, and so is cut into tiles."""
    return len(spec.dims) > 2


def tile_of(specs: Mapping[str, ArraySpec]) -> Tile:
    """Return the tile of a run with these arrays. If no array is tiled, the tile covers all steps."""
    return Tile(*next(filter(is_tiled, specs.values()), specs["token"]).chunks[:2])
