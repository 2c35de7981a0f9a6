"""Finding the order in which a model adds up its residual stream, so that a compact run can repeat the sum."""

from typing import Any

import torch

from stepstore.extraction.model.anatomy import Anatomy, Layer, Trace
from stepstore.store.format.attributes import Summation


def find_summation(anatomy: Anatomy, trace: Trace) -> Summation:
    """Return the summation that gives every layer's output bit for bit. If none does, its order is None."""

    def is_exact(summation: Summation, layer: Layer) -> bool:
        calls: Any = trace.calls
        terms = [(calls[part].output * anatomy.multiplier).to(anatomy.dtype) for part in (layer.attention, layer.mlp)]
        total = summation.total(calls[layer.module].input.to(anatomy.dtype), terms, torch.add)
        return torch.equal(total, calls[layer.module].output.to(anatomy.dtype))

    dtype = str(anatomy.dtype).removeprefix("torch.")
    known = Summation(dtype, "in_turn"), Summation(dtype, "terms_first")
    return next((each for each in known if all(is_exact(each, layer) for layer in anatomy.layers)), Summation(dtype))
