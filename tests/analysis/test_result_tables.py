"""A result's table keeps the coordinates that say what its values are of."""

import pandas as pd
import pytest

import stepstore as ss

LENGTHS = {"target": "n", "allow_cut_off": True}


@pytest.mark.parametrize(
    ("analyse", "picked"),
    [
        (lambda run: ss.cwa(run, by=["group", "n"], **LENGTHS), {"group": "b"}),
        (lambda run: ss.cwa([run], by="repeat", **LENGTHS), {"run": "main", "repeat": 0, "layer": 1}),
        (lambda run: ss.length_error(run, by="n", **LENGTHS), {"n": 2}),
        (lambda run: ss.logit_lens([run]), {"model": "tiny", "run": "main"}),
        (lambda run: ss.units([run], site="mlp_out"), {"model": "tiny", "run": "main"}),
        (lambda run: ss.probe([run], sites=["mlp_out"]), {"run": "main", "site": "mlp_out"}),
        (lambda run: ss.evaluate([run]), {"model": "tiny", "metric": "words"}),
    ],
)
def test_a_selected_coordinate_stays_a_column(run, analyse, picked):
    result = analyse(run).compute()
    expected = ss.to_table(result.sel({dim: [value] for dim, value in picked.items()}))
    pd.testing.assert_frame_equal(ss.to_table(result.sel(picked)), expected, check_like=True, check_dtype=False)


def test_the_users_own_coordinates_become_columns(run, tmp_path):
    versions = ["1.1", "1.10", "2"] * 7
    result = ss.dla(run).assign_coords(version=("prompt", versions), depth=("layer", ["early", "late"]), seed=3)
    ss.save(result, tmp_path / "t.csv")
    table = ss.open_result(tmp_path / "t.csv")
    assert table["version"].tolist() == [versions[prompt] for prompt in table["prompt"]] and set(table["seed"]) == {3}
    pairs = set(zip(table["layer"].fillna(-1), table["depth"].fillna(""), strict=True))
    assert pairs == {(0, "early"), (1, "late"), (-1, "")}
