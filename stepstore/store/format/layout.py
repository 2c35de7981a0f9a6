"""Which arrays a run has, and how they are cut into tiles."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stepstore.errors import StepstoreError, require_choice
from stepstore.store.format.arrays import ArraySpec, Json

# Each site and the name of its last dimension. All but `embed` have a layer dimension too.
SITES = {
    "attn_out": "unit",
    "resid_mid": "unit",
    "mlp_out": "unit",
    "resid_post": "unit",
    "head_out": "head_unit",
    "embed": "unit",
    "mlp_hidden": "neuron",
}
DEFAULT_SITES = tuple(site for site in SITES if site != "mlp_hidden")
STREAM_SITES = ("resid_mid", "resid_post")
PER_STEP = {
    "token": "int32",
    "token_logit": "float32",
    "token_logprob": "float32",
    "end_prob": "float32",
    "norm_scale": "float32",
    "char_end": "int32",
}
# n_steps is last, since it tells plain Zarr readers that the rest of a block is there.
PER_PROMPT = {"completion": "string", "finish_reason": "string", "n_steps": "int32"}
COLUMN_PREFIX = "col_"
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Tile:
    prompts: int
    """Prompts in a block."""
    steps: int

    @classmethod
    def choose(cls, width: int, n_prompts: int, max_steps: int, batch_size: int) -> "Tile":
        """A chunk of at most 1 MB. Few steps keep both the writer's memory and the padding past an end small."""
        rows = min(256, 2 ** int(math.log2(max(8, CHUNK_BYTES // (4 * width)))))
        blocks_in_batch = math.ceil(batch_size / min(32, rows // 8))
        prompts = min(n_prompts, batch_size // blocks_in_batch)
        return cls(prompts, min(max_steps, rows // prompts))


@dataclass(frozen=True)
class RunLayout:
    n_prompts: int
    max_steps: int
    tile: Tile
    widths: Mapping[str, int]
    """The last dimension of each recorded site, and of `edit`, `logits`, `top_token` and `top_logit` if present."""
    layers: Sequence[int]
    edit_layers: Sequence[int] = ()

    def tiled_specs(self) -> list[ArraySpec]:
        return [self._tiled(name, width) for name, width in self.widths.items()]

    def _tiled(self, name: str, width: int) -> ArraySpec:
        extent, tile = (self.n_prompts, self.max_steps), (self.tile.prompts, self.tile.steps)
        dims = ("prompt", "step")
        if name == "logits":
            pieces = math.ceil(4 * math.prod(tile) * width / CHUNK_BYTES)
            chunk = math.ceil(width / pieces)
            shard = chunk * math.ceil(width / chunk)
            return ArraySpec(name, (*dims, "vocab"), (*extent, width), "float32", (*tile, chunk), (*tile, shard))
        if name in ("embed", "top_token", "top_logit"):
            data_type = "int32" if name == "top_token" else "float32"
            return ArraySpec(name, (*dims, SITES.get(name, "rank")), (*extent, width), data_type, (*tile, width))
        layer_dim, depth = ("edit_layer", len(self.edit_layers)) if name == "edit" else ("layer", len(self.layers))
        all_dims, shape = (*dims, layer_dim, SITES.get(name, "unit")), (*extent, depth, width)
        return ArraySpec(name, all_dims, shape, "float32", (*tile, 1, width), (*tile, depth, width))

    def small_specs(self) -> list[ArraySpec]:
        block, shape = self.tile.prompts, (self.n_prompts, self.max_steps)
        return [
            *(ArraySpec(name, ("prompt", "step"), shape, kind, (block, shape[1])) for name, kind in PER_STEP.items()),
            *(ArraySpec(name, ("prompt",), shape[:1], kind, (block,)) for name, kind in PER_PROMPT.items()),
        ]


def is_tiled(spec: ArraySpec) -> bool:
    return len(spec.dims) > 2


def tile_of(specs: Mapping[str, ArraySpec]) -> Tile:
    """The tile of a run with these arrays. Without activations, it spans all steps."""
    return Tile(*next(filter(is_tiled, specs.values()), specs["token"]).chunks[:2])


def site_width(model: Json, site: str, layer: int) -> int:
    """From a run's `model` attribute. Where layers differ, an array is as wide as the widest and padded with 0."""
    own = {"head_out": "head_units", "mlp_hidden": "neurons"}.get(site)
    return int(model[own][layer] if own else model["width"])


def resolve_sites(sites: str | Iterable[str]) -> list[str]:
    """Known sites, once each and in the format's order."""
    names = [sites] if isinstance(sites, str) else list(sites)
    if names == ["none"]:
        return []
    for name in names:
        require_choice("site", name, SITES)
    return [site for site in SITES if site in names]


def resolve_layers(layers: int | Iterable[int] | None, n_layers: int) -> list[int]:
    """True layer numbers, once each and in order. Negative ones count back from the model's last layer."""
    if layers is None:
        return list(range(n_layers))
    wanted = list(layers) if isinstance(layers, Iterable) else [layers]
    if not wanted:
        raise StepstoreError("The list of layers is empty; name at least one.")
    for layer in wanted:
        if not -n_layers <= layer < n_layers:
            raise StepstoreError(f"The model has no layer {layer}; use 0 to {n_layers - 1}, or -1 for the last.")
    return sorted({int(layer) % n_layers for layer in wanted})
