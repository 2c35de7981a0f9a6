"""The terms of a stored direct logit attribution, which lie side by side in one vector for each step."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepstore.store.format.sites import ATTN_OUT, EMBED, HEAD_OUT, LAYER_EMBED, MLP_OUT, ModelSizes, Site

DLA_ARRAYS = {"final": "dla_final", "none": "dla_none"}
"""The array that holds the attribution under each norm."""
TERM = "term"
"""The last dimension of those arrays."""
BIAS, ATTN_BIAS, EDITS = "bias", "attn_bias", "edit"


def attributed_sites(sizes: ModelSizes) -> list[Site]:
    """Return the sites that the terms are worked out from."""
    sites = [EMBED, HEAD_OUT, ATTN_OUT, MLP_OUT]
    return [*sites, LAYER_EMBED] if sizes.has_layer_embed else sites


@dataclass(frozen=True)
class DlaTerms:
    """A step's vector has the embedding and the bias, and then for each layer in turn its parts and its heads."""

    sizes: ModelSizes

    @property
    def parts(self) -> list[str]:
        """What each layer has besides its heads."""
        own_embedding = [LAYER_EMBED.name] if self.sizes.has_layer_embed else []
        return [ATTN_OUT.name, MLP_OUT.name, *own_embedding, EDITS, ATTN_BIAS]

    @property
    def heads(self) -> list[str]:
        return [f"head{head}" for head in range(max(self.sizes.n_heads))]

    @property
    def names(self) -> list[str]:
        layered = (f"{layer}.{part}" for layer in range(self.sizes.n_layers) for part in (*self.parts, *self.heads))
        return [EMBED.name, BIAS, *layered]

    def columns(self, parts: Sequence[str], layers: Sequence[int]) -> list[list[int]]:
        """Return where some parts or heads lie, by layer."""
        column_of = {name: column for column, name in enumerate(self.names)}
        return [[column_of[f"{layer}.{part}"] for part in parts] for layer in layers]
