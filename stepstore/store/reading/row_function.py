"""Calling a user's function of activations, whether it works on NumPy arrays or on torch tensors."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from stepstore.errors import StepstoreError, first_line


@dataclass(frozen=True)
class RowFunction:
    """Maps (row, unit) arrays to (row, feature) arrays of float32."""

    fn: Callable[[Any], Any]
    name: str
    takes_tensors: bool

    @classmethod
    def tried_on(cls, values: np.ndarray, fn: Callable[[Any], Any], name: str) -> "RowFunction":
        """Find out what `fn` takes. It gets tensors if it belongs to a torch module, or if it fails on an array."""
        function = cls(fn, name, takes_tensors=_module_of(fn) is not None)
        try:
            function._call(values.copy())
        except StepstoreError as error:
            if function.takes_tensors or "torch" not in sys.modules:
                raise
            function = cls(fn, name, takes_tensors=True)
            try:
                function._call(values.copy())
            except StepstoreError as second:
                # A function that is written for tensors fails on an array by its type, before it meets its real fault.
                shown = second if isinstance(error.__cause__, TypeError | AttributeError) else error
                raise shown from shown.__cause__
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's workers get their dataset by plain pickle, which cannot send a lambda.
        return _unpickled, (cloudpickle.dumps(self.fn), self.name, self.takes_tensors)

    def _call(self, values: np.ndarray) -> Any:
        try:
            return _with_tensors(self.fn, values) if self.takes_tensors else self.fn(values)
        except (StepstoreError, MemoryError):
            raise
        except Exception as error:
            raise StepstoreError(
                f"The function of {self.name!r} failed on (row, unit) values of shape {values.shape}: "
                f"{first_line(error)}."
            ) from error

    def __call__(self, values: np.ndarray) -> np.ndarray:
        result = self._call(values)
        features = _as_array(result)
        if features is None:
            raise StepstoreError(
                f"The function of {self.name!r} returned a {type(result).__name__} that is no array of real numbers; "
                "return one array or tensor of shape (row, feature)."
            )
        if features.ndim not in (1, 2) or len(features) != len(values) or not features.size:
            raise StepstoreError(
                f"The function of {self.name!r} returned the shape {features.shape} for values of shape "
                f"{values.shape}; return (row, feature), with one row for each that it gets."
            )
        with np.errstate(over="ignore"):  # The caller refuses values that are not finite.
            return np.require(features.reshape(len(values), -1), np.float32, ["C", "W"])


def _unpickled(fn: bytes, name: str, takes_tensors: bool) -> RowFunction:
    return RowFunction(cloudpickle.loads(fn), name, takes_tensors)


def _module_of(fn: Any) -> Any:
    """Return the torch module that `fn` is, or is a method of. Whoever has one has imported torch already."""
    torch, owner = sys.modules.get("torch"), getattr(fn, "__self__", fn)
    return owner if torch and isinstance(owner, torch.nn.Module) else None


def _with_tensors(fn: Callable[[Any], Any], values: np.ndarray) -> Any:
    import torch

    tensor, module = torch.from_numpy(values), _module_of(fn)
    for weight in module.parameters() if module is not None else ():
        if weight.is_floating_point():
            tensor = tensor.to(weight)
            break
    with torch.no_grad():
        return fn(tensor)


def _as_array(result: Any) -> np.ndarray | None:
    """Return what a function gave as an array, or None if it is no array of real numbers."""
    if hasattr(result, "top_indices"):  # sparsify's encoders return only the features that are active.
        result = result.top_acts.new_zeros(result.pre_acts.shape).scatter_(1, result.top_indices, result.top_acts)
    if isinstance(result, tuple):
        return None
    try:
        array = plain_array(result)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def plain_array(values: Any) -> np.ndarray:
    """Convert values to a dense NumPy array. They may be sparse, or a tensor of any precision on any device."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        values = tensor.float() if tensor.is_floating_point() else tensor
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)
