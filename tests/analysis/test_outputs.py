"""An output replaces an earlier result, and nothing else."""

from pathlib import Path

import h5py
import pandas as pd
import pytest
import tiny
from helpers import record
from matplotlib.figure import Figure

import stepstore as ss

LENGTHS = "lengths --target n --allow-cut-off"
PCA = "pca --site mlp_out --layer 1"
DIRECTION = "direction --site mlp_out --of step>2 --minus step<2"


def write_own(path):
    table = pd.DataFrame({"prompt": ["Hi"], "value": [3]})
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["mine"] = [1, 2]
    elif path.suffix in (".png", ".pdf", ".svg"):
        Figure((1, 1)).savefig(path)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        path.write_text(table.to_json(orient="records", lines=True) if "json" in path.suffix else table.to_csv())


@pytest.mark.parametrize(
    "command",
    [
        *(f"{LENGTHS} --out mine.{kind}" for kind in ("csv", "parquet", "h5", "zarr")),
        *(f"{PCA} --plot mine.{kind}" for kind in ("pdf", "svg", "png")),
        "active --site mlp_out --out mine.jsonl",
        f"{DIRECTION} --out mine.json",
        "probe --sites mlp_out --layers 1 --save mine.json",
    ],
)
def test_a_users_file_is_refused_before_the_work_and_an_earlier_result_is_replaced(run, cli, reads, command):
    name, *options = command.split()
    write_own(path := Path(options[-1]))
    before = path.read_bytes()
    cli(name, run.path, *options, fails="holds something else")
    assert path.read_bytes() == before and not any("mlp_out/c" in key for key, _ in reads)
    path.unlink()
    for _ in range(2):
        cli(name, run.path, *options)
    assert [each.name for each in Path().iterdir()] == [path.name]


def test_every_commands_table_is_known_for_a_result_until_the_user_adds_to_it(run, cli):
    commands = [
        "dla --heads",
        "lens --top",
        "cwa --target n --allow-cut-off --by group",
        f"{LENGTHS} --by group,n",
        "probe --sites mlp_out --baseline n",
        "probe --sites mlp_out --kind mass-mean --target group",
        "units --site mlp_out",
        f"evaluate --baseline {run.path}",
        "active --site mlp_out",
        PCA,
        LENGTHS,
    ]
    for name, *options in map(str.split, commands):
        cli(name, run.path, *options, "--out", "t.csv")
        pd.read_csv("t.csv").assign(notes="mine").to_csv("noted.csv", index=False)
        cli(name, run.path, *options, "--out", "noted.csv", fails="holds something else")


def test_saving_in_python_spares_the_users_files_too(run, tmp_path):
    own = ss.logit_lens(run).rename(logit="mine").mean("step", keep_attrs=True)
    direction = ss.Direction("mlp_out", 0, [1.0, 2.0])
    for name, save in (("a.csv", lambda path: ss.save(own, path)), ("a.json", direction.save), ("a", direction.save)):
        for _ in range(2):
            save(tmp_path / name)
        write_own(tmp_path / name)
        with pytest.raises(ss.StepstoreError, match="holds something else"):
            save(tmp_path / name)


def test_a_lazy_result_is_not_computed_for_a_file_that_is_refused(run, tmp_path, reads):
    (tmp_path / "mine.csv").write_text("prompt,topic\nHi,owls\n")
    with pytest.raises(ss.StepstoreError, match="holds something else"):
        ss.save(ss.dla(run), tmp_path / "mine.csv")
    assert not any("mlp_out/c" in key for key, _ in reads)


def test_saved_results_do_not_say_where_the_model_or_the_store_lies(run, model_folder, tmp_path):
    ss.fit_probe(run, site="mlp_out", layer=1).save(tmp_path / "probe.json")
    ss.difference_of_means(run, site="mlp_out", layer=1, of="step>2", minus="step<2").save(tmp_path / "direction.json")
    for name, result in {"dla": ss.dla(run), "units": ss.units(run, site="mlp_out"), "text": ss.evaluate(run)}.items():
        for kind in ("csv", "h5"):
            ss.save(result, tmp_path / f"{name}.{kind}")
    private = str(Path(model_folder).parent.parent).encode()
    assert not [path.name for path in tmp_path.iterdir() if private in path.read_bytes()]


def test_a_result_in_hdf5_keeps_texts_with_nul(tmp_path):
    rows = [{"prompt": "a\0b", "cell": cell} for cell in ("\0", "\u2400")]
    ss.save(ss.dla(record(tmp_path / "store", tiny.build(), rows, max_new_tokens=1)), tmp_path / "dla.h5")
    opened = ss.open_result(tmp_path / "dla.h5")
    assert opened["prompt_text"].to_numpy().tolist() == ["a\0b"] * 2
    assert opened["col_cell"].to_numpy().tolist() == ["\0", "\u2400"]
