"""Edits on the user's own model, for as long as a `with` block lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stepstore.errors import require_model_extra
from stepstore.extraction.generations.generation import Feed, Generation
from stepstore.intervention.edits import Edits, Scope, resolve

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def editing(model: "nn.Module", edits: Edits, *, prompt_length: int | None = None) -> Iterator[None]:
    """Apply edits to a transformers model's forward passes and `generate()`. No hook is left behind.

    Pad on the left. The input of a call that starts a new sequence counts as its prompt; to edit generated
    positions in one pass over a finished text, give the padded `prompt_length`.
    """
    require_model_extra("Editing a model")
    from stepstore.extraction.engines.runner import evaluating, unwrapped
    from stepstore.extraction.hooks.attaching import attached
    from stepstore.extraction.hooks.editor import Editor
    from stepstore.extraction.model.anatomy import find_anatomy, trace_forward
    from stepstore.extraction.model.devices import device_of
    from stepstore.extraction.model.fingerprint import remembered_fingerprint

    module = unwrapped(model)
    with evaluating(module):
        anatomy = find_anatomy(module, trace_forward(module, module.config.get_text_config().vocab_size))
    scope = Scope(anatomy.sizes(), lambda: remembered_fingerprint(module))
    operations = resolve("", edits, scope).operations
    editor, sequence = Editor(anatomy, device_of(module), operations), _SequenceTracker(prompt_length)

    def before_pass(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
        cache = next((kwargs[key] for key in ("cache", "past_key_values") if kwargs.get(key) is not None), None)
        (n_rows, width), start = inputs.shape[:2], 0 if cache is None else int(cache.get_seq_length())
        prompt = [0] * sequence.prompt_length(inputs, start, is_cached=cache is not None)
        feeds = [Feed(Generation(row, prompt, 0, operations), start, width, row * width) for row in range(n_rows)]
        editor.operands = editor.operands_for(feeds, n_rows * width)

    # On the decoder, since peft calls the outer module's forward() past its hooks.
    decoder = module.get_decoder()
    with decoder.register_forward_pre_hook(before_pass, with_kwargs=True), attached(anatomy, editor.hooks()):
        yield


class _SequenceTracker:
    def __init__(self, given: int | None) -> None:
        self._given, self._length = given, 0
        self._previous: Any = None

    def prompt_length(self, inputs: Any, start: int, *, is_cached: bool) -> int:
        # Without a cache, generate() passes the whole text again with one more token, and may reorder its beams.
        previous, self._previous = self._previous, None if is_cached else inputs
        continues = (
            previous is not None
            and previous.shape == inputs[:, :-1].shape
            and previous[:, : self._length].equal(inputs[:, : self._length])
        )
        if not self._length or (start == 0 and not continues):
            self._length = start + inputs.shape[1]
        return self._given or self._length
