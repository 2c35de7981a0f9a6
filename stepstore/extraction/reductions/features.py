"""A user's function of a site, during extraction."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stepstore.errors import StepstoreError
from stepstore.extraction.hooks.recorder import Captured, Place
from stepstore.extraction.model.devices import device_of, upload
from stepstore.extraction.model.loading import is_out_of_memory
from stepstore.extraction.reductions.base import FINITE, Reduction
from stepstore.store.reading.derived_sites import DerivedSite
from stepstore.store.reading.row_function import LinearLayers, RowFunction, linear_layers, module_of


class Featuring(Reduction):
    """Gives the arrays of one stored `FeatureSite`."""

    def __init__(self, site: DerivedSite, device: torch.device) -> None:
        self._site, self._key = site, f"input of {site.name}"
        self._function = _on_device(site.function, device)
        self.places = {self._key: Place(site.base, tuple(site.layers))}

    def __call__(self, captured: Captured, tokens: Tensor) -> Captured:
        site, values = self._site, captured[self._key]
        by_layer = [self._kept(each) for each in (values.unbind(1) if site.has_layers else [values])]
        is_finite, *arrays = (torch.stack(each, dim=1) for each in zip(*by_layer, strict=True))
        made = {FINITE + site.name: is_finite.all(dim=1)}
        if not site.top:
            return made | {site.name: arrays[0]}
        index, value, dropped = arrays
        return made | dict(zip(site.sparse_arrays, (index, value, dropped.amax(dim=1)), strict=True))

    def _kept(self, values: Tensor) -> tuple[Tensor, ...]:
        """Return for one layer whether each row's features are finite, and then what is stored of them."""
        features = self._features(values.to(torch.float32, copy=True))  # The function may change its input.
        is_finite = features.amax(-1).isfinite() & features.amin(-1).isfinite()
        if not self._site.top:
            return is_finite, features
        value, index = features.topk(self._site.top)
        dropped = features.count_nonzero(-1) - value.count_nonzero(-1)
        return is_finite, torch.where(value != 0, index, -1).int(), value, dropped.float()

    def _features(self, values: Tensor) -> Tensor:
        name, expected = self._site.name, (len(values), self._site.n_features)
        try:
            features = self._function(values)
        except Exception as error:
            if isinstance(error, StepstoreError) or is_out_of_memory(error):
                raise
            raise self._site.function.failure(values, error) from error
        features = features[:, None] if features.ndim == 1 else features
        if features.shape != expected:
            raise StepstoreError(
                f"The function of {name!r} returned the shape {tuple(features.shape)}, and not {expected} as at first; "
                "return as many features for all rows."
            )
        return features.to(values.device, torch.float32)


def _on_device(function: RowFunction, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that computes where the activations are. The user's own objects stay as they are."""
    if layers := linear_layers(function.fn):
        return _network(layers, device)
    module = module_of(function.fn)
    if module is not None and device_of(module).type == "cpu" and device.type != "cpu":
        function = replace(function, fn=copy.deepcopy(function.fn))
        module_of(function.fn).to(device)
    return function.of_tensor


def _network(layers: LinearLayers, device: torch.device) -> Callable[[Tensor], Tensor]:
    weights = [[upload(each, device, torch.float32) for each in layer] for layer in layers]

    def apply(values: Tensor) -> Tensor:
        for depth, (matrix, bias) in enumerate(weights):
            values = torch.addmm(bias, values.relu() if depth else values, matrix)
        return values

    return apply
