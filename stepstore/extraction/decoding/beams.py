"""Beam search with transformers' defaults. It only finds the winning texts, which are then replayed and recorded."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from stepstore.extraction.decoding.sampling import RepetitionPenalty
from stepstore.extraction.engines.base import Engine
from stepstore.extraction.generations.generation import Ending, Generation
from stepstore.extraction.model.devices import upload
from stepstore.extraction.options import Decoding

_Candidate = tuple[float, int, int]
"""A continuation's total log-probability, the row of its beam in the batch, and its token."""


@dataclass(eq=False)
class _Search:
    """The beam search for one prompt."""

    root: Generation
    finished: list[tuple[float, list[int]]] = field(default_factory=list)
    """The best finished hypotheses, each with its mean log-probability per token. The best comes first."""


def find_winners(
    engine: Engine,
    generations: Sequence[Generation],
    decoding: Decoding,
    ending: Ending,
    fits: Callable[[Engine, Sequence[Generation]], bool],
) -> None:
    """Set each generation's forced tokens to its best hypothesis. The engine must be empty.

    If the beams outgrow the cache, the last searches are given up. Their `forced` stays None, for a later call.
    """
    search_of = {generation.fork(): _Search(generation) for generation in generations}
    penalty, totals = RepetitionPenalty(decoding.repetition_penalty), [0.0] * len(generations)
    n_candidates = max(2, 1 + len(ending.end_tokens)) * decoding.beams
    engine.admit(list(search_of))
    while beams := engine.active:
        scores = penalty.apply(engine.advance([1] * len(beams))["logits"].float().log_softmax(-1), beams)
        scores = (scores + upload(totals, scores.device)[:, None]).nan_to_num(-math.inf, neginf=-math.inf)
        best = scores.topk(min(n_candidates, scores.shape[1]))
        candidates: dict[_Search, list[_Candidate]] = defaultdict(list)
        for row, pairs in enumerate(torch.stack([best.values, best.indices.float()], dim=-1).tolist()):
            candidates[search_of[beams[row]]] += [(total, row, int(token)) for total, token in pairs]
        continued = {}
        for search, own in candidates.items():
            ranked = sorted(own, key=lambda candidate: -candidate[0])[:n_candidates]
            if following := _continue(search, beams, ranked, decoding, ending):
                continued[search] = following
            else:  # If every beam turned non-finite, the replay goes one step further, and so ends as `nonfinite`.
                search.root.forced = search.finished[0][1] if search.finished else [*beams[own[0][1]].tokens, 0]
        while len(continued) > 1 and not fits(engine, [child for each in continued.values() for _, _, child in each]):
            continued.popitem()
        search_of = {child: search for search, following in continued.items() for _, _, child in following}
        totals = [total for following in continued.values() for total, _, _ in following]
        parents = [row for following in continued.values() for _, row, _ in following]
        penalty.branch(parents, list(search_of))
        engine.branch(parents, list(search_of))


def _continue(
    search: _Search, beams: Sequence[Generation], ranked: Sequence[_Candidate], decoding: Decoding, ending: Ending
) -> list[tuple[float, int, Generation]]:
    """Take one step of one prompt's search. Return the next beams, each with its total and its parent's row.

    Return an empty list if the search is over.
    """
    running: list[tuple[float, int, Generation]] = []
    for rank, (total, row, token) in enumerate(ranked):
        if total == -math.inf or len(running) == decoding.beams:
            break
        child = beams[row].fork()
        child.accept(token, ending)
        if not child.finish_reason:
            running.append((total, row, child))
        elif rank < decoding.beams:
            search.finished.append((total / len(child.tokens), child.tokens))
    search.finished = sorted(search.finished, key=lambda hypothesis: -hypothesis[0])[: decoding.beams]
    is_full = len(search.finished) == decoding.beams
    if running and is_full and running[0][0] / len(running[0][2].tokens) <= search.finished[-1][0]:
        return []
    return running
