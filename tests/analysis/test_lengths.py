"""Counting words, and the errors of texts' lengths."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from synthetic import write_run

import stepstore as ss
from stepstore.analysis.text.lengths import lengths_by_step
from stepstore.text.words import count_words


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
    described = ss.length_error(run, target="n", by="group", allow_cut_off=True).sel(group="b")
    assert [described[name] for name in ("mean", "std", "q75", "mae")] == pytest.approx(
        [errors.mean(), errors.std(), errors.quantile(0.75), errors.abs().mean()]
    )


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    """Two runs whose prompts nearly all have their own `item`, `source` and `batch`, so the grid has 10⁷ cells."""
    store, item = tmp_path_factory.mktemp("scattered"), np.r_[0, np.arange(199)]
    columns = {"item": item, "source": np.array([f"s{each}" for each in item], object), "batch": 1000 - item}
    options = {"width": 1, "sites": ("attn_out", "mlp_out")}
    return [
        write_run(
            store / "m" / name,
            np.full(200, 3),
            lambda _, prompt, __: prompt[:, None, None] + 0.0,
            columns=columns | {"item": item + shift, "n": np.arange(200)},
            **options,
        )
        for name, shift in (("a", 0), ("b", 100))
    ]


@pytest.mark.filterwarnings("ignore:.*(lacks embed|one prompt only)")
@pytest.mark.parametrize("analyse", [ss.length_error, pytest.param(ss.cwa, marks=pytest.mark.slow)])
def test_many_categories_take_memory_in_proportion_to_the_prompts(scattered, analyse, tmp_path):
    by = ["item", "source", "batch"]
    ss.to_table(analyse(scattered[0].select([0, 1]), target="n", by=by))  # This imports all that is needed.
    tracemalloc.start()
    try:
        result = analyse(scattered, target="n", by=by).compute()
        table, (_, peak) = ss.to_table(result), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6 and result.sizes["combination"] == 2 * 199
    row = table.query("run == 'b' and item == 100 and source == 's0' and batch == 1000")
    pair = analyse(scattered[1].select([0, 1]), target="n", by=[])
    if analyse is ss.cwa:
        assert row.query("component == 'mlp'")["value"].item() == pytest.approx(pair["mlp"].compute().item())
    else:
        assert len(table) == 2 * 199 and row["mae"].item() == pair["mae"] and row["count"].item() == 2
    ss.save(result, tmp_path / "result.zarr")
    xr.testing.assert_equal(ss.open_result(tmp_path / "result.zarr")["source"], result["source"])
