"""Running a model with 8-bit weights so that a token's values depend only on the text before it.

LLM.int8 rounds activations to 8 bits too, except for the units in which any token of the pass is large. So a token's
values would depend on other prompts and on later tokens. If every unit counts as large, only the weights are rounded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LARGE = 1e-4  # To bitsandbytes 0 means that no unit is large, and it compares in float16.


@contextmanager
def unrounded_activations(module: Any) -> Iterator[None]:
    """Keep the activations of any 8-bit layers as they are, for the length of a `with` statement."""
    states = [part.state for part in module.modules() if type(part).__name__ == "Linear8bitLt"]
    thresholds = [state.threshold for state in states]
    for state in states:
        state.threshold = _LARGE
    try:
        yield
    finally:
        for state, threshold in zip(states, thresholds, strict=True):
            state.threshold = threshold
