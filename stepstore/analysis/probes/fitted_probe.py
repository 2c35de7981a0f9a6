"""One fitted probe, which can be saved, applied to other runs and steered with."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
import xarray as xr

from stepstore.analysis.common.graphs import Part, StepGraph
from stepstore.analysis.common.padding import StepAxis, allow_to_zarr
from stepstore.analysis.probes.base import ProbeOptions
from stepstore.analysis.probes.directions import Direction
from stepstore.analysis.probes.kinds import kind_named, note_idle_options
from stepstore.analysis.probes.samples import known_targets
from stepstore.analysis.probes.splits import text_hashes, training_hashes
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.steps import Steps
from stepstore.store.folders.locations import Location
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource, read_in_batches
from stepstore.values import value_key


@dataclass(frozen=True, eq=False)
class Probe:
    """A fitted probe of one site and layer. Get one from `fit_probe` or `Probe.load`.

    Examples:
        >>> ss.fit_probe(run, site="resid_post", layer=1).save("probe.json")
        >>> fitted = ss.Probe.load("probe.json")
        >>> fitted.predict(run).dims
        ('prompt', 'step')
        >>> fitted.score(run.where("n=5")) <= 1
        True
        >>> fitted.direction().site
        'resid_post'
    """

    site: str
    """The site that it reads."""
    layer: int
    """The layer that it reads."""
    target: str
    """What it predicts."""
    fingerprint: str
    """The fingerprint of the model that it was fitted on."""
    held_out_score: float
    """Its R² on the held-out rows, or for classes its accuracy."""
    weights: Sequence[tuple[np.ndarray, np.ndarray]]
    """The (input, output) matrix and the bias of each of its layers, for raw activations. ReLUs lie between them."""
    classes: Sequence[str] | None = None
    """The names of the classes, or None if it predicts a number."""
    trained_on: Sequence[str] = field(default=(), repr=False)
    """Short hashes of the prompts that it learnt from, so that `score` can tell when it meets them again."""

    def save(self, path: Location) -> None:
        """Write the probe to the JSON file `path`."""
        save_json(path, "probe", asdict(self))

    @classmethod
    def load(cls, path: Location) -> "Probe":
        """Read a probe from the JSON file `path`."""
        with loading_json(path, "probe") as fields:
            weights = [(np.array(matrix, float), np.array(bias, float)) for matrix, bias in fields.pop("weights")]
            return cls(weights=weights, **fields)

    def predict(self, run: RunLike, *, steps: Steps | None = None) -> xr.DataArray:
        """Apply the probe to the steps of a run, lazily.

        Args:
            run: A run or its path. It may be of another model with the same width, such as a fine-tuned one.
            steps: As for `probe`.

        Returns:
            The prediction by (prompt, step). For classes, it is an index into `classes`.
        """
        reader = reader_of(run)
        _source_for(self, reader)
        axis = StepAxis.of(reader, steps)
        coords = {"prompt": reader.prompts, "step": axis.steps}
        predicted = xr.DataArray(StepGraph(reader, axis).array(_predict, self), coords, name=self.target)
        allow_to_zarr(predicted.variable)
        return predicted

    def score(self, run: RunLike, *, steps: Steps | None = None) -> float:
        """Score the probe on a run. This is not lazy. It warns if the run has prompts that the probe learnt from.

        Args:
            run: A run or its path.
            steps: As for `probe`.

        Returns:
            R², or for classes the accuracy.
        """
        reader = reader_of(run)
        rows, truth = known_targets(reader, reader.rows(steps), self.target, classes=self.classes is not None)
        batches = read_in_batches(_source_for(self, reader), rows)
        predicted = np.concatenate([np.empty(0, np.float32), *(_apply(self, values) for _, values in batches)])
        if n_known := _count_trained_on(self, reader):
            warn(
                f"The probe was trained on {n_known} of these {len(reader)} prompts, so this score is too high; "
                f"its score on held-out prompts is {self.held_out_score:.3f}."
            )
        if self.classes is not None:
            return _accuracy(self.classes, predicted.astype(int), truth)
        if len(np.unique(truth)) < 2:
            raise StepstoreError(f"The target {self.target!r} is constant in {reader}; R² needs it to vary.")
        return float(1 - np.mean((truth - predicted) ** 2) / truth.var())

    def direction(self) -> Direction:
        """Turn a ridge probe, or a logistic probe of two classes, into a direction to steer with.

        Returns:
            The shortest change of the activations that raises the prediction, or the log-odds, by 1.
        """
        matrix = self.weights[0][0]
        if len(self.weights) > 1 or matrix.shape[1] > 1:
            raise StepstoreError(
                "Only a ridge probe or a logistic one of two classes has a direction; fit one of those."
            )
        return Direction(self.site, self.layer, matrix[:, 0] / np.square(matrix).sum(), self.fingerprint)


def _count_trained_on(probe: Probe, run: RunReader) -> int:
    known = set(probe.trained_on)
    hashes = zip(*(text_hashes(run, with_completion=each) for each in (False, True)), strict=True)
    return sum(not known.isdisjoint(both) for both in hashes)


def _accuracy(classes: Sequence[str], predicted: np.ndarray, truth: np.ndarray) -> float:
    if not len(truth):
        raise StepstoreError("None of these steps has a label; give a run that has some.")
    place = {value_key(name): index for index, name in enumerate(classes)}
    expected = {label: place.get(value_key(label), -1) for label in set(truth)}
    if unknown := sorted(label for label, index in expected.items() if index < 0):
        warn(f"The probe knows no class {unknown[0]!r}, so it gets all such steps wrong.")
    return float(np.mean(predicted == np.array([expected[label] for label in truth])))


def _source_for(probe: Probe, run: RunReader) -> RowSource:
    """Return what a probe reads in a run, and refuse a run that it does not fit."""
    source = run.source(*run.pick_place(probe.site, probe.layer))
    if source.width != len(probe.weights[0][0]):
        raise StepstoreError(
            f"The probe takes {len(probe.weights[0][0])} units and {run} has {source.width}; fit anew."
        )
    return source


def _predict(part: Part, probe: Probe) -> np.ndarray:
    return _apply(probe, _source_for(probe, part.run).read(part.rows))


def _apply(probe: Probe, values: np.ndarray) -> np.ndarray:
    for depth, (matrix, bias) in enumerate(probe.weights):
        values = (np.maximum(values, 0) if depth else values) @ matrix + bias
    if probe.classes is None:
        return values[:, 0].astype(np.float32)
    # A probe of two classes has one output, which is the log-odds of the second class.
    return np.asarray(values[:, 0] > 0 if values.shape[1] == 1 else values.argmax(axis=1), np.float32)


def fit_probe(
    run: RunLike,
    *,
    site: str,
    layer: int,
    target: str = "step",
    kind: str = "ridge",
    split: str = "prompt",
    holdout: float | None = None,
    steps: Steps | None = None,
    max_rows: int | None = None,
    alpha: float | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Probe:
    """Fit one probe and keep it. This is not lazy.

    With the same options, it is the probe that `probe` scores for this site and layer.

    Args:
        run: A run or its path.
        site: The site to read.
        layer: The layer to read.
        target: As for `probe`.
        kind: `ridge`, `mlp`, or `logistic` for classes.
        split: As for `probe`.
        holdout: As for `probe`.
        steps: As for `probe`.
        max_rows: As for `probe`.
        alpha: As for `probe`.
        seed: As for `probe`.
        device: As for `probe`.

    Returns:
        The probe, with its weights and its held-out score.

    Examples:
        >>> ss.fit_probe(run, site="mlp_out", layer=1, target="n", kind="logistic").classes
        ['10', '5']
    """
    chosen_kind, reader = kind_named(kind, ProbeOptions(alpha=alpha, device=device)), reader_of(run)
    note_idle_options(kind, alpha=alpha is not None, device=device != "cpu")
    found, layer = reader.pick_place(site, layer)
    source = reader.source(found, layer)
    sample = chosen_kind.sample(
        reader, target, source.width, holdout, split=split, steps=steps, max_rows=max_rows, seed=seed
    )
    fit = chosen_kind.fit(source, sample)
    trained_on = training_hashes(reader, sample.rows, sample.held_out)
    return Probe(site, layer, target, reader.model.fingerprint, float(fit.score), fit.weights, fit.classes, trained_on)
