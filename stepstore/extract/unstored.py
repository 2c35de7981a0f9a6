"""The decode loop without a store, for searches and scores that need only the text."""

from collections.abc import Sequence

from stepstore.extract.decode import Decoder, Loop
from stepstore.extract.generation import Generation
from stepstore.extract.model import Model
from stepstore.extract.options import DEFAULT_NEW_TOKENS, Decoding


def generate_unstored(
    model: Model, generations: Sequence[Generation], decoding: Decoding, batch_size: int | None = None
) -> None:
    """Run the generations to their ends, in place. They are all replays, or none is."""
    if not generations:
        return
    longest = max(len(generation.input_ids) for generation in generations)
    max_steps = max(len(g.forced or ()) for g in generations) or decoding.max_new_tokens or DEFAULT_NEW_TOKENS
    operations = list(dict.fromkeys(operation for generation in generations for operation in generation.operations))
    batch_size = batch_size or model.fitting_batch(longest + max_steps, 0)
    loop = Loop(decoding, max_steps, longest, batch_size, operations=operations)
    Decoder(model, loop, lambda _: None).run(generations)
