"""The editor and the recorder of one decode loop, as an engine uses them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from stepstore.extract.anatomy import Anatomy
from stepstore.extract.editor import Editor
from stepstore.extract.generation import Feed
from stepstore.extract.hooks import attached
from stepstore.extract.operations import Operation
from stepstore.extract.recorder import Recorder, Watch


class Tap:
    def __init__(self, anatomy: Anatomy, device: torch.device, watch: Watch, operations: Sequence[Operation]) -> None:
        self._anatomy, self.device = anatomy, device
        self.editor, self.recorder = Editor(anatomy, device, operations), Recorder(anatomy, device, watch)

    def begin(self, feeds: Sequence[Feed], n_tokens: int, *, record: bool) -> None:
        """Get ready for a forward pass over these feeds, which have `n_tokens` rows with any padding."""
        self.recorder.begin(self.recorder.reused_buffers(n_tokens) if record else {})
        self.editor.operands = self.editor.operands_for(feeds, n_tokens)

    @contextmanager
    def attached(self) -> Iterator[None]:
        try:
            with attached(self._anatomy, self.recorder.hooks_around(self.editor.hooks())):
                yield
        finally:
            self.recorder.release()
