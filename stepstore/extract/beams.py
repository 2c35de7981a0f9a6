"""Beam search, as `generate()` does it by default. It only finds the winners, which are then replayed and recorded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stepstore.extract.engine import Engine
from stepstore.extract.generation import Ending, Generation
from stepstore.extract.options import Decoding
from stepstore.extract.sampling import penalised


@dataclass
class _Search:
    root: Generation
    finished: list[tuple[float, list[int]]] = field(default_factory=list)
    """The best finished hypotheses by log-probability per token, best first."""
    last_beam: list[int] = field(default_factory=list)


def find_winners(engine: Engine, generations: Sequence[Generation], decoding: Decoding, ending: Ending) -> None:
    """Set each generation's forced tokens to its best hypothesis. The engine must be empty, with room for all beams."""
    searches = [_Search(generation) for generation in generations]
    search_of = {replace(search.root, tokens=[], char_end=[]): search for search in searches}
    engine.admit(list(search_of))
    totals = [0.0] * len(searches)
    while engine.active:
        beams = engine.active
        logits = engine.advance([1] * len(beams))["logits"]
        scores = penalised(logits.log_softmax(-1), beams, decoding.repetition_penalty)
        scores = (scores + torch.tensor(totals, device=scores.device)[:, None]).nan_to_num(-math.inf, neginf=-math.inf)
        parents, children, totals = [], {}, []
        for search in searches:
            rows = [row for row, beam in enumerate(beams) if search_of[beam] is search]
            for total, parent, child in _continue(search, [beams[r] for r in rows], scores[rows], decoding, ending):
                parents.append(rows[parent])
                children[child] = search
                totals.append(total)
        search_of = children
        engine.branch(parents, list(children))
    for search in searches:
        # Where every beam turned non-finite, replaying one step further meets that and says so.
        search.root.forced = search.finished[0][1] if search.finished else [*search.last_beam, 0]


def _continue(
    search: _Search, beams: list[Generation], scores: Tensor, decoding: Decoding, ending: Ending
) -> list[tuple[float, int, Generation]]:
    """One step of one prompt's search: the next beams with their totals and parents, or none if it is over."""
    if not beams:
        return []
    search.last_beam = beams[0].tokens
    best = scores.flatten().topk(min(max(2, 1 + len(ending.end_tokens)) * decoding.beams, scores.numel()))
    running = []
    for rank, (total, index) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
        if total == -math.inf:
            break
        parent, token = divmod(index, scores.shape[1])
        child = replace(beams[parent], tokens=beams[parent].tokens.copy(), char_end=beams[parent].char_end.copy())
        child.accept(token, ending)
        if not child.finish_reason:
            running.append((total, parent, child))
        elif rank < decoding.beams:
            search.finished.append((total / len(child.tokens), child.tokens))
    search.finished = sorted(search.finished, key=lambda hypothesis: -hypothesis[0])[: decoding.beams]
    is_full = len(search.finished) == decoding.beams
    if running and is_full and running[0][0] / len(running[0][2].tokens) <= search.finished[-1][0]:
        return []
    return running[: decoding.beams]
