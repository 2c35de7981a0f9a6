"""A hash that tells one set of weights from another, on whatever device they are."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn


def _digest(tensor: Tensor) -> bytes:
    data = tensor.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data.data).digest() + str(tensor.dtype).encode()


def _module_digest(part: nn.Module) -> bytes:
    with align_module_device(part):  # brings in weights that are offloaded
        tensors = list(part.parameters(recurse=False))
        weight = getattr(part, "_parameters", {}).get("weight")
        # bitsandbytes keeps the scales outside the parameters.
        scales = [getattr(getattr(weight, "quant_state", None), "absmax", None), getattr(weight, "SCB", None)]
        scales.append(getattr(getattr(part, "state", None), "SCB", None))
        digests = [_digest(tensor) for tensor in (*tensors, *[s for s in scales if s is not None][:1])]
    if hasattr(part, "lora_A"):
        lora = vars(part)
        digests.append(repr((list(lora["scaling"].values()), lora["_disable_adapters"])).encode())
        digests.append(repr([name in part.active_adapters for name in lora["scaling"]]).encode())  # type: ignore[operator]
    return b"".join(digests)


def fingerprint(module: nn.Module) -> str:
    """Hash the values in order. Names are left out, since transformers renames weights between releases."""
    is_offloaded = any(parameter.is_meta for parameter in module.parameters())
    with ThreadPoolExecutor(1 if is_offloaded else torch.get_num_threads()) as pool:
        return hashlib.sha256(b"".join(pool.map(_module_digest, module.modules()))).hexdigest()
