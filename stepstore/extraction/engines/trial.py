"""Trying an engine on the text of the trace, in every way in which the decode loop feeds a model."""

from dataclasses import dataclass

import torch

from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.engines.base import Engine
from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.model.anatomy import Trace
from stepstore.extraction.model.loading import is_out_of_memory


@dataclass(frozen=True)
class Trial:
    """How an engine did against a plain forward pass."""

    error: float
    """The largest error of a pass's logits, as a share of their norm."""
    fault: str = "differs from a plain forward pass"


def try_engine(engine: Engine, trace: Trace, *, alone: bool = False) -> Trial:
    """Prefill, decode, replay and branch two texts of different lengths. `alone` only decodes one text."""
    ids, errors = trace.ids, []
    generations = [Generation(0, ids[:n], forced=ids[n:]) for n in (2, 4)]
    if alone or not engine.can_prefill_together(generations, 1):
        generations = [generations[1]] if alone else [generations[1], generations[1].fork()]

    def advance(*counts: int) -> None:
        counts = tuple(min(count, engine.longest_feed([len(ids)])) for count in counts)
        logits = engine.advance(counts)["logits"].float().cpu()
        pairs = list(zip(engine.active, counts, strict=True))
        expected = torch.cat([trace.logits[each.position : each.position + count] for each, count in pairs])
        errors.append(float((logits - expected).norm() / expected.norm()))
        for each, count in pairs:
            each.tokens += ids[each.length : each.length + count]

    try:
        with engine.running():
            engine.admit(generations)
            if alone:
                for _ in range(4):
                    advance(1)
            else:
                advance(2, 2)
                advance(1, 1)
                engine.branch([1, 0, 0], [generations[row].fork() for row in (1, 0, 0)])
                advance(*(len(ids) - each.position for each in engine.active))
    except Exception as error:  # A model that the engine does not suit may fail anywhere, with any error.
        if is_out_of_memory(error):
            raise StepstoreError(
                "The model leaves no memory to run in; pass `ModelSpec(device='auto')` or `ModelSpec.quantize`."
            ) from error
        return Trial(torch.inf, f"fails ({first_line(error)})")
    return Trial(float(torch.tensor(errors).nan_to_num(torch.inf).max()))
