"""Scoring a probe's outputs, with 95% intervals from a bootstrap over prompts. docs/probes.md has the method."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from stepstore.analysis.common.bootstrap import (
    effective_count,
    interval,
    resampled_counts,
    standard_errors_in_interval,
    widened,
)
from stepstore.analysis.common.evidence import numbered
from stepstore.analysis.common.means import around, ratio_margins, widest
from stepstore.selection.values import value_keys

NUMBER_METRICS, CLASS_METRICS = ("r2",), ("accuracy", "balanced_accuracy", "auroc")
_RESAMPLES, _MOST_BUNDLES, _RANK_BINS = 1000, 400, 256
_FEW_PROMPTS = 4


def class_numbers(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the place of each label among the classes, by value. Other labels get numbers after those."""
    codes, distinct = pd.factorize(labels)
    return numbered(np.array(value_keys([*classes, *distinct]), object))[len(classes) :][codes]


class Scorer:
    """Scores the outputs of any `Predictor` for some rows. Every score is an array of its value and its two bounds."""

    def __init__(self, truth: np.ndarray, classes: Sequence[str] | None, units: np.ndarray, seed: int) -> None:
        """`units` numbers the rows' units of evidence from 0."""
        self._truth = truth if classes is None else class_numbers(truth, classes)
        self._has_classes, self._seed = classes is not None, seed
        self._n_units = effective_count(np.bincount(units))
        # Bundles of units are as independent as the units are, and resampling them takes a bounded time.
        self._bundle = np.random.default_rng([seed, 4]).permutation(units.max() + 1)[units] % _MOST_BUNDLES

    @cached_property
    def _counts(self) -> np.ndarray:
        """How often each bundle is drawn: once each in the first row, and then in each resample."""
        n_bundles = self._bundle.max() + 1
        return np.vstack([np.ones(n_bundles), *resampled_counts(n_bundles, _RESAMPLES, [self._seed, 5])])

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self._counts @ np.bincount(self._bundle, values))

    def _tallies(self, cells: np.ndarray, n_cells: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return for each row of `_counts` how many of these rows fall into each cell."""
        n_bundles = self._counts.shape[1]
        tally = np.bincount(self._bundle[rows] * n_cells + cells[rows], minlength=n_bundles * n_cells)
        return np.asarray(self._counts @ tally.reshape(n_bundles, n_cells))

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return a row for each of `NUMBER_METRICS` or `CLASS_METRICS`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._has_classes:
                # The means over classes rest mostly on the rarest, however alike its few rows happen to be.
                balanced = self._balanced_trials()
                most_trials = len(self._truth), balanced, balanced
                return np.stack(list(map(self._bounded, self._class_metrics(outputs), most_trials)))
            # The unexplained part is a ratio with a long upper tail. Its logarithm is about symmetric.
            errors = self._errors(outputs)
            unexplained = np.maximum(self._sums(errors) / self._total_squares, 1e-30)
            logarithm = self._with_interval(np.log(unexplained), self._margins(errors) / unexplained[0])
            return 1 - np.exp(logarithm[None, [0, 2, 1]])

    def gain(self, outputs: np.ndarray, over: np.ndarray) -> np.ndarray:
        """Return how much higher the R² of some outputs is than that of others. Both get the same resamples."""
        saved = self._errors(over) - self._errors(outputs)
        return self._with_interval(self._sums(saved) / self._total_squares, self._margins(saved))

    @cached_property
    def _total_squares(self) -> np.ndarray:
        centred = self._truth - self._truth.mean()
        squares = self._sums(centred**2)
        totals = squares - self._sums(centred) ** 2 / self._sums(np.ones(len(centred)))
        return np.where(totals > 1e-12 * squares, totals, np.nan)

    def _errors(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(np.square(outputs - self._truth[:, None]).mean(axis=1))

    def _margins(self, errors: np.ndarray) -> np.ndarray:
        """Return the margins of some squared errors as a share of the total squares."""
        totals = np.square(self._truth - self._truth.mean())
        with np.errstate(divide="ignore", invalid="ignore"):
            return ratio_margins(np.bincount(self._bundle, errors), np.bincount(self._bundle, totals))

    def _balanced_trials(self) -> float:
        """Return how many independent trials a mean over the classes is worth at most."""
        rows = np.bincount(self._truth)
        bundles = np.bincount(np.unique(self._truth * _MOST_BUNDLES + self._bundle) // _MOST_BUNDLES)
        # Only a class in many prompts can show that the rows of one prompt are independent.
        trials = np.minimum(rows, bundles * np.maximum(1, bundles / _FEW_PROMPTS))[rows > 0]
        return float(len(trials) ** 2 / (1 / trials).sum())

    def _with_interval(self, values: np.ndarray, margins: np.ndarray) -> np.ndarray:
        resampled = values[1:][~np.isnan(values[1:])]
        bounds = interval(widened(resampled, values[0], self._n_units)) if len(resampled) else np.full(2, np.nan)
        return np.array([values[0], *widest(bounds, around(values[0], margins))])

    def _class_metrics(self, outputs: np.ndarray) -> list[np.ndarray]:
        n_classes = self._truth.max() + 1
        sizes = self._tallies(self._truth, n_classes)
        hits = self._tallies(self._truth, n_classes, outputs[:, 0] == self._truth)
        ranked = [number for number in np.flatnonzero(sizes[0]) if number + 1 < outputs.shape[1]]
        areas = [self._auroc(outputs[:, 1 + number], self._truth == number) for number in ranked]
        areas = areas or [np.full(len(sizes), np.nan)]
        return [hits.sum(axis=1) / sizes.sum(axis=1), _known_mean(hits / sizes), _known_mean(np.stack(areas, axis=1))]

    def _auroc(self, scores: np.ndarray, is_member: np.ndarray) -> np.ndarray:
        """Return the area for one class against the rest. The resamples treat scores of similar rank as tied."""
        distinct, ranks = np.unique(scores, return_inverse=True)
        exact = _area(*(np.bincount(ranks[rows], minlength=len(distinct))[None] for rows in (is_member, ~is_member)))
        n_bins = min(_RANK_BINS, len(distinct))
        bins = ranks * n_bins // len(distinct)
        areas = _area(*(self._tallies(bins, n_bins, rows) for rows in (is_member, ~is_member)))
        return np.asarray(areas + (exact - areas[0]))

    def _bounded(self, values: np.ndarray, most_trials: float) -> np.ndarray:
        """Return a fraction with Wilson's interval, for as many independent trials as its resamples' spread implies.

        Percentiles would call a perfect score certain, however few prompts it is from.
        """
        value, resampled = float(np.clip(values[0], 0, 1)), values[1:][~np.isnan(values[1:])]
        if self._n_units < 2 or np.isnan(value) or not len(resampled):
            return np.array([value, np.nan, np.nan])
        variance = resampled.var() * self._n_units / (self._n_units - 1)
        is_spread = variance > 1e-20 and 0 < value < 1
        trials = min(value * (1 - value) / variance if is_spread else self._n_units, most_trials)
        weight = standard_errors_in_interval(min(self._n_units, most_trials)) ** 2 / trials
        margin = np.sqrt(weight * value * (1 - value) + weight**2 / 4)
        low, high = (value + weight / 2 + np.array([-margin, margin])) / (1 + weight)
        return np.array([value, np.clip(low, 0, value), np.clip(high, value, 1)])


def _area(members: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return AUROC from the (resample, rank) counts of a class's rows and of the others. A tie counts half."""
    wins = (members * (others.cumsum(axis=1) - others / 2)).sum(axis=1)
    return np.asarray(wins / members.sum(axis=1) / others.sum(axis=1))


def _known_mean(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1))
