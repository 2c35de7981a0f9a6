"""The decode loop without a store, for searches and scores that need only the text."""

from collections.abc import Sequence

from stepstore.extraction.decoding.loop import Loop, decode
from stepstore.extraction.decoding.memory import MemoryPlan
from stepstore.extraction.decoding.sink import Sink
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.options import DEFAULT_NEW_TOKENS, Decoding
from stepstore.text.reasoning import Marks


def generate_unstored(
    model: Model,
    generations: Sequence[Generation],
    decoding: Decoding,
    batch_size: int | None = None,
    end_tokens: Sequence[int] | None = None,
    sink: Sink | None = None,
    reasoning: Marks | None = None,
) -> None:
    """Run the generations to their ends, in place. They are all replays, or none is."""
    if not generations:
        return
    max_steps = max(len(g.forced or ()) for g in generations) or decoding.max_new_tokens or DEFAULT_NEW_TOKENS
    operations = list(dict.fromkeys(operation for generation in generations for operation in generation.operations))
    loop = Loop(
        decoding,
        max_steps,
        batch_size or MemoryPlan(model, 0).batch_size(),
        operations=operations,
        end_tokens=end_tokens,
        reasoning=reasoning,
    )
    decode(model, loop, ([generation] for generation in generations), sink or Sink())
