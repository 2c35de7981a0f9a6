"""Edits in the form that the decode loop applies: one of four operations, at one place, on a range of steps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stepstore.extraction.options import Recording
from stepstore.sites import MLP_OUT, Site

# What leaves a value as it is. A NaN in a replacement means "keep this unit".
NEUTRAL = {"multiply": 1.0, "add": 0.0, "replace": np.nan, "project": 0.0}
PROMPT_START = -(2**31)
NEVER = 2**31


@dataclass(frozen=True)
class Positions:
    """Tokens that an operation is about to change."""

    prompt: np.ndarray
    step: np.ndarray
    """0 at the last prompt position, and negative before it."""
    words_before: Callable[[], np.ndarray]
    """For each, the number of words that were written before its step."""


@dataclass(frozen=True, eq=False)
class Operation:
    site: Site
    layer: int
    kind: Literal["multiply", "add", "replace", "project"]
    operand: np.ndarray | Callable[[Positions], np.ndarray]
    """(unit) for all positions alike, or a function that gives (position, unit). For `project`, a unit vector."""
    start: int = 1
    stop: int = NEVER


def edit_layers(recording: Recording, operations: Iterable[Operation]) -> list[int]:
    """Return the layers of the array `edit`, which holds what edits added directly to the residual stream.

    DLA needs that array to make its terms add up. It needs `mlp_out` too, so without that site there is no such array.
    """
    if MLP_OUT.name not in recording.sites:
        return []
    return sorted({operation.layer for operation in operations if operation.site.is_summed_stream})
