"""Bringing captured tensors to the host without holding up the next step."""

from collections.abc import Callable

import numpy as np
import torch

from stepstore.extract.tap import Captured


class HostTransfer:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, tensors: Captured) -> tuple[dict[str, np.ndarray], Callable[[], object]]:
        """Return host arrays, and a function that waits until they are filled."""
        if self._stream is None:
            return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}, lambda: None
        pinned = {name: torch.empty(t.shape, dtype=t.dtype, pin_memory=True) for name, t in tensors.items()}
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for name, tensor in tensors.items():
                pinned[name].copy_(tensor, non_blocking=True)
                tensor.record_stream(self._stream)  # so that the allocator does not reuse it mid-copy
        return {name: tensor.numpy() for name, tensor in pinned.items()}, self._stream.record_event().synchronize
