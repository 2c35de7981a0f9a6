"""What is meant for others holds no path of this machine, and no secret."""

import json

import pytest
import tiny
from helpers import QUIET, assert_same_run, record

import stepstore as ss
from stepstore.store.format.private_paths import without_paths


def test_no_export_or_report_shows_where_the_model_the_prompts_or_the_store_were(tmp_path):
    home, out = tmp_path / "alice_smith", tmp_path / "out"
    model = tiny.save(home / "models/tiny")
    (home / "prompts.json").write_text(json.dumps([{"prompt": "a b", "n": 2}]))
    run = record(home / "store", model, home / "prompts.json", max_new_tokens=3, sites=["attn_out", "mlp_out"])
    ss.intervene(run, ss.Patch(ss.Target("mlp_out", 0), run), name="patched", compute=QUIET)
    for name in ("copy", "copy.zip", "copy.h5"):
        ss.export(home / "store", out / name, progress=False)
    ss.write_report(home / "store/tiny/patched", out / "report.html", progress=False)
    assert not [path for path in out.rglob("*") if path.is_file() and b"alice_smith" in path.read_bytes()]

    copy = ss.open_run(out / "copy/tiny/main")
    assert copy.attrs["model"] == run.attrs["model"] | {"id": "tiny"} and copy.attrs["local"] == ["id"]
    again = ss.intervene(copy, [], name="again", model=model, compute=QUIET)
    assert again.table().equals(run.table())
    assert_same_run(copy, run, 0)


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("/home/alice/lora", "lora"),
        ("/home/alice/lora/", "lora"),
        ("~/alice/lora", "lora"),
        (r"C:\Users\alice\lora", "lora"),
        (r"\\server\alice\lora", "lora"),
        ("https://alice:secret@host/lora?token=secret/x", "lora"),
        ("https://alice:secret@host", "host"),
        ("owner/lora", "owner/lora"),
    ],
)
def test_a_place_keeps_only_its_last_part_wherever_it_stands(place, shown):
    model = {"id": "owner/name", "adapter": place, "config": {"tower": {"path": place}, "width": 8}}
    public = without_paths({"model": model, "edits": [{"name": place, "source": {"run": "tiny/main"}}]})
    assert (public["model"]["id"], public["model"]["adapter"]) == ("owner/name", shown)
    assert public["edits"] == [{"name": shown, "source": {"run": "tiny/main"}}]
    assert public["model"]["config"]["width"] == 8 and "alice" not in json.dumps(public)
