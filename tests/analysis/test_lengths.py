"""Counting words, and the errors of texts' lengths."""

import numpy as np
import pytest

import stepstore as ss
from stepstore.analysis.text.lengths import lengths_by_step
from stepstore.text import count_words


def test_a_word_needs_a_letter_or_digit_and_ends_at_a_space():
    assert [count_words(text) for text in ("The dog .", "l'uomo", "well-known", "- _ 3")] == [2, 1, 1, 1]


def test_the_words_at_every_step_equal_a_count_of_the_text_so_far():
    random = np.random.default_rng(0)
    for _ in range(200):
        text = "".join(random.choice(list("a é\n._-3🙂"), 12))
        assert lengths_by_step(text, np.arange(13), False, "words").tolist() == [
            count_words(text[:i]) for i in range(13)
        ]


def test_length_errors_equal_those_of_pandas(run):
    table = run.table()
    errors = (table["completion"].map(count_words) - table["n"])[table["group"] == "b"]
    described = ss.length_error(run, target="n", by="group").sel(group="b")
    assert [described[name] for name in ("mean", "std", "q75", "mae")] == pytest.approx(
        [errors.mean(), errors.std(), errors.quantile(0.75), errors.abs().mean()]
    )
