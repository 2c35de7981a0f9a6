"""The fingerprint: a hash that tells one set of weights from another, on whatever device they are."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from stepstore.machine import usable_cores

_SAMPLED_VALUES = 256
_remembered: WeakKeyDictionary[nn.Module, tuple[object, str]] = WeakKeyDictionary()


def _digest(tensor: Tensor) -> bytes:
    data = tensor.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data.data).digest() + str(tensor.dtype).encode()


def _module_digest(part: nn.Module) -> bytes:
    with align_module_device(part):  # This loads the weights if they are offloaded.
        tensors = list(part.parameters(recurse=False))
        weight = getattr(part, "_parameters", {}).get("weight")
        # bitsandbytes keeps the scales outside the parameters.
        scales = [getattr(getattr(weight, "quant_state", None), "absmax", None), getattr(weight, "SCB", None)]
        scales.append(getattr(getattr(part, "state", None), "SCB", None))
        digests = [_digest(tensor) for tensor in (*tensors, *[s for s in scales if s is not None][:1])]
    return b"".join(digests) + _adapter_state(part)


def _adapter_state(part: Any) -> bytes:
    if not hasattr(part, "lora_A"):
        return b""
    active = [name in part.active_adapters for name in part.scaling]
    return (repr((list(part.scaling.values()), part._disable_adapters)) + repr(active)).encode()


def fingerprint(module: nn.Module) -> str:
    """Hash all the weights in order. Their names are left out, since transformers renames them between releases."""
    is_offloaded = any(parameter.is_meta for parameter in module.parameters())
    with ThreadPoolExecutor(1 if is_offloaded else min(8, usable_cores())) as pool:
        return hashlib.sha256(b"".join(pool.map(_module_digest, module.modules()))).hexdigest()


def remembered_fingerprint(module: nn.Module) -> str:
    """Return the fingerprint, and hash again only if the weights seem to have changed.

    This shortcut can miss a change, so its result is used only to check edits, and is never written to a store.
    """
    signs = [*map(_signs_of_change, module.parameters()), *map(_adapter_state, module.modules())]
    if module not in _remembered or _remembered[module][0] != signs:
        _remembered[module] = signs, fingerprint(module)
    return _remembered[module][1]


def _signs_of_change(parameter: Tensor) -> object:
    if parameter.is_meta:
        return None
    # torch counts in-place changes, but not those made through `.data`. A sample of the values catches most of those.
    values = parameter.data.reshape(-1)
    sample = values[:: len(values) // _SAMPLED_VALUES | 1].clone(memory_format=torch.contiguous_format)
    return parameter.data_ptr(), None if parameter.is_inference() else parameter._version, _digest(sample)


def buffers_digest(module: nn.Module) -> str:
    """Hash what the fingerprint leaves out: the buffers that a checkpoint saves, and the settings of adapters."""
    hashed = hashlib.sha256()
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False):
            if name not in part._non_persistent_buffers_set and not buffer.is_meta:
                hashed.update(_digest(buffer))
        if hasattr(part, "_disable_adapters"):
            state = getattr(part, "scaling", None), part._disable_adapters, part.active_adapters
            hashed.update(repr(state).encode())
    return hashed.hexdigest()
