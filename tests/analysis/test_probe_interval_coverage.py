"""The intervals of probes and of unit scores hold the truth on skewed targets and rare classes."""

import numpy as np
import pytest
from scipy.stats import norm

from stepstore.analysis.probes.scoring import Scorer
from stepstore.analysis.probes.unit_ranks import rank_units

TRIALS = 200


def target_and_prediction(kind, random, n):
    known, noise, uniform = random.normal(size=n), random.normal(size=n), random.random(n)
    if kind == "log-normal":
        return np.exp(0.7 * (known + noise)), np.exp(0.7 * known + 0.245)
    if kind == "zero-inflated":
        return (uniform < 0.2) * np.exp(0.5 * (known + noise)), 0.2 * np.exp(0.5 * known + 0.125)
    chance = 1 / (1 + np.exp(4 - 2 * known))
    return 1.0 * (uniform < chance), chance


def assert_covered(scores, truth):
    _, low, high = np.transpose(scores)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9


@pytest.mark.parametrize("n_prompts", [10, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["log-normal", "zero-inflated", "rare"])
def test_r2_of_a_skewed_target_is_covered(kind, n_prompts):
    random, of_probes, of_units = np.random.default_rng(0), [], []
    target, predicted = target_and_prediction(kind, random, 1_000_000)
    truth = 1 - np.square(target - predicted).mean() / target.var()
    for seed in range(TRIALS):
        target, predicted = target_and_prediction(kind, random, n_prompts)
        if np.ptp(target):  # A constant target is refused.
            of_probes.append(Scorer(target, None, np.arange(n_prompts), seed).scores(predicted[:, None])[0])
            errors, totals = (np.square(target - each).reshape(10, -1).sum(1) for each in (predicted, target.mean()))
            of_units.append(rank_units(errors[None], totals, seed)[:3, 0])
    assert_covered(of_probes, truth)
    assert_covered(of_units, truth)


@pytest.mark.parametrize(("n_prompts", "distance"), [(10, 1), pytest.param(60, 2.5, marks=pytest.mark.slow)])
def test_the_scores_of_a_rare_class_are_covered(n_prompts, distance):
    random, scores = np.random.default_rng(1), []
    for seed in range(TRIALS):
        if (labels := random.random(n_prompts) < 0.05).any():
            score = random.normal(size=n_prompts) + distance * labels
            scorer = Scorer(np.array(["a", "b"], object)[1 * labels], ["a", "b"], np.arange(n_prompts), seed)
            scores.append(scorer.scores(np.column_stack([score > 0.75 * distance, -score, score])))
    common, rare = norm.cdf(0.75 * distance), norm.cdf(0.25 * distance)
    truths = 0.95 * common + 0.05 * rare, (common + rare) / 2, norm.cdf(distance / 2**0.5)
    for of_metric, truth in zip(np.swapaxes(scores, 0, 1), truths, strict=True):
        assert_covered(of_metric, truth)
