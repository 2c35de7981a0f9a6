"""The decode loop without a store, for searches and scores that need only the text."""

from collections.abc import Sequence

from stepstore.extract.decode import Loop, decode
from stepstore.extract.generation import Generation
from stepstore.extract.memory import MemoryPlan
from stepstore.extract.model import Model
from stepstore.extract.options import DEFAULT_NEW_TOKENS, Decoding
from stepstore.extract.sink import Sink


def generate_unstored(
    model: Model, generations: Sequence[Generation], decoding: Decoding, batch_size: int | None = None
) -> None:
    """Run the generations to their ends, in place. They are all replays, or none is."""
    if not generations:
        return
    max_steps = max(len(g.forced or ()) for g in generations) or decoding.max_new_tokens or DEFAULT_NEW_TOKENS
    operations = list(dict.fromkeys(operation for generation in generations for operation in generation.operations))
    loop = Loop(decoding, max_steps, batch_size or MemoryPlan(model, 0).batch_size(), operations=operations)
    decode(model, loop, ([generation] for generation in generations), Sink())
