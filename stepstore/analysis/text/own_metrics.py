"""Metrics that users write themselves, as functions of one text."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError, first_line
from stepstore.selection.columns import PromptTable

Metric = Callable[..., Any]
OwnMetrics = Mapping[str, Metric] | Iterable[Metric] | Metric
BUILT_IN_METRICS = (
    *("words", "mae", "delta_cr", "rouge_l", "bleu_1", "bleu_2", "bleu", "perplexity", "logprob"),
    *("finished", "complete", "cut_off", "looping", "nonfinite"),
)


def named_metrics(given: OwnMetrics | None) -> dict[str, Metric]:
    """Check the metrics that a user gave, and name those that have no key after their functions."""
    if isinstance(given, Mapping):
        pairs = [(str(name), function) for name, function in given.items()]
    else:
        listed = (
            [] if given is None else given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in listed]
    named: dict[str, Metric] = {}
    for name, function in pairs:
        if not callable(function):
            raise StepstoreError(f"The metric {function!r} is no function; give one that maps a text to a number.")
        if name in named or name in BUILT_IN_METRICS:
            raise StepstoreError(f"There is a metric called {name!r} already; give yours in a dict, by other names.")
        named[name] = function
    return named


def columns_asked_for(function: Metric) -> list[str]:
    """Return the names of a metric's parameters after the first, unless they have defaults."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # Some built-in functions have no signature.
        return []
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [each.name for each in named if each.default is each.empty]


def own_metric(run: PromptTable, texts: np.ndarray, name: str, function: Metric) -> np.ndarray:
    """Call a metric on each text. Where it returns None, the value is NaN."""
    columns, values = {each: run.column(each).tolist() for each in columns_asked_for(function)}, []
    for index, (prompt, text) in enumerate(zip(run.prompts, texts, strict=True)):
        try:
            value = function(text, **{column: cells[index] for column, cells in columns.items()})
        except Exception as error:
            raise StepstoreError(
                f"The metric {name!r} failed on prompt {prompt} of {run}: {first_line(error)}."
            ) from error
        value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            shown = value if isinstance(value, numbers.Real) else f"a {type(value).__name__}"
            raise StepstoreError(
                f"The metric {name!r} returned {shown} for prompt {prompt} of {run}; return one finite number, or None "
                "to leave the text out."
            )
        values.append(np.nan if value is None else float(value))
    return np.array(values)
