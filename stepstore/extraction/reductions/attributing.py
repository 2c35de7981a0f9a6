"""Direct logit attribution of each chosen token, during extraction."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from stepstore.extraction.engines.runner import Model
from stepstore.extraction.hooks.recorder import FINAL_STREAM, Captured, Place
from stepstore.extraction.model.devices import upload
from stepstore.extraction.operations import Operation, edited_layers
from stepstore.extraction.reductions.base import Reduction
from stepstore.reducing.heads import OutputProjection
from stepstore.store.format.array_records import EDIT
from stepstore.store.format.dla_terms import ATTN_BIAS, DLA_ARRAYS, EDITS, DlaTerms, attributed_sites
from stepstore.store.format.sites import EMBED, HEAD_OUT, Site


def _key(site: Site) -> str:
    return f"dla:{site.name}"


def _multiply(values: Tensor, matrix: Tensor) -> Tensor:
    """Multiply where the weights are, and in their precision."""
    return (values.to(matrix.device, matrix.dtype) @ matrix).to(values.device, torch.float32)


class Attributing(Reduction):
    """Gives the arrays of `DLA_ARRAYS`. Both norms are worked out together, along a leading dimension."""

    def __init__(self, model: Model, operations: Sequence[Operation]) -> None:
        sizes, readout, device = model.identity, model.readout, model.device
        self._sizes, self._readout = sizes, readout
        terms = DlaTerms(sizes)
        self._n_columns = len(terms.parts) + len(terms.heads)
        self._column = {part: column for column, part in enumerate(terms.parts)}
        self._sublayers = [site for site in attributed_sites(sizes) if site.name in terms.parts]
        layers = tuple(range(sizes.n_layers))
        self.places = {_key(site): Place(site, tuple(site.layers_among(layers))) for site in attributed_sites(sizes)}
        self._edited = edited_layers(operations)
        self._multiplier = model.anatomy.multiplier
        unembedding, bias = readout.unembedding()
        self._unembedding = unembedding.to(device) if unembedding.device.type == "cpu" else unembedding
        self._bias, self._gain, self._shift = (upload(x, device) for x in (bias, readout.norm.gain, readout.norm.bias))
        self._projections = [self._projection(model, layer) for layer in layers]
        # A layer's terms are scaled by that layer and all later ones, and what an edit adds only by the later ones.
        scales = [layer.stream_scale for layer in reversed(model.anatomy.layers)]
        self._surviving = upload(
            [*itertools.accumulate(scales, operator.mul, initial=1.0)][::-1], device, torch.float32
        )

    @staticmethod
    def _projection(model: Model, layer: int) -> OutputProjection:
        own, device, norms = model.anatomy.layers[layer], model.device, model.readout.post_norms
        weight, bias = model.readout.projection(own)
        if weight.device.type == "cpu":  # A CPU may emulate 16 bits, and a GPU is many times slower in 32.
            weight = weight.to(device, torch.float32 if device.type == "cpu" else model.anatomy.dtype)
        post_norm = (upload(norms[layer].gain, device), norms[layer].eps) if norms else None
        return OutputProjection(weight.T, upload(bias, device), own.n_heads, post_norm, _multiply)

    def __call__(self, captured: Captured, tokens: Tensor) -> Captured:
        readout, column, sizes = self._readout, self._column, self._sizes
        bare = self._unembedding.index_select(0, tokens.to(self._unembedding.device)).to(tokens.device, torch.float32)
        final = bare * self._gain
        vectors = torch.stack([final - final.mean(-1, keepdim=True) if readout.norm.is_centred else final, bare])

        terms = vectors.new_full((2, len(tokens), sizes.n_layers, self._n_columns), torch.nan)
        for site in self._sublayers:
            terms[..., column[site.name]] = _projected(captured[_key(site)], vectors)
        for layer, projection in enumerate(self._projections):
            values = captured[_key(HEAD_OUT)][:, layer, : sizes.head_units[layer]]
            own = terms[:, :, layer, column[ATTN_BIAS] :]
            own[..., 1 : 1 + projection.n_heads], own[..., 0] = projection.split(values, vectors)
        terms[..., column[ATTN_BIAS] :] *= self._multiplier
        terms *= self._surviving[:-1, None]
        terms[..., column[EDITS]] = 0
        if self._edited:
            for layer, added in zip(self._edited, _projected(captured[EDIT.name], vectors).unbind(-1), strict=True):
                terms[:, :, layer, column[EDITS]] = added * self._surviving[layer + 1]

        embed = _projected(captured[_key(EMBED)][:, None], vectors) * self._surviving[0]
        both = torch.cat([embed, torch.zeros_like(embed), terms.flatten(2)], dim=2)
        # The divisor comes last, since small vectors would lose their precision in float16.
        both[0] *= readout.logit_scale / readout.norm.divisor(captured[FINAL_STREAM].float())[:, None]
        both[0, :, 1] = readout.logit_scale * (bare @ self._shift + self._bias.index_select(0, tokens))
        return dict(zip((DLA_ARRAYS["final"], DLA_ARRAYS["none"]), both, strict=True))


def _projected(values: Tensor, vectors: Tensor) -> Tensor:
    """Map (row, layer, unit) values and (norm, row, unit) vectors to their (norm, row, layer) dot products."""
    return torch.einsum("rlu,nru->nrl", values.float(), vectors)
