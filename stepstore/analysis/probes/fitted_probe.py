"""One fitted probe, to keep, to apply to other runs and to steer with."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.graphs import Part, once, over_parts, split_into_parts
from stepstore.analysis.probes import estimators, mlp
from stepstore.analysis.probes.directions import Direction
from stepstore.analysis.probes.probe import KINDS, Method
from stepstore.analysis.probes.ridge import fit_ridge
from stepstore.analysis.probes.samples import Features, row_values
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.columns import as_numbers
from stepstore.errors import StepstoreError, require_choice
from stepstore.store.folders.locations import Location
from stepstore.store.reading.rows import read_rows
from stepstore.store.reading.run import RunLike, reader_of


@dataclass(frozen=True, eq=False)
class Probe:
    """Get one from `fit_probe` or `Probe.load`."""

    site: str
    layer: int
    target: str
    fingerprint: str
    held_out_score: float
    """R², or accuracy for classes."""
    weights: Sequence[tuple[np.ndarray, np.ndarray]]
    """Each layer's (input, output) matrix and bias, for raw activations, with a ReLU between layers."""
    classes: Sequence[str] | None = None

    def save(self, path: Location) -> None:
        save_json(path, "probe", asdict(self))

    @classmethod
    def load(cls, path: Location) -> "Probe":
        with loading_json(path, "probe") as fields:
            weights = [(np.array(matrix, float), np.array(bias, float)) for matrix, bias in fields.pop("weights")]
            return cls(weights=weights, **fields)

    def predict(self, run: RunLike) -> xr.DataArray:
        """The prediction at every (prompt, step), lazily; for classes, the position in `classes`.

        The run may be of another model of the same width, such as a fine-tuned one.
        """
        reader = reader_of(run)
        reader.pick_place(self.site, self.layer)
        if (width := reader.site_width(self.site, self.layer)) != len(self.weights[0][0]):
            raise StepstoreError(f"The probe takes {len(self.weights[0][0])} units and {reader} has {width}; fit anew.")
        parts = split_into_parts(reader)
        values = over_parts(parts, [once(part) for part in parts], _predict, self)
        return xr.DataArray(values, {"prompt": reader.prompts, "step": range(parts[0].max_steps)}, name=self.target)

    def score(self, run: RunLike, *, steps: str | slice | None = None) -> float:
        """Read a run, and give R² or accuracy over its steps."""
        reader = reader_of(run)
        rows = reader.rows(steps)
        truth, predicted = row_values(reader, rows, self.target), reader.at(self.predict(run).to_numpy(), rows)
        if self.classes is not None:
            return float(np.mean(np.array(self.classes)[predicted.astype(int)] == pd.Series(truth).astype(str)))
        known = ~np.isnan(truth) if self.target == "remaining" else slice(None)
        truth = as_numbers(truth[known], self.target)
        if len(np.unique(truth)) < 2:
            raise StepstoreError(f"The target {self.target!r} is constant in {reader}; R² needs it to vary.")
        return float(1 - np.mean((truth - predicted[known]) ** 2) / truth.var())

    def direction(self) -> Direction:
        """The shortest change of the activations that raises the prediction, or the log-odds, by 1."""
        matrix = self.weights[0][0]
        if len(self.weights) > 1 or matrix.shape[1] > 1:
            raise StepstoreError(
                "Only a ridge probe or a logistic one of two classes has a direction; fit one of those."
            )
        return Direction(self.site, self.layer, matrix[:, 0] / np.square(matrix).sum(), self.fingerprint)


def _predict(part: Part, probe: Probe) -> np.ndarray:
    run, rows = part.run, part.rows
    values = read_rows(run.group, probe.site, rows, run.layer_index(probe.site, probe.layer))
    values = values[:, : len(probe.weights[0][0])]
    for depth, (matrix, bias) in enumerate(probe.weights):
        values = (np.maximum(values, 0) if depth else values) @ matrix + bias
    if probe.classes is None:
        return part.on_grid(rows, values[:, 0])
    return part.on_grid(rows, values[:, 0] > 0 if values.shape[1] == 1 else values.argmax(axis=1))


def fit_probe(
    run: RunLike,
    *,
    site: str,
    layer: int,
    target: str = "step",
    kind: str = "ridge",
    split: str = "prompt",
    holdout: float | None = None,
    steps: str | slice | None = None,
    max_rows: int | None = None,
    alpha: float | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Probe:
    """Read one site and layer, and fit the `ridge`, `mlp` or `logistic` probe that `probe` scores there."""
    require_choice("kind of probe", kind, KINDS)
    reader, method = reader_of(run), Method.of(kind, alpha, 1, device)
    layer = reader.pick_place(site, layer)
    features, classes = Features.of(reader, site, layer), None
    sample = method.sample(
        reader, target, features.width, holdout, split=split, steps=steps, max_rows=max_rows, seed=seed
    )
    if kind == "ridge":
        fit = fit_ridge(features, sample, alpha)
        score, weights = fit.r2[0], [(fit.weight[:, :1], fit.intercept[:1])]
    elif kind == "mlp":
        r2, weights = mlp.fit_layers([features], sample, 1, device, 1)
        score = r2[0, 0]
    else:
        (scaler, model), score = estimators.fit_estimator(
            method.estimator, features.read(sample), sample.target, sample
        )
        matrix = model.coef_.T / scaler.scale_[:, None]
        weights, classes = [(matrix, model.intercept_ - scaler.mean_ @ matrix)], model.classes_.tolist()
    return Probe(site, layer, target, reader.model["fingerprint"], float(score), weights, classes)
