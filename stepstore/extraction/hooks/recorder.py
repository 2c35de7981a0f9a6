"""The hooks that copy a forward pass's activations into buffers on the device, in the model's own precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from stepstore.errors import StepstoreError
from stepstore.extraction.hooks.attaching import Hook
from stepstore.extraction.model.anatomy import Anatomy
from stepstore.extraction.model.devices import allocate
from stepstore.store.format.layout import SITES, STREAM_SITES

Captured = dict[str, Tensor]
"""(token, layer, unit) or (token, unit) values, by the name of their array."""
FINAL_STREAM = "final"
"""The stream after the last layer. It is always captured, since `norm_scale` comes from it."""


@dataclass(frozen=True)
class Watch:
    """What a recorder captures."""

    widths: Mapping[str, int] = field(default_factory=dict)
    """The width of each site, and of `edit`."""
    layers: Sequence[int] = ()
    edit_layers: Sequence[int] = ()


class Recorder:
    def __init__(self, anatomy: Anatomy, device: torch.device, watch: Watch) -> None:
        self._anatomy, self._device, self._watch = anatomy, device, watch
        self._reused: Captured = {}
        self._unedited: Tensor = torch.empty(0)
        self.buffers: Captured = {}
        """Where the next forward pass is captured. Nothing is if this is empty."""

    def new_buffers(self, n_tokens: int) -> Captured:
        watch, buffers = self._watch, {}
        for name, width in {**watch.widths, FINAL_STREAM: self._anatomy.width}.items():
            depth = {"embed": (), FINAL_STREAM: (), "edit": (len(watch.edit_layers),)}.get(name, (len(watch.layers),))
            # The difference between two 16-bit numbers may need more bits. Zeros pad layers that are narrower.
            dtype = torch.float32 if name == "edit" else self._anatomy.dtype
            buffers[name] = allocate((n_tokens, *depth, width), dtype, self._device).zero_()
        return buffers

    def begin(self, buffers: Captured) -> None:
        self.buffers = buffers
        if "edit" in buffers:
            buffers["edit"].zero_()

    def reused_buffers(self, n_tokens: int) -> Captured:
        """Buffers that the pass after this one overwrites."""
        if len(self._reused.get(FINAL_STREAM, ())) < n_tokens:
            self._reused = self.new_buffers(n_tokens)
        return {name: buffer[:n_tokens] for name, buffer in self._reused.items()}

    def release(self) -> None:
        self._reused, self.buffers, self._unedited = {}, {}, torch.empty(0)

    def hooks_around(self, edits: Sequence[Hook]) -> list[Hook]:
        """The hooks of the edits, and around them those that record the edited values and what the edits added."""
        watch = self._watch
        in_stream = [hook for hook in edits if hook.site in STREAM_SITES and "edit" in watch.widths]
        hooks = [*(Hook(hook.site, hook.layer, self._remember) for hook in in_stream), *edits]
        for hook in in_stream:
            hooks.append(Hook(hook.site, hook.layer, partial(self._record_edit, watch.edit_layers.index(hook.layer))))
        for site in SITES.keys() & watch.widths.keys():
            columns = {0: None} if site == "embed" else {layer: index for index, layer in enumerate(watch.layers)}
            hooks += [Hook(site, layer, partial(self._record, site, column)) for layer, column in columns.items()]
        return [*hooks, Hook("resid_post", len(self._anatomy.layers) - 1, partial(self._record, FINAL_STREAM, None))]

    def _record(self, name: str, column: int | None, x: Tensor) -> None:
        if not self.buffers:
            return
        buffer, width = self.buffers[name], x.shape[-1]
        if x.dtype != buffer.dtype and buffer.dtype != torch.float32:
            raise StepstoreError(f"The model now computes in {x.dtype}, not {buffer.dtype}; load it again.")
        (buffer if column is None else buffer[:, column, :width]).copy_(x.reshape(-1, width))

    def _remember(self, x: Tensor) -> None:
        self._unedited = x

    def _record_edit(self, column: int, x: Tensor) -> None:
        if self.buffers:
            added = (x.float() - self._unedited.float()).reshape(-1, self._anatomy.width)
            self.buffers["edit"][:, column].add_(added.to(self._device))
