"""The fingerprint: a hash that tells one set of weights from another, on whatever device they are."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from stepstore.extraction.model.anatomy import plain_logits
from stepstore.machine import usable_cores
from stepstore.store.reading.function_identity import contents_digest

_SAMPLED_VALUES = 256
_LOADERS = ("accelerate", "bitsandbytes", "peft", "torch", "transformers")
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
    signs = signs_of_change(module)
    if module not in _remembered or _remembered[module][0] != signs:
        _remembered[module] = signs, fingerprint(module)
    return _remembered[module][1]


def signs_of_change(module: nn.Module) -> list[object]:
    """Return something that is quick to find, and that differs after nearly any change to a module."""
    tensors = [*module.parameters(), *(buffer for part in module.modules() for buffer in _saved_buffers(part))]
    return [*map(_tensor_signs, tensors), *map(_adapter_state, module.modules())]


def _tensor_signs(parameter: Tensor) -> object:
    if parameter.is_meta:
        return None
    # torch counts in-place changes, but not those made through `.data`. A sample of the values catches most of those.
    values = parameter.data.reshape(-1)
    sample = values[:: len(values) // _SAMPLED_VALUES | 1].clone(memory_format=torch.contiguous_format)
    return parameter.data_ptr(), None if parameter.is_inference() else parameter._version, _digest(sample)


def _saved_buffers(part: nn.Module) -> list[Tensor]:
    named = part.named_buffers(recurse=False)
    return [buffer for name, buffer in named if name not in part._non_persistent_buffers_set and not buffer.is_meta]


def vocabulary_digest(tokenizer: Any, size: int) -> str:
    """Hash the tokens that a model with a vocabulary of this size can read."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(min(size, len(tokenizer)))))
    return hashlib.sha256(json.dumps(tokens, default=repr).encode()).hexdigest()


def _users_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Return the forward hooks that loading a model does not add, each as its dict and its key there."""
    found = (hooks for part in module.modules() for hooks in (part._forward_pre_hooks, part._forward_hooks))
    return [(hooks, key) for hooks in found for key, hook in hooks.items() if _package_of(hook) not in _LOADERS]


def _package_of(hook: Any) -> str:
    return str(getattr(hook, "func", hook).__module__).partition(".")[0]


def hooks_digest(module: nn.Module, ids: list[int]) -> str:
    """Hash the user's own hooks if they change the logits. Those that only watch are no part of the model."""
    if not (places := _users_hooks(module)):
        return ""
    own, logits = [hooks[key] for hooks, key in places], plain_logits(module, ids)
    try:
        for hooks, key in places:
            hooks[key] = lambda *_: None
        are_idle = torch.equal(plain_logits(module, ids), logits)
    finally:
        for (hooks, key), hook in zip(places, own, strict=True):
            hooks[key] = hook
    if are_idle:
        return ""
    hooked = [bool(_users_hooks(part)) for part in module.modules()]
    # The logits stand in for what a library's hook holds. They are rounded, since they depend on the processor.
    highest = [round(value, 2) for value in logits.amax(-1).tolist()]
    return contents_digest([hooked, highest, *own], lambda: plain_logits(module, ids))


def buffers_digest(module: nn.Module) -> str:
    """Hash what the fingerprint leaves out: the buffers that a checkpoint saves, and the settings of adapters."""
    hashed = hashlib.sha256()
    for part in module.modules():
        for buffer in _saved_buffers(part):
            hashed.update(_digest(buffer))
        if hasattr(part, "_disable_adapters"):
            state = getattr(part, "scaling", None), part._disable_adapters, part.active_adapters
            hashed.update(repr(state).encode())
    return hashed.hexdigest()
