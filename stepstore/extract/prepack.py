"""Float32 linear layers on a CPU, with weights laid out once for oneDNN: up to twice as fast at small batches."""

import ctypes
import platform
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


def _can_pack(part: nn.Module) -> bool:
    return (
        type(part) is nn.Linear
        and "forward" not in vars(part)
        and type(part.weight) is nn.Parameter
        and (part.weight.device.type, part.weight.dtype) == ("cpu", torch.float32)
        and bool(torch.backends.mkldnn.is_available())
    )


def pack(part: nn.Linear) -> None:
    weight = torch.ops.mkldnn._reorder_linear_weight(part.weight.detach(), 64)
    part.forward = partial(_linear, weight, part.bias)  # type: ignore[method-assign]


def _tidy_heap() -> None:
    """Have glibc give back the holes that the plain weights left."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def pack_in_place(parts: Collection[nn.Module]) -> None:
    """Pack for good and free the plain weights, in a model that nobody else holds."""
    for part in parts:
        if isinstance(part, nn.Linear) and _can_pack(part):
            pack(part)
            # Keeps the shape for code that asks, and poisons any that would compute with it.
            part.weight = nn.Parameter(torch.tensor(torch.nan).expand(part.weight.shape), requires_grad=False)
    _tidy_heap()


@contextmanager
def packed(parts: Collection[nn.Module]) -> Iterator[None]:
    """Use packed copies for a while, and leave the model as it was."""
    linears = [part for part in parts if isinstance(part, nn.Linear) and _can_pack(part)]
    # Freeing one large block teaches glibc to keep smaller ones, where it would fault their pages in at every layer.
    torch.empty(31 << 20, dtype=torch.uint8)
    try:
        for part in linears:
            pack(part)
        yield
    finally:
        for part in linears:
            vars(part).pop("forward", None)
