"""The editor and the recorder of one decode loop, as an engine uses them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from stepstore.extraction.generations.generation import Feed
from stepstore.extraction.hooks.attaching import Hook, attached
from stepstore.extraction.hooks.editor import Editor
from stepstore.extraction.hooks.recorder import Place, Recorder
from stepstore.extraction.model.anatomy import Anatomy
from stepstore.extraction.operations import Operation
from stepstore.extraction.recording import TEXT_ONLY, Recording


class ModelHooks:
    """All the hooks of one decode loop: an `Editor` that changes activations, and a `Recorder` that copies them.

    An engine attaches them once, and calls `begin` before each forward pass.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        device: torch.device,
        recording: Recording = TEXT_ONLY,
        operations: Sequence[Operation] = (),
        last: Sequence[Hook] = (),
        places: Mapping[str, Place] | None = None,
    ) -> None:
        """`last` are further hooks, which see the edited activations. `places` are captured too."""
        self.anatomy, self.device, self._last = anatomy, device, last
        self.editor = Editor(anatomy, device, operations)
        self.recorder = Recorder(anatomy, device, recording, operations, places or {})
        sites = [
            *(place.site for place in self.recorder.places.values()),
            *(operation.site for operation in operations),
        ]
        is_arithmetic = all(operation.kind != "apply" for operation in operations)
        self.needs_logits = recording.logprobs
        self.can_compile = self.needs_logits and is_arithmetic and not any(site.is_inside_attention for site in sites)
        """A compiled graph has neither the inside of attention, nor a user's edit, nor an early end."""

    def begin(self, feeds: Sequence[Feed], n_tokens: int, *, record: bool) -> None:
        """Get ready for a forward pass over these feeds, which have `n_tokens` rows with any padding."""
        self.recorder.begin(self.recorder.reused_buffers(n_tokens) if record else {})
        self.editor.operands = self.editor.operands_for(feeds, n_tokens)

    @contextmanager
    def attached(self) -> Iterator[None]:
        try:
            with attached(self.anatomy, [*self.recorder.hooks_around(self.editor.hooks()), *self._last]):
                yield
        finally:
            self.recorder.release()
