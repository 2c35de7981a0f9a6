"""Calling a user's function of activations, whether it works on NumPy arrays or on torch tensors."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, singledispatch
from typing import Any

import cloudpickle
import numpy as np

from stepstore.errors import StepstoreError, first_line
from stepstore.store.format.attributes import Json
from stepstore.store.reading.function_identity import contents_digest

# Real activations come in all these sizes, and a threshold shows only near its own.
_FIXED_SCALES = (0.01, 0.1, 0.3, 1, 3, 10, 100, 1000)


LinearLayers = Sequence[tuple[np.ndarray, np.ndarray]]
"""The (input, output) matrix and the bias of each layer of a network. ReLUs lie between them."""


@singledispatch
def linear_layers(fn: object) -> LinearLayers:
    """Return the layers of a direction or probe, which torch can then apply on any device. Others have none."""
    return ()


def fixed_rows(width: int) -> np.ndarray:
    """Return rows to try a function on, which are the same in every process and every release of NumPy."""
    draws = np.random.RandomState(0).standard_normal((2 * len(_FIXED_SCALES), width))
    return (draws * np.tile(_FIXED_SCALES, 2)[:, None]).astype(np.float32)


@dataclass(frozen=True)
class RowFunction:
    """Maps (row, unit) arrays to (row, feature) arrays of float32, and treats each row by itself."""

    fn: Callable[[Any], Any]
    name: str
    takes_tensors: bool
    n_units: int
    device: str = "cpu"
    """Where arrays are put for a function of tensors."""

    @classmethod
    def tried_on(
        cls,
        values: np.ndarray,
        fn: Callable[[Any], Any],
        name: str,
        device: str = "cpu",
        *,
        tensors_first: bool = False,
    ) -> "RowFunction":
        """Find out whether `fn` takes arrays or tensors, and refuse it if its rows depend on each other.

        A torch module gets tensors. Any other function is offered both, with the tensors on `device`.
        """
        if module_of(fn) is not None:
            offers = [True]
        elif "torch" in sys.modules:
            offers = [True, False] if tensors_first else [False, True]
        else:
            offers = [False]
        errors = []
        for takes_tensors in offers:
            function = cls(fn, name, takes_tensors, values.shape[1], device)
            try:
                function._call(values.copy())
            except StepstoreError as error:
                errors.append(error)
            else:
                function._check_rows_are_apart(values)
                return function
        # A function fails on the wrong kind of input by its type, before it meets its real fault.
        shown = errors[-1] if isinstance(errors[0].__cause__, TypeError | AttributeError) else errors[0]
        raise shown from shown.__cause__

    def on_tensors_if_alike(self, values: np.ndarray) -> "RowFunction":
        """Return the function for tensors, if it gives the same values with those. `std`, for one, does not."""
        other = replace(self, takes_tensors=True)
        with suppress(StepstoreError):
            if not _a_row_differs(other(values.copy()), self(values.copy()), 1e-5):
                return other
        return self

    def _check_rows_are_apart(self, values: np.ndarray) -> None:
        half = -(-len(values) // 2)
        features, fewer = self(values.copy()), self(values[:half].copy())
        if fewer.shape[1] != features.shape[1]:
            raise StepstoreError(
                f"The number of features that {self.name!r} returns depends on its rows; return (row, feature)."
            )
        beside_others = self(np.concatenate([values[:half], 3 * values[half:] + 1]))[:half]
        in_other_order = self(values[::-1].copy())[::-1]
        # A row rounds alike at the same place of a batch. Elsewhere, rounding can swap features at the edge of a top k.
        if (
            _a_row_differs(beside_others, features[:half], 1e-5)
            or _a_row_differs(in_other_order, features, 0.1)
            or _a_row_differs(fewer.reshape(1, -1), features[:half].reshape(1, -1), 0.05)
        ):
            raise StepstoreError(
                f"The function of {self.name!r} gives a row other values beside other rows, or at each call, so "
                "results would depend on the batches; treat each row by itself, and put a module into eval mode."
            )

    @cached_property
    def fingerprint(self) -> Json:
        """What tells this function from others, for `same_function`. It holds none of its code."""
        rows = fixed_rows(self.n_units)
        features = np.nan_to_num(self(rows.copy())).astype(np.float64)
        # The distance to a fixed point notices a changed sign, and no terms cancel in it.
        distances = np.linalg.norm(features - np.roll(fixed_rows(features.shape[1]), 1, axis=1), axis=1)
        contents = contents_digest(self.fn, lambda: self(rows.copy()))
        return {"contents": contents, "values": [float(f"{distance:.7g}") for distance in distances]}

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's workers get their dataset by plain pickle, which cannot send a lambda.
        return _unpickled, (cloudpickle.dumps(self.fn), self.name, self.takes_tensors, self.n_units, self.device)

    def of_tensor(self, tensor: Any) -> Any:
        """Call the function inside a forward pass. A function of tensors does not wait for the device."""
        if not self.takes_tensors:
            return tensor.new_tensor(self(tensor.cpu().numpy()))
        result = _with_all_features(_with_tensor(self.fn, tensor))
        return result.to_dense() if hasattr(result, "to_dense") else tensor.new_tensor(self._features(result, tensor))

    def with_gradient(self, tensor: Any) -> Any:
        """Call the function inside a pass that is differentiated, and refuse it if it would stop the gradients."""
        refusal = StepstoreError(
            f"No gradient passes through the function {self.name!r}; write it with torch alone, without no_grad."
        )
        try:
            result: Any = _with_tensor(self.fn, tensor, with_gradient=True) if self.takes_tensors else None
        except RuntimeError as error:
            raise refusal if "requires grad" in str(error) else error from error
        if not getattr(result, "requires_grad", False):
            raise refusal
        return result.to_dense()

    def _call(self, values: np.ndarray) -> Any:
        try:
            return _with_tensor(self.fn, values, self.device) if self.takes_tensors else self.fn(values)
        except (StepstoreError, MemoryError):
            raise
        except Exception as error:
            raise self.failure(values, error) from error

    def failure(self, values: Any, error: Exception) -> StepstoreError:
        """Return the error to raise for one that the function raised on an array or a tensor."""
        return StepstoreError(
            f"The function of {self.name!r} failed on (row, unit) values of shape {tuple(values.shape)}: "
            f"{first_line(error)}."
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self._features(self._call(values), values)

    def _features(self, result: Any, values: Any) -> np.ndarray:
        features = _as_array(result)
        if features is None:
            raise StepstoreError(
                f"The function of {self.name!r} returned a {type(result).__name__} that is no array of real numbers; "
                "return one array or tensor of shape (row, feature)."
            )
        if features.ndim not in (1, 2) or len(features) != len(values) or not features.size:
            raise StepstoreError(
                f"The function of {self.name!r} returned the shape {features.shape} for values of shape "
                f"{tuple(values.shape)}; return (row, feature), with one row for each that it gets."
            )
        with np.errstate(over="ignore"):  # The caller refuses values that are not finite.
            return np.require(features.reshape(len(values), -1), np.float32, ["C", "W"])


def _a_row_differs(a: np.ndarray, b: np.ndarray, share: float) -> bool:
    a, b = np.nan_to_num(a).astype(np.float64), np.nan_to_num(b).astype(np.float64)
    return a.shape != b.shape or bool((np.abs(a - b).sum(axis=1) > share * np.abs(b).sum(axis=1)).any())


def _unpickled(fn: bytes, *fields: Any) -> RowFunction:
    return RowFunction(cloudpickle.loads(fn), *fields)


def module_of(fn: Any) -> Any:
    """Return the torch module that `fn` is, or is a method of. Whoever has one has imported torch already."""
    torch, owner = sys.modules.get("torch"), getattr(fn, "__self__", fn)
    return owner if torch and isinstance(owner, torch.nn.Module) else None


def _with_tensor(fn: Callable[[Any], Any], values: Any, device: str | None = None, with_gradient: bool = False) -> Any:
    """Call a function of tensors. A module gets them in the precision and on the device of its weights."""
    import torch

    tensor, module = values if device is None else torch.from_numpy(values).to(device), module_of(fn)
    for weight in module.parameters() if module is not None else ():
        if weight.is_floating_point():
            tensor = tensor.to(weight)
            break
    with torch.set_grad_enabled(with_gradient):
        return fn(tensor)


def as_tensor(values: np.ndarray) -> Any:
    """Return an array as a tensor for a user's function, with its fractions in float32."""
    import torch

    return torch.from_numpy(values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values)


def _with_all_features(result: Any) -> Any:
    if hasattr(result, "top_indices"):  # sparsify's encoders return only the features that are active.
        return result.top_acts.new_zeros(result.pre_acts.shape).scatter_(1, result.top_indices, result.top_acts)
    return result


def _as_array(result: Any) -> np.ndarray | None:
    """Return what a function gave as an array, or None if it is no array of real numbers."""
    if isinstance(result := _with_all_features(result), tuple):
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
