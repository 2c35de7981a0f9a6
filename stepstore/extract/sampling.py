"""From raw logits to the next tokens: repetition penalty, temperature, top-k, top-p and the draw."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepstore.extract.generation import Generation
from stepstore.extract.options import Decoding

_LIKELY_NUCLEUS = 1024


def choose_tokens(logits: Tensor, generations: Sequence[Generation], decoding: Decoding) -> Tensor:
    """(generation, vocab) -> (generation). The logits are left as they are."""
    scores = penalised(logits, generations, decoding.repetition_penalty)
    if decoding.effective_temperature == 0:
        return scores.argmax(-1)
    scores = (scores - scores.amax(-1, keepdim=True)) / max(decoding.effective_temperature, 1e-30)
    if decoding.top_k is not None:
        lowest = scores.topk(min(decoding.top_k, scores.shape[1])).values[:, -1:]
        scores = scores.masked_fill(scores < lowest, -math.inf)
    if decoding.top_p is not None and decoding.top_p < 1:
        scores = scores.masked_fill(scores < _nucleus_floor(scores, decoding.top_p), -math.inf)
    return _draw(scores, [generation.random(decoding.seed) for generation in generations])


def penalised(scores: Tensor, generations: Sequence[Generation], penalty: float) -> Tensor:
    if penalty == 1:
        return scores
    seen = [list({*generation.input_ids, *generation.tokens}) for generation in generations]
    most = max(map(len, seen))
    index = torch.tensor([ids + ids[:1] * (most - len(ids)) for ids in seen], device=scores.device)
    values = scores.gather(1, index)
    return scores.scatter(1, index, torch.where(values < 0, values * penalty, values / penalty))


def _nucleus_floor(scores: Tensor, top_p: float) -> Tensor:
    """The score of the last token in the smallest set whose probability reaches top_p."""
    total = scores.logsumexp(-1, keepdim=True)
    for size in (min(_LIKELY_NUCLEUS, scores.shape[1]), scores.shape[1]):  # a full sort is seldom needed
        best = scores.topk(size).values
        short = ((best - total).exp().cumsum(-1, dtype=torch.float64) < top_p).sum(-1, keepdim=True)
        if short.max() < size:
            break
    return best.gather(1, short.clamp(max=size - 1))


def _draw(scores: Tensor, randoms: Sequence[np.random.Generator]) -> Tensor:
    """Gumbel-max twice: a group of tokens, then a token in it.

    Inverting the cumulative distribution would let the rounding of a different batch change the token far more
    often, and plain Gumbel-max needs a random number for every token of the vocabulary.
    """
    side = math.isqrt(scores.shape[1] - 1) + 1
    square = torch.nn.functional.pad(scores, (0, side * side - scores.shape[1]), value=-math.inf).view(-1, side, side)
    noise = torch.from_numpy(np.stack([random.gumbel(size=(2, side)) for random in randoms])).to(scores.device)
    group = (square.logsumexp(-1) + noise[:, 0]).argmax(-1)
    member = (square[torch.arange(len(square), device=scores.device), group] + noise[:, 1]).argmax(-1)
    return (group * side + member).clamp(max=scores.shape[1] - 1)
