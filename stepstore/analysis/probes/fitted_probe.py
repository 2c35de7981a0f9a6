"""One fitted probe, which can be saved, applied to other runs and steered with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
import xarray as xr

from stepstore.analysis.common.first_position import note_pooled_first_position
from stepstore.analysis.common.graphs import map_lazily
from stepstore.analysis.probes.base import ProbeOptions, Task
from stepstore.analysis.probes.directions import Direction, require_width
from stepstore.analysis.probes.grading import held_out_scorer
from stepstore.analysis.probes.kinds import kind_named, note_idle_options
from stepstore.analysis.probes.predictors import Network
from stepstore.analysis.probes.samples import DEFAULT_TARGET
from stepstore.analysis.probes.splits import training_hashes
from stepstore.analysis.probes.transfer import Transfer, of_width
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.errors import StepstoreError
from stepstore.reducing.pooling import Pooling
from stepstore.selection.columns import BUILT_IN_PREFIX
from stepstore.selection.step_columns import COUNTERS, plain_name
from stepstore.selection.steps import Steps
from stepstore.store.folders.locations import Location
from stepstore.store.format.attributes import Json
from stepstore.store.reading.deriving import derivation_in, require_derivation
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.row_function import LinearLayers, linear_layers
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource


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
    """Short hashes of the prompts that it learnt from, so that `score` can leave them out."""
    held_out_interval: Sequence[float] | None = None
    """The 95% interval of `held_out_score`, over prompts."""
    pool: str | None = None
    """How it pools each prompt's steps, if it does."""
    pooled_steps: str | None = None
    """The steps that it pools, unless others are asked for."""
    derivation: Sequence[Json] = field(default=(), repr=False)
    """If its site is derived, fingerprints of the functions behind it and any `top`, so that it refuses others."""
    pool_by: str | None = None
    """The column of steps for each of whose values it pools, if there is one."""
    run: str | None = None
    """The run that it was fitted on, as MODEL/RUN."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map (row, unit) activations to the probe's outputs, so that `Run.derive` takes it as a function.

        The output is the predicted number, or a score for each class. Two classes have one, above 0 for the second.
        """
        require_width("probe", len(self.weights[0][0]), values)
        return Network(self.weights).last_layer(values)

    def save(self, path: Location) -> None:
        """Write the probe to the JSON file `path`."""
        save_json(path, "probe", asdict(self))

    @classmethod
    def load(cls, path: Location) -> "Probe":
        """Read a probe from the JSON file `path`."""
        with loading_json(path, "probe") as fields:
            weights = [(np.array(matrix, float), np.array(bias, float)) for matrix, bias in fields.pop("weights")]
            if fields["target"] == "words":  # Releases 1 and 2 called it so.
                fields["target"] = "words_so_far"
            return cls(weights=weights, **fields)

    def predict(self, run: RunLike, *, steps: Steps | None = None) -> xr.DataArray:
        """Apply the probe to the steps of a run, lazily.

        Args:
            run: A run or its path. It may be of another model with the same width, such as a fine-tuned one.
            steps: As for `probe`.

        Returns:
            The prediction by (prompt, step), or if the probe pools, with the dimensions of `pool`. For classes, it is
            an index into `classes`.
        """
        reader = reader_of(run)
        source, pooling = _source_for(self, reader), _pooling_for(self, reader, steps)
        return map_lazily(partial(_apply, self), reader, source, pooling).rename(self.target)

    def score(self, run: RunLike, *, steps: Steps | None = None, allow_trained: bool = False) -> float:
        """Score the probe on the prompts of a run that it did not learn from. This is not lazy.

        Args:
            run: A run or its path.
            steps: As for `probe`.
            allow_trained: Also score the prompts that it learnt from.

        Returns:
            R², or for classes the accuracy.
        """
        reader = reader_of(run)
        source, pooling = _source_for(self, reader), _pooling_for(self, reader, steps)
        target = BUILT_IN_PREFIX + self.target if self.target in COUNTERS else self.target
        transfer = Transfer.to(reader.table, pooling, target, self.classes, () if allow_trained else self.trained_on)
        return float(transfer.scores(_network(self), pooling.over(source))[0, 0])

    def direction(self) -> Direction:
        """Turn a ridge probe, or a linear probe of two classes, into a direction to steer with.

        Returns:
            The shortest change of the activations that raises the prediction, or the log-odds, by 1. For a mass-mean
            probe, that is the difference of the two means.
        """
        matrix = self.weights[0][0]
        if len(self.weights) > 1 or matrix.shape[1] > 1:
            raise StepstoreError(
                "Only a ridge probe, or a logistic or mass-mean one of two classes, has a direction; fit one of those."
            )
        origin = {"method": "probe", "target": self.target} | ({"run": self.run} if self.run else {})
        return Direction(self.site, self.layer, matrix[:, 0] / np.square(matrix).sum(), self.fingerprint, origin)


@linear_layers.register
def _as_layers(probe: Probe) -> LinearLayers:
    return probe.weights


def load_function(path: Location) -> Direction | Probe:
    """Read a file that holds a direction or a probe."""
    for kind in (Direction, Probe):
        with suppress(StepstoreError):
            return kind.load(path)
    raise StepstoreError(f"{path} is no saved direction or probe; give the file that one was saved to.")


def _source_for(probe: Probe, run: RunReader) -> RowSource:
    """Return what a probe reads in a run, and refuse a run that it does not fit."""
    site, layer = run.sources.pick_place(probe.site, probe.layer)
    require_derivation(run, site, probe.derivation)
    return of_width(run.sources.of_site(site, layer), len(probe.weights[0][0]), run)


def _pooling_for(probe: Probe, run: RunReader, steps: Steps | None) -> Pooling:
    return Pooling.of(
        run, probe.pooled_steps if steps is None else steps, probe.pool, probe.pool_by, about=[probe.target]
    )


def _network(probe: Probe) -> Network:
    return Network(probe.weights, probe.classes)


def _apply(probe: Probe, values: np.ndarray) -> np.ndarray:
    return _network(probe)(values)[:, 0].astype(np.float32)


def fit_probe(
    run: RunLike,
    *,
    site: str,
    layer: int | None = None,
    target: str = DEFAULT_TARGET,
    kind: str = "ridge",
    split: str = "prompt",
    holdout: float | None = None,
    folds: int | None = None,
    steps: Steps | None = None,
    pool: str | None = None,
    pool_by: str | None = None,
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
        layer: The layer to read. It may be left out if the site has only one.
        target: As for `probe`.
        kind: `ridge` or `mlp` for a number, and `logistic` or `mass-mean` for classes.
        split: As for `probe`.
        holdout: As for `probe`.
        folds: As for `probe`. The probe that is kept is then trained on all rows, or for `mlp` is the first fold's.
        steps: As for `probe`.
        pool: As for `probe`.
        pool_by: As for `probe`.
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
    found, layer = reader.sources.pick_place(site, layer)
    pooling = Pooling.of(reader, steps, pool, pool_by, about=[target], sites=[found])
    note_pooled_first_position(reader.table, reader.sources.of_site(found, layer), pooling)
    source = pooling.over(reader.sources.of_site(found, layer))
    chosen_kind = chosen_kind.for_width(source.width, folds)
    options = {"split": split, "folds": folds, "max_rows": max_rows, "seed": seed}
    sample = chosen_kind.sample(reader.table, pooling, target, [source], holdout, **options)
    (outcome,) = chosen_kind.cross_validate([source], sample, Task(keeps_probe=True, shuffles=False))
    score, *bounds = held_out_scorer(reader.table, sample, split).scores(outcome.outputs)[0].tolist()
    network, trained_on = outcome.probe, training_hashes(reader.table, sample.rows, sample.fold)
    assert isinstance(network, Network)
    return Probe(
        site=site,
        layer=layer,
        target=plain_name(target),
        fingerprint=reader.model.fingerprint,
        held_out_score=score,
        weights=network.weights,
        classes=network.learnt,
        trained_on=trained_on,
        held_out_interval=bounds,
        pool=pooling.how,
        pooled_steps=pooling.labels.get("steps") if pooling.how else None,
        derivation=derivation_in(reader, found),
        pool_by=pooling.by,
        run=reader.full_name,
    )
