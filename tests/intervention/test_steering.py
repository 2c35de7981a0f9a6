"""Users' own metrics, and sweeps of a direction over layers and strengths."""

import numpy as np
import pytest
import tiny
from helpers import QUIET, record

import stepstore as ss
from stepstore.text.words import count_words


@pytest.fixture(scope="module")
def model():
    return ss.load_model(tiny.build(), tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def plain(tmp_path_factory, model, prompt_rows):
    return record(tmp_path_factory.mktemp("steering"), model, prompt_rows[:8])


@pytest.fixture(scope="module")
def direction(plain):
    return ss.difference_of_means(plain, site="resid_post", layer=1, of=["step>=6"], minus=["step<3"])


def letters(text, n):
    return len(text) * n


def test_an_own_metric_is_treated_like_ours(plain, model, direction):
    edited = ss.intervene(plain, ss.Add(direction, 8), name="pushed", model=model, compute=QUIET)
    own = {"mine": count_words, "letters": letters, "some": lambda text, n: None if n == 1 else n}
    result = ss.evaluate(edited, baseline=plain, metrics=own)
    for name in ("mean", "se", "diff", "diff_low", "diff_high", "p"):
        assert result[name].sel(metric="mine").item() == result[name].sel(metric="words").item()
    table = edited.table()
    assert result["mean"].sel(metric="letters") == pytest.approx((table["completion"].str.len() * table["n"]).mean())
    assert result["mean"].sel(metric="some") == pytest.approx(table["n"][table["n"] > 1].mean())
    assert result["diff"].sel(metric="letters") != 0


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"m": lambda text: [1, 2]}, "returned a list for prompt 0"),
        ({"m": lambda text: np.inf}, "returned inf"),
        ({"m": lambda text: 1 / 0}, "failed on prompt 0 .* division by zero"),
        ({"m": lambda text, colour: 1}, "colour"),
        ({"words": len}, "already"),
        ("rouge_l", "no function"),
    ],
)
def test_a_wrong_metric_gets_one_line(plain, metrics, message):
    with pytest.raises(ss.StepstoreError, match=message):
        ss.evaluate(plain, metrics=metrics)


def test_each_cell_of_a_sweep_is_that_edit(plain, model, direction):
    options = {"name": "grid", "layers": [1, 0], "metrics": letters, "model": model, "compute": QUIET}
    grid = ss.sweep_direction(plain, direction, [8, -4], **options)
    for layer, factor in [(0, 8), (1, -4)]:
        edit = ss.Add(ss.Direction("resid_post", layer, direction.vector), factor)
        alone = ss.intervene(plain, edit, name=f"alone{layer}", model=model, compute=QUIET)
        cell, expected = grid.sel(layer=layer, factor=factor), ss.evaluate(alone, baseline=plain, metrics=letters)
        assert ss.open_run(cell["path"].item()).table()["completion"].equals(alone.table()["completion"])
        np.testing.assert_allclose(cell["diff_high"], expected["diff_high"].squeeze())
    shown = ss.plot_sweep_map(grid).axes[0]
    assert shown.get_title() == "change in letters" and len(shown.texts) == 4
    assert ss.plot_sweep(grid).axes[0].get_ylabel() == "letters"
    assert len(ss.to_table(grid)) == grid["mean"].size
