"""Exports, and stores on real S3 and HTTP servers on the loopback address."""

import http.server
import json
import re
import shutil
import socket
import threading
from functools import partial
from pathlib import Path

import boto3
import numpy as np
import pytest
import tiny
import xarray as xr
from helpers import assert_same_run, record
from moto.server import ThreadedMotoServer
from synthetic import write_run

import stepstore as ss
from stepstore.store.folders.locations import open_folder
from stepstore.store.writing import claims


class StaticFiles(http.server.BaseHTTPRequestHandler):
    """Serves byte ranges but no listings. With `server.flaky`, every other request fails in one of three ways."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        path = server.root / re.sub(r"^/(datasets/lab/acts/resolve/main/)?", "", self.path)
        fault = server.tries[self.path] = server.tries.get(self.path, -1) + 1
        fault = ["busy", None, "dropped", None, "cut", None][fault % 6] if server.flaky else None
        if fault == "dropped":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if fault == "busy" or not path.is_file():
            return self.send_error(503 if fault == "busy" else 404)
        data, byte_range = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, stop = (int(byte_range[1]), min(len(data), int(byte_range[2]) + 1)) if byte_range else (0, len(data))
        if byte_range and start >= len(data):
            return self.send_error(416)
        self.send_response(206 if byte_range else 200)
        self.send_header("Content-Length", str(stop - start))
        if byte_range:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
        self.end_headers()
        if self.command == "GET":
            server.sent.append(self.wfile.write(data[start : stop - (fault == "cut")]))

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def web(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StaticFiles) as server:
        server.root, server.sent, server.tries, server.flaky = tmp_path, [], {}, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.socket.listen(64)
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT_URL": endpoint,
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": "test",
            "REGION": "us-east-1",
        }
        for name, value in {**settings, "EC2_METADATA_DISABLED": "true"}.items():
            patch.setenv(f"AWS_{name}", value)
        boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(Bucket="lab")
        yield "s3://lab"
    server.stop()


@pytest.mark.parametrize("flaky", [False, True])
def test_a_run_on_a_static_server_equals_the_local_one(own_run, web, flaky):
    web.flaky = flaky
    remote = ss.open_run(f"{web.url}/store/tiny/main")
    xr.testing.assert_equal(ss.dla(remote, heads=True).compute(), ss.dla(own_run, heads=True).compute())
    assert set(remote.dataset) == set(own_run.dataset) and ss.info(f"{web.url}/store")["run"].tolist() == ["main"]


def test_damage_is_named_over_http(own_run, web):
    Path(own_run.path, "mlp_out/c.0.0.0.0").write_bytes(b"short")
    Path(own_run.path, "embed/c.0.0.0").unlink()
    for name, fault in (("mlp_out", "is cut short"), ("embed", "is missing")):
        with pytest.raises(ss.DamagedStoreError, match=f"{name}/c.0.0.0.* {fault}"):
            ss.open_run(f"{web.url}/store/tiny/main")[name].compute()
    assert len(ss.verify(f"{web.url}/store").damage) == 2


def test_probing_one_layer_transfers_little_more_than_it(tmp_path, web):
    random = np.random.default_rng(0)
    write_run(
        tmp_path / "m/r", np.full(64, 16), lambda _, p, s: random.normal(size=(len(p), 8, 256)), width=256, layers=8
    )
    ss.probe(f"{web.url}/m/r", layers=[3]).compute()
    one_layer = sum(path.stat().st_size for path in (tmp_path / "m/r/attn_out").rglob("*") if path.is_file()) / 8
    assert one_layer * 0.95 < sum(web.sent) < one_layer * 1.2


def test_a_hub_path_opens(own_run, web, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", web.url)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert_same_run(ss.open_run("hf://datasets/lab/acts/store/tiny/main"), own_run, 0)


@pytest.fixture(scope="module")
def extract_six(model_folder, prompt_rows):
    return partial(record, model=model_folder, prompts=prompt_rows[:6], max_new_tokens=20)


@pytest.fixture(scope="module")
def local(extract_six, tmp_path_factory):
    return extract_six(tmp_path_factory.mktemp("local"))


@pytest.fixture(scope="module")
def on_s3(extract_six, bucket):
    """A run in the store `store` of the bucket. Tests must not change it."""
    return extract_six(f"{bucket}/store")


def test_a_run_written_to_s3_equals_a_local_one(on_s3, local):
    assert_same_run(on_s3, local)


def test_a_run_on_s3_is_repaired(bucket, extract_six, local):
    open_folder(extract_six(f"{bucket}/damaged").path).delete("embed/c.1.0.0")
    assert ss.verify(f"{bucket}/damaged", repair=True).damage[0].prompts == range(4, 6)
    assert_same_run(extract_six(f"{bucket}/damaged"), local)


def test_a_store_is_exported_within_s3_and_from_it(bucket, on_s3, local, tmp_path):
    ss.export(f"{bucket}/store", f"{bucket}/copy")
    ss.export(f"{bucket}/copy", tmp_path / "back")
    assert_same_run(ss.open_run(tmp_path / "back/tiny/main"), local)


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(claims, "LEASE_SECONDS", 2.0)


def test_a_live_claim_on_s3_keeps_a_second_writer_out(bucket, short_leases):
    folder = open_folder(f"{bucket}/live")
    with (
        claims.claim(folder, "c"),
        pytest.raises(ss.StepstoreError, match="Another process"),
        claims.claim(folder, "c"),
    ):
        pass


def test_a_stale_claim_on_s3_is_taken_over_and_a_lost_one_is_noticed(bucket, short_leases):
    folder, elsewhere = open_folder(f"{bucket}/stale"), json.dumps({"host": "elsewhere", "pid": 1, "id": "x"}).encode()
    folder.put("c", elsewhere)
    with claims.claim(folder, "c") as check:  # The other holder sends no heartbeat, so its lease runs out.
        check()
        folder.put("c", elsewhere)
        with pytest.raises(ss.StepstoreError, match="Another process"):
            for _ in range(200):
                threading.Event().wait(0.05)
                check()


@pytest.fixture(scope="module")
def edited(run, tmp_path_factory):
    """An edited run, in a copy of the shared store."""
    store = shutil.copytree(Path(run.path).parents[1], tmp_path_factory.mktemp("edited") / "store")
    edit = ss.Zero(ss.Target("resid_post", 0, [1]))
    return ss.intervene(store / "tiny/main", edit, name="e", recording=ss.Recording(logits=3))


@pytest.fixture(params=["copy", "copy.zip"])
def exported(request, edited, tmp_path):
    ss.export(Path(edited.path).parents[1], tmp_path / request.param)
    return tmp_path / request.param


def test_a_whole_copy_is_sound_and_equal_on_disk_and_over_http(exported, run, edited, web):
    assert_same_run(ss.open_run(exported / "tiny/e"), edited, 0)
    assert_same_run(ss.open_run(f"{web.url}/{exported.name}/tiny/main"), run, 0)
    assert not ss.verify(exported).damage


def test_a_copy_has_a_data_card(exported):
    assert 'run: "tiny/main"' in open_folder(exported).get("README.md").decode()


def test_a_copy_is_never_overwritten(exported, run):
    with pytest.raises(ss.StepstoreError, match="exists already"):
        ss.export(run, exported)


def test_a_store_zipped_by_hand_opens(own_run, tmp_path):
    archive = shutil.make_archive(tmp_path / "mine", "zip", tmp_path, "store")
    assert_same_run(ss.open_run(f"{archive}/tiny/main"), own_run, 0)


@pytest.mark.parametrize("name", ["part", "part.h5"])
def test_a_subset_holds_only_the_chosen_sites_layers_and_prompts(run, cli, name):
    cli(
        "export",
        run.path,
        name,
        "--sites",
        "mlp_out,embed",
        "--layers",
        "-1",
        "--prompts",
        "1:12,20",
        "--where",
        "n!=2",
    )
    copy = xr.open_dataset(name, group="tiny/main", engine="h5netcdf" if name.endswith("h5") else "zarr")
    prompts = [prompt for prompt in [*range(1, 12), 20] if prompt % 3 != 1]
    assert copy["col_original_prompt"].to_numpy().tolist() == prompts and "attn_out" not in copy
    for array in ("mlp_out", "embed", "logits", "token", "char_end", "n_steps", "col_group"):
        expected = run.dataset.sel(prompt=prompts, layer=[1])[array]
        assert copy[array].dims == expected.dims and (copy[array].dtype == expected.dtype or array == "col_group")
        np.testing.assert_array_equal(copy[array], expected)


def test_hdf5_gets_a_visible_symbol_for_a_nul_character(tmp_path):
    ss.export(record(tmp_path / "s", tiny.build(), ["a\0b"]), tmp_path / "a.h5")
    assert xr.open_datatree(tmp_path / "a.h5")["llama/main/prompt_text"].item() == "a\u2400b"
