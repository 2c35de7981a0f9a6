"""Figures draw the numbers of their results, and runs and figures show themselves in a notebook."""

import numpy as np
import pytest
import tiny
from helpers import QUIET, record
from matplotlib.cbook import boxplot_stats

import stepstore as ss

WORDS = [1, 2, 2, 3, 3, 4, 30]


@pytest.fixture(scope="module")
def lengths(tmp_path_factory):
    rows = [{"prompt": "<b>Hi", "said": " a" * (count + n), "n": n, "kind": "x"} for n in (2, 5) for count in WORDS]
    return record(tmp_path_factory.mktemp("lengths"), tiny.build(), rows, replay="said", max_new_tokens=40)


def test_outliers_are_those_of_a_box_plot(lengths):
    kept = [count for count in WORDS if count not in boxplot_stats(np.array(WORDS))[0]["fliers"]]
    result = ss.length_error(lengths, target="n", by=["kind", "n"], outliers=False)
    margin = 1.96 * np.std(kept, ddof=1) / len(kept) ** 0.5
    assert len(kept) == 6 and result["count"].to_numpy().tolist() == [[6, 6]]
    (ax,) = ss.plot_mae(result, across="n", lines="kind").axes
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[2, np.mean(kept)], [5, np.mean(kept)]])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(np.mean(kept) + margin)


def test_box_plots(lengths):
    (ax,) = ss.plot_length_errors({"all": lengths, "long": lengths.where("n=5")}, target="n").axes
    boxes = [box.get_path().vertices[:, 1] for box in ax.patches]
    drawn = [(box.min(), box.max()) for box in boxes if np.isfinite(box).all()]
    assert drawn == [tuple(np.percentile(WORDS, [25, 75]))] * 3 and ax.get_xlabel() and ax.get_ylabel()


def test_changes(own_run):
    edited = ss.intervene(own_run, ss.Zero(ss.Target("attn_out", 0)), name="zero", compute=QUIET)
    (ax,) = ss.plot_changes(ss.evaluate([edited], baseline=own_run)).axes
    change = edited.table()["words"].mean() - own_run.table()["words"].mean()
    low, high = ax.collections[0].get_segments()[0][:, 0]
    assert low < change < high and ax.lines[0].get_xdata() == pytest.approx(change)
    with pytest.raises(ss.StepstoreError, match="baseline"):
        ss.plot_changes(ss.evaluate(edited))


def test_a_unit_score_lies_in_its_interval(run):
    ranking = ss.to_table(ss.units(run, site="attn_out", layer=1))
    assert (ranking["r2_low"] < ranking["r2"]).all() and (ranking["r2"] < ranking["r2_high"]).all()


def test_notebooks(lengths):
    html = lengths._repr_html_()
    assert "&lt;b&gt;Hi" in html and "<b>Hi" not in html and "resid_post" in html
    assert ss.plot_cwa(ss.cwa(lengths, target="n", by=[]))._repr_png_().startswith(b"\x89PNG")
