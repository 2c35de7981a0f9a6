"""Running a quantised model so that only its weights are rounded.

LLM.int8 rounds activations to 8 bits too, except for the units in which any token of the pass is large. So a token's
values would depend on other prompts and on later tokens. If every unit counts as large, only the weights are rounded.

On a processor with AVX-512 for bfloat16, a 4-bit layer repacks its weights for good at its first pass. Its kernel then
rounds to bfloat16 and has no gradient, so the values would depend on the processor, and `backward` would fail.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LARGE = 1e-4  # To bitsandbytes 0 means that no unit is large, and it compares in float16.
_REPACKS = "support_avx512bf16_for_cpu"


@contextmanager
def unrounded_activations(module: Any) -> Iterator[None]:
    """Keep the activations of any quantised layers as they are, for the length of a `with` statement."""
    parts = list(module.modules())
    settings: list[tuple[Any, str, Any]] = [
        *((part.state, "threshold", _LARGE) for part in parts if type(part).__name__ == "Linear8bitLt"),
        *((part, _REPACKS, False) for part in parts if _REPACKS in vars(part)),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    for setting in settings:
        setattr(*setting)
    try:
        yield
    finally:
        for setting in before:
            setattr(*setting)
