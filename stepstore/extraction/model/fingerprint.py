"""The fingerprint: a hash that tells one set of weights from another, on whatever device they are."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from stepstore.extraction.model.anatomy import plain_logits
from stepstore.machine.capacity import usable_cores
from stepstore.store.reading.function_identity import contents_digest, is_library_code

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


class _Hook(NamedTuple):
    """A function that the user has attached to a module, as an entry of one of the module's dicts."""

    part: int
    holder: dict[Any, Any]
    key: int | str
    idle: Callable[..., Any]
    """What would stand there to no effect."""


def _users_hooks(module: nn.Module) -> Iterator[_Hook]:
    """Yield the forward hooks that loading a model does not add, and any `forward` that the user has replaced."""
    for index, part in enumerate(module.modules()):
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            own = (key for key, hook in hooks.items() if _package_of(hook) not in _LOADERS)
            yield from (_Hook(index, hooks, key, lambda *_: None) for key in own)
        if (forward := vars(part).get("forward")) and not is_library_code(getattr(forward, "func", forward)):
            yield _Hook(index, vars(part), "forward", partial(type(part).forward, part))


def _package_of(hook: Any) -> str:
    return str(getattr(hook, "func", hook).__module__).partition(".")[0]


def hooks_digest(module: nn.Module, ids: list[int]) -> str:
    """Hash the user's own hooks if they change the logits. Those that only watch are no part of the model."""
    if not (hooks := list(_users_hooks(module))):
        return ""
    own, logits = [hook.holder[hook.key] for hook in hooks], plain_logits(module, ids)
    try:
        for hook in hooks:
            hook.holder[hook.key] = hook.idle
        are_idle = torch.equal(plain_logits(module, ids), logits)
    finally:
        for hook, function in zip(hooks, own, strict=True):
            hook.holder[hook.key] = function
    if are_idle:
        return ""
    hooked = [hook.part for hook in hooks]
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
