"""One fitted probe, to keep, to apply to other runs and to steer with."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.graphs import Part, once, over_parts, split_into_parts
from stepstore.analysis.probes.base import ProbeOptions
from stepstore.analysis.probes.directions import Direction
from stepstore.analysis.probes.kinds import kind_named
from stepstore.analysis.probes.samples import row_values
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.columns import as_numbers
from stepstore.errors import StepstoreError
from stepstore.store.folders.locations import Location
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
        source = reader.source(*reader.pick_place(self.site, self.layer))
        if (width := source.width) != len(self.weights[0][0]):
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
    rows = part.rows
    values = part.run.source(*part.run.pick_place(probe.site, probe.layer)).read(rows)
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
    chosen_kind, reader = kind_named(kind, ProbeOptions(alpha=alpha, device=device)), reader_of(run)
    found, layer = reader.pick_place(site, layer)
    source = reader.source(found, layer)
    sample = chosen_kind.sample(
        reader, target, source.width, holdout, split=split, steps=steps, max_rows=max_rows, seed=seed
    )
    fit = chosen_kind.fit(source, sample)
    return Probe(site, layer, target, reader.model.fingerprint, float(fit.score), fit.weights, fit.classes)
