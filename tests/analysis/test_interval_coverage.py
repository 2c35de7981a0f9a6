"""Intervals hold the truth at least 90% of the time on skewed and rare outcomes, and stay narrow on normal ones.

Each column of a sample is one trial.
"""

import numpy as np
import pytest
from scipy import stats

from stepstore.analysis.common.means import Mean

TRIALS = 1500
PROMPTS = [10, 15, 20, 30, 50, *(pytest.param(n, marks=pytest.mark.slow) for n in (100, 200))]
RATES = [0.002, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5]


def outcomes(random, shape):
    """Yield a name, a sample, its true mean, and how much two values could differ."""
    uniform, normal = random.random(shape), random.normal(size=shape)
    for rate in (*RATES, *(1 - np.array(RATES))):
        yield f"rate {rate}", 1.0 * (uniform < rate), rate, 1
    for rise in (0.02, 0.05, 0.1, 0.2, 0.4):
        for fall in (0.01, 0.03, 0.1, 0.2):
            yield f"flips {rise} {fall}", 1.0 * (uniform < rise) - (uniform > 1 - fall), rise - fall, 1
    for sigma in (0.5, 1, 1.25):
        yield f"log-normal {sigma}", np.exp(sigma * normal), np.exp(sigma**2 / 2), 0
        yield f"mirrored log-normal {sigma}", 7 - np.exp(sigma * normal), 7 - np.exp(sigma**2 / 2), 0
    yield "two log-normals", np.exp(0.5 + normal) - np.exp(random.normal(size=shape)), np.e - np.e**0.5, 0
    for share in (0.02, 0.05, 0.1, 0.2, 0.5):
        yield f"zero-inflated {share}", (uniform < share) * np.exp(normal), share * np.e**0.5, 3
        for shift in (0.5, 2):  # A few texts change by about as much as prompts differ.
            yield f"mostly unchanged {share} {shift}", (uniform < share) * (shift + normal), share * shift, 3


def coverage(ends, truth):
    return np.mean((ends[0] <= truth) & (truth <= ends[1]))


@pytest.mark.parametrize("n_prompts", PROMPTS)
def test_skewed_and_rare_outcomes_are_covered(n_prompts):
    found = {
        name: coverage(Mean.of(sample, np.arange(n_prompts), spread).interval(), truth)
        for name, sample, truth, spread in outcomes(np.random.default_rng(0), (n_prompts, TRIALS))
    }
    assert not {name: share for name, share in found.items() if share < 0.9}


@pytest.mark.parametrize("n_prompts", [5, 8, 10, 20, 50])
@pytest.mark.parametrize("sign", [1, -1])
def test_long_tails_of_one_sign_are_covered_from_a_handful_of_prompts(n_prompts, sign):
    random, shape = np.random.default_rng(3), (n_prompts, 2 * TRIALS)
    for sample, truth in (
        (random.lognormal(sigma=1.5, size=shape), np.exp(1.5**2 / 2)),
        (random.exponential(size=shape), 1),
        (random.pareto(2.5, shape), 1 / 1.5),
    ):
        assert coverage(Mean.of(sign * sample, np.arange(n_prompts)).interval(), sign * truth) >= 0.9


@pytest.mark.parametrize("sizes", [[4] * 10, [1, 2, 3, 8] * 5], ids=["even", "uneven"])
@pytest.mark.parametrize("alike", [0.5, 1])
def test_they_are_covered_with_repeats_that_resemble_each_other(sizes, alike):
    random, units = np.random.default_rng(1), np.repeat(range(len(sizes)), sizes)
    is_copy = random.random((len(units), TRIALS)) < alike
    drawn = zip(outcomes(random, (len(sizes), TRIALS)), outcomes(random, is_copy.shape), strict=True)
    found = {
        name: coverage(Mean.of(np.where(is_copy, of_prompt[units], own), units, spread).interval(), truth)
        for (name, of_prompt, truth, spread), (_, own, *_) in drawn
    }
    assert not {name: share for name, share in found.items() if share < 0.9}


@pytest.mark.parametrize(("n_prompts", "most"), [(10, 1.35), (20, 1.2), (50, 1.1), (200, 1.03)])
def test_normal_values_get_little_more_than_students_interval(n_prompts, most):
    sample = 100 + np.random.default_rng(2).normal(size=(n_prompts, TRIALS))
    low, high = Mean.of(sample, np.arange(n_prompts), 1000).interval()
    students = stats.ttest_1samp(sample, 0).confidence_interval()
    assert (low <= students.low + 1e-9).all() and (high >= students.high - 1e-9).all()
    assert np.mean(high - low) < most * np.mean(students.high - students.low)


@pytest.mark.parametrize("n_prompts", [20, 200])
def test_a_rate_gets_about_the_exact_binomial_interval(n_prompts):
    counts = np.arange(n_prompts + 1)
    low, high = Mean.of(1.0 * (np.arange(n_prompts)[:, None] < counts), np.arange(n_prompts), 1).interval().clip(0, 1)
    exact = np.array([stats.binomtest(count, n_prompts).proportion_ci() for count in counts])
    np.testing.assert_allclose(high - low, np.ptp(exact, axis=1), rtol=0.35)
