"""Damaged stores: every reader names the fault, and a repair makes them whole."""

import re
import shutil
from pathlib import Path

import pytest
import zarr
from helpers import assert_same_run, record

import stepstore as ss


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is missing": Path.unlink,
    "is cut short": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "fails its checksum": flip,
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_every_analysis_names_a_damaged_shard(own_run, fault, tmp_path):
    DAMAGE[fault](Path(own_run.path, "mlp_out/c.1.0.0.0"))
    for read in (
        lambda: own_run["mlp_out"].mean().compute(),
        lambda: ss.dla(own_run).compute(),
        lambda: ss.cwa(own_run, target="n", allow_cut_off=True).compute(),
        lambda: ss.probe(own_run).compute(),
        lambda: ss.units(own_run, site="mlp_out").compute(),
        lambda: list(ss.RowBatches(own_run, site="mlp_out", layer=0)),
        lambda: ss.export(own_run, tmp_path / "copy"),
    ):
        with pytest.raises(ss.DamagedStoreError, match=f"mlp_out/c.1.0.0.0 {fault}"):
            read()
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("fault", DAMAGE)
@pytest.mark.parametrize(
    "key",
    [
        "main/logits/c.1.0.0",
        "main/n_steps/c.1",
        "main/n_steps/commits/1.json",
        "main/input_ids/c.0.0",
        "main/embed/zarr.json",
        "weights/unembed/c.0.0",
    ],
)
@pytest.mark.slow
def test_verify_finds_the_damage_and_a_repair_redoes_only_that_part(
    own_run, run, key, fault, cli, model_folder, prompt_rows
):
    DAMAGE[fault](Path("store/tiny", key))
    report = cli("verify", "store", status=1).out
    assert key in report and ("damaged prompts 4-7" in report) == bool(re.search(r"[./]1", key))
    untouched = Path(own_run.path, "logits/c.0.0.0").stat().st_mtime_ns
    cli("verify", "store", "--repair")
    assert_same_run(record("store", model_folder, prompt_rows, max_new_tokens=20), run)
    assert "No damage" in cli("verify", "store").out
    assert Path(own_run.path, "logits/c.0.0.0").stat().st_mtime_ns == untouched


def test_a_sound_shard_in_the_wrong_place_is_detected(own_run):
    shutil.copy(Path(own_run.path, "embed/c.0.0.0"), Path(own_run.path, "embed/c.1.0.0"))
    shutil.copy(Path(own_run.path, "logits/c.2.0.0"), Path(own_run.path, "logits/c.2.7.0"))
    with pytest.raises(ss.DamagedStoreError, match=r"embed/c\.1\.0\.0"):
        own_run["embed"].compute()
    assert [damage.prompts for damage in ss.verify(own_run.path).damage] == [range(4, 8), range(8, 12)]


def test_commits_without_metadata_are_never_overwritten(own_run, tmp_path, model_folder):
    Path(own_run.path, "zarr.json").unlink()
    assert not ss.verify(tmp_path / "store").damage[0].repairable
    with pytest.raises(ss.DamagedStoreError, match="committed prompts"):
        record(tmp_path / "store", model_folder)


def test_an_array_name_cannot_lead_out_of_the_store(own_run):
    path = Path(own_run.path, "zarr.json")
    path.write_text(path.read_text().replace('"embed":{', '"..":{'))
    with pytest.raises(ss.DamagedStoreError, match="unexpected array"):
        ss.open_run(own_run.path)


@pytest.mark.parametrize("damage", [Path.unlink, flip])
def test_a_damaged_attribution_file_is_an_error(run, cli, damage):
    cli("dla", run.path, "--heads", "--where", "finish_reason=eos", "--out", "a.zarr")
    damage(Path("a.zarr/attn/c/0/0/0/0"))
    cli("cwa", "a.zarr", "--target", "n", fails="a.zarr/attn")


def test_a_model_without_metadata_is_reported(own_run, tmp_path):
    (tmp_path / "store/tiny/zarr.json").unlink()
    assert "tiny/zarr.json is missing" in ss.verify(tmp_path / "store").damage[0].fault


def test_lost_targets_in_an_attribution_file_are_an_error(run, cli):
    cli("dla", run.path, "--out", "a.zarr")
    Path("a.zarr/col_n/c/0").unlink()
    cli("cwa", "a.zarr", "--target", "n", fails="coordinates in a.zarr")


def test_a_lost_attribute_is_named_on_opening_and_by_verify(own_run):
    path = Path(own_run.path, "zarr.json")
    path.write_text(path.read_text().replace('"n_heads":', '"unknown":'))
    with pytest.raises(ss.DamagedStoreError, match="lacks 'n_heads'"):
        ss.open_run(own_run.path)
    (damage,) = ss.verify(own_run.path, progress=False).damage
    assert "lacks 'n_heads'" in damage.fault and not damage.repairable


def test_verify_reports_a_changed_setting_but_not_a_note_that_a_user_added(own_run):
    group = zarr.open_group(own_run.path)
    group.attrs["note"] = "mine"
    assert not ss.verify(own_run.path).damage
    group.attrs["summation"] = {"dtype": "bfloat16", "order": "in_turn"}
    (damage,) = ss.verify(own_run.path).damage
    assert "zarr.json was changed" in damage.fault and not damage.repairable
