"""Applying edits to a model that the user runs themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stepstore.arguments.checks import require_model_extra
from stepstore.errors import StepstoreError
from stepstore.extraction.generations.generation import Feed, Generation
from stepstore.intervention.edits import Edits, resolve
from stepstore.intervention.scope import Scope
from stepstore.messages.notes import warn

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def editing(model: "nn.Module", edits: Edits, *, prompt_length: int | None = None) -> Iterator[None]:
    """Apply edits to your own transformers model, for the length of a `with` statement.

    They act on its forward passes and on `generate()`. Pad batches on the left. No hook is left behind.

    Args:
        model: A transformers model, with or without a peft adapter.
        edits: One edit or several.
        prompt_length: The padded length of the prompts. Give it to edit the generated positions in one pass over a
            finished text. By default, the input of a call that starts a new sequence counts as its prompt.

    Yields:
        Nothing. The edits apply until the `with` statement ends.

    Examples:
        >>> import torch, transformers
        >>> own = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> ids = torch.tensor([[40, 41, 42]])
        >>> with ss.editing(own, ss.Zero(ss.Target("mlp_out", 1), steps="all")):
        ...     edited = own(ids).logits
        >>> torch.equal(edited, own(ids).logits)
        False
    """
    require_model_extra("Editing a model")
    from stepstore.extraction.engines.runner import evaluating
    from stepstore.extraction.hooks.attaching import attached
    from stepstore.extraction.hooks.editor import Editor
    from stepstore.extraction.model.adapters import unwrapped
    from stepstore.extraction.model.anatomy import find_anatomy, trace_forward
    from stepstore.extraction.model.devices import device_of
    from stepstore.extraction.model.fingerprint import remembered_fingerprint

    if not hasattr(model, "named_modules"):
        raise StepstoreError("editing() takes a transformers model; of a LoadedModel, give its `.module`.")
    module = unwrapped(model)
    with evaluating(module):
        anatomy = find_anatomy(module, trace_forward(module, module.config.get_text_config().vocab_size))
    scope = Scope(anatomy.sizes(), lambda: remembered_fingerprint(module), device=str(device_of(module)))
    operations = resolve("", edits, scope).operations
    if any(operation.part for operation in operations):
        raise StepstoreError("editing() sees no text, so it cannot tell reasoning from answer; give a range of steps.")
    untouched = {(operation.site.name, operation.layer) for operation in operations}
    editor, sequence = Editor(anatomy, device_of(module), operations), _SequenceTracker(prompt_length)

    def before_pass(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
        cache = next((kwargs[key] for key in ("cache", "past_key_values") if kwargs.get(key) is not None), None)
        (n_rows, width), start = inputs.shape[:2], 0 if cache is None else int(cache.get_seq_length())
        prompt = [0] * sequence.prompt_length(inputs, start, is_cached=cache is not None)
        feeds = [Feed(Generation(row, prompt, 0, operations), start, width, row * width) for row in range(n_rows)]
        editor.operands = editor.operands_for(feeds, n_rows * width)
        untouched.difference_update(editor.operands)

    # The hook goes on the inner decoder, since peft calls the outer module's forward() without its hooks.
    decoder = module.get_decoder()
    with decoder.register_forward_pre_hook(before_pass, with_kwargs=True), attached(anatomy, editor.hooks()):
        yield
    if untouched:
        warn(f"The edit of {min(untouched)[0]} touched no position; choose other `steps=`, such as `steps='all'`.")


class _SequenceTracker:
    """Works out where the prompt ends, from the sequence of calls that the user's code makes to the model."""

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
