"""A run that is made from a selection says which column holds its prompts' old numbers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import QUIET, record

import stepstore as ss

pytestmark = pytest.mark.filterwarnings("ignore:.*(cut off|lacks embed)")
SITES = {"sites": ["attn_out", "mlp_out"], "logits": "none"}


@pytest.fixture(scope="module")
def reversed_numbers(tmp_path_factory, model_folder):
    """A run whose user has two columns that look just like old numbers, and would pair the wrong prompts."""
    rows = [
        {"prompt": f"{text} {i}", "n": 1, "original_prompt": 5 - i, "original_prompt_number": 15 - i}
        for i, text in enumerate(tiny.PROMPTS[:6])
    ]
    return record(tmp_path_factory.mktemp("own") / "store", model_folder, rows, max_new_tokens=4, **SITES)


def test_a_users_column_is_never_taken_for_the_old_numbers(reversed_numbers, tmp_path):
    run, ours = reversed_numbers, "original_prompt_number_number"
    part = ss.intervene(run.select([1, 2, 4]), [], name="part", recording=ss.Recording(**SITES), compute=QUIET)
    ss.export(run, tmp_path / "once", prompts=[1, 2, 4], progress=False)
    ss.export(tmp_path / "once", tmp_path / "twice", prompts=[1, 2], progress=False)
    twice = ss.open_run(tmp_path / "twice/tiny/main")
    assert [each.attrs["original_column"] for each in (run, part, twice)] == [None, ours, ours]
    assert twice.table()[[ours, "original_prompt"]].to_numpy().tolist() == [[2, 3], [4, 1]]
    both = ss.dla([run, part])["mlp"].sel(model="tiny", prompt=[1, 2, 4])
    np.testing.assert_allclose(both.sel(run="part"), both.sel(run="main"), atol=1e-3)
    for name, each in (("run", run), ("twice", twice)):
        ss.save(ss.dla(each), tmp_path / f"{name}.h5")
    paired = ss.cwa(tmp_path / "twice.h5", target="n", baseline=tmp_path / "run.h5", allow_cut_off=True)
    assert abs(paired["mlp"]).max() < 1e-4


def test_an_export_of_release_2s_selection_says_which_column_it_is(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "release_2.zip", tmp_path)
    assert "original_column" not in ss.open_run(tmp_path / "store/tiny/selected").attrs
    ss.export(tmp_path / "store/tiny/selected", tmp_path / "copy", prompts=[1, 3], progress=False)
    copy = ss.open_run(tmp_path / "copy/tiny/selected")
    assert copy.table()[copy.attrs["original_column"]].tolist() == [5, 11]
