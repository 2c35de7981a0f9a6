"""Probes over layers and sites, each beside a position baseline and a shuffled-label control."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import lazy_array, once
from stepstore.analysis.common.resources import task_resources
from stepstore.analysis.probes import estimators, mlp
from stepstore.analysis.probes.ridge import MATRICES_HELD, fit_ridge
from stepstore.analysis.probes.samples import Features, Sample, draw_sample
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.store.format.layout import resolve_sites
from stepstore.store.reading.reader import RunReader

KINDS = ("ridge", "mlp", "logistic")
PAPER_SITES = ("attn_out", "resid_mid", "mlp_out", "resid_post")
_GPU_BYTES = 2 << 30


@dataclass(frozen=True)
class Method:
    kind: str
    estimator: Any
    alpha: float | None
    seeds: int
    device: str

    @classmethod
    def of(cls, kind: Any, alpha: float | None = None, seeds: int = 1, device: str = "cpu") -> "Method":
        require_positive(seeds=seeds)
        if alpha is not None and not 0 < alpha < np.inf:
            raise StepstoreError(f"--alpha is {alpha}; give a positive number.")
        if not isinstance(kind, str):
            return cls(type(kind).__name__, kind, alpha, seeds, device)
        require_choice("kind of probe", kind, KINDS)
        if kind == "mlp":
            mlp.require_trainer(device)
        return cls(kind, estimators.logistic_regression() if kind == "logistic" else None, alpha, seeds, device)

    @property
    def classifies(self) -> bool:
        return self.estimator is not None and estimators.is_classifier(self.estimator)

    def sample(self, run: RunReader, target: str, width: int, holdout: float | None, **options: Any) -> Sample:
        holdout = (0.1 if self.kind == "mlp" else 0.2) if holdout is None else holdout
        sample = draw_sample(run, target, holdout=holdout, classes=self.classifies, **options)
        return sample if self.kind == "ridge" else sample.fitting_in_memory(width)


def probe(
    runs: Runs,
    *,
    target: str = "step",
    kind: Any = "ridge",
    sites: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    split: str = "prompt",
    holdout: float | None = None,
    steps: str | slice | None = None,
    max_rows: int | None = None,
    alpha: float | None = None,
    seeds: int = 5,
    seed: int = 0,
    device: str = "cpu",
) -> xr.Dataset:
    """Predict a target from each site and layer, lazily, and score it on held-out rows.

    Gives `r2` and `r2_shuffled` as (site, layer) and the scalar `r2_position`; `accuracy` likewise for classes.
    Ridge adds its `alpha`, and the MLP the standard error `r2_se`. The coordinate `held_out` is (prompt, step).

    Args:
        target: `step`, `remaining`, `words`, `position`, or a column of the prompts.
        kind: `ridge`, `mlp`, `logistic`, or any scikit-learn estimator.
        sites: By default those recorded of `attn_out`, `resid_mid`, `mlp_out` and `resid_post`.
        split: `prompt` keeps a prompt's steps and repeats on one side; `row` is the paper's random split.
        holdout: The held-out share: 0.1 for the MLP, as in the paper, and otherwise 0.2.
        steps: A range such as `"1:"`.
        max_rows: Use a random sample of this many steps.
        alpha: Ridge's penalty on standardised inputs. By default chosen on the training rows.
        seeds: How many MLPs are trained for each site and layer.
        device: Where MLPs are trained.
    """
    method = Method.of(kind, alpha, seeds, device)

    def analyse(run: RunReader) -> xr.Dataset:
        names = resolve_sites(sites) if sites is not None else [s for s in PAPER_SITES if s in run.sites] or run.sites
        run.require(*(names or PAPER_SITES))
        chosen = run.pick_layers(layers)
        # The embedding is listed once, under the first layer.
        places = [(site, layer) for site in names for layer in (chosen[:1] if site == "embed" else chosen)]
        sources = [Features.of(run, *place) for place in places]
        options = {"split": split, "steps": steps, "max_rows": max_rows, "seed": seed}
        sample = method.sample(run, target, max(source.width for source in sources), holdout, **options)
        shared, groups = once(sample), _together(sources, method, len(sample.rows))
        scores = [lazy_array(_score, once(g), shared, once(method), len(groups), shape=(len(g), 3)) for g in groups]
        position = lazy_array(_score, once([Features(None)]), shared, once(method), len(groups), shape=(1, 3))
        table = da.concatenate([*scores, da.full((1, 3), np.nan)])
        cells = [[places.index((s, layer)) if (s, layer) in places else -1 for layer in chosen] for s in names]
        grid = da.stack([da.stack([table[cell] for cell in row]) for row in cells])
        metric, dims = "accuracy" if method.classifies else "r2", ("site", "layer")
        variables = {metric: (dims, grid[..., 0]), f"{metric}_shuffled": (dims, grid[..., 1])}
        if extra := {"ridge": "alpha", "mlp": "r2_se"}.get(method.kind):
            variables[extra] = (dims, grid[..., 2])
        result = xr.Dataset({**variables, f"{metric}_position": ((), position[0, 0])}, {"site": names, "layer": chosen})
        attrs: dict[str, Any] = {"kind": method.kind, "target": target, "split": split, "n_rows": len(sample.rows)}
        return labelled(result.assign_coords(held_out=_held_out(run, sample)), run, "probe", **attrs)

    return for_each(runs, analyse)


def _together(sources: list[Features], method: Method, n_rows: int) -> list[list[Features]]:
    """A CPU trains the seeds of one layer at once, which fit its cache. A GPU takes many layers."""
    if method.kind != "mlp" or method.device == "cpu":
        return [[source] for source in sources]
    groups = []
    for width, alike in itertools.groupby(sources, lambda source: source.width):
        listed, size = list(alike), max(1, _GPU_BYTES // (4 * n_rows * width))
        groups += [listed[start : start + size] for start in range(0, len(listed), size)]
    return groups


def _held_out(run: RunReader, sample: Sample) -> xr.DataArray:
    grid = np.zeros((len(run.prompts), run.settings["max_new_tokens"]), bool)
    grid[np.searchsorted(run.prompts, sample.rows.prompt), sample.rows.step] = sample.held_out
    return xr.DataArray(grid, {"prompt": run.prompts, "step": range(grid.shape[1])})


def _score(sources: list[Features], sample: Sample, method: Method, n_tasks: int) -> np.ndarray:
    """(source, 3): the score, the shuffled control's, and the penalty or standard error."""
    if method.kind == "mlp":
        r2, _ = mlp.fit_layers(sources, sample, method.seeds, method.device, n_tasks)
        error = r2[:, :-1].std(axis=1, ddof=1) / method.seeds**0.5 if method.seeds > 1 else np.full(len(r2), np.nan)
        return np.stack([r2[:, :-1].mean(axis=1), r2[:, -1], error], axis=1)
    (source,) = sources
    if method.estimator is None:
        with task_resources(n_tasks, MATRICES_HELD * 8 * source.width**2):
            fit = fit_ridge(source, sample, method.alpha)
        return np.array([[*fit.r2, fit.alpha[0]]])
    with task_resources(n_tasks, 16 * len(sample.rows) * source.width):
        inputs = source.read(sample)
        targets = sample.target, sample.shuffled_target
        return np.array(
            [[*(estimators.fit_estimator(method.estimator, inputs, y, sample)[1] for y in targets), np.nan]]
        )
