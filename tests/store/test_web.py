"""Stores and results on a web server at the loopback address."""

import itertools
import pickle
import shutil
import socket
import time
from collections import Counter, defaultdict
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import xarray as xr
from helpers import assert_same_run
from static_server import serving
from synthetic import write_run

import stepstore as ss
from stepstore.store.folders import retrying
from stepstore.store.format.layout import Tile


@pytest.fixture
def clock(monkeypatch):
    """Make the waits between requests take no time. `clock.now` is how long they would have taken."""
    clock = SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retrying, "time", clock)
    return clock


def flaky():
    """Return an answer that fails every other request for a file, in one of three ways."""
    faults = [
        lambda request: request.send_empty(503),
        lambda request: request.connection.shutdown(socket.SHUT_RDWR),
        lambda request: request.send_file(withheld_bytes=1),
    ]
    turns = defaultdict(lambda: itertools.cycle([each for fault in faults for each in (fault, None)]))
    return lambda request: (next(turns[request.path]) or type(request).send_file)(request)


@pytest.mark.parametrize("is_flaky", [False, True])
def test_a_run_on_a_static_server_equals_the_local_one(own_run, web, clock, is_flaky):
    web.answer = flaky() if is_flaky else web.answer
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


def noise(path, n_steps, layers=8, width=256, **options):
    random = np.random.default_rng(0)

    def values(_, prompt, __):
        return random.normal(size=(len(prompt), layers, width))

    return write_run(path, n_steps, values, width=width, layers=layers, **options)


def test_probing_one_layer_transfers_little_more_than_it(tmp_path, web):
    noise(tmp_path / "m/r", np.full(64, 16))
    ss.probe(f"{web.url}/m/r", layers=[3]).compute()
    one_layer = sum(path.stat().st_size for path in (tmp_path / "m/r/attn_out").iterdir()) / 8
    assert one_layer * 0.95 < sum(web.sent) < one_layer * 1.2


@pytest.mark.filterwarnings("ignore:.*lacks embed")
@pytest.mark.parametrize("job", ["cwa", "export", "verify"])
@pytest.mark.slow
def test_neighbouring_chunks_come_together_and_nothing_comes_twice(tmp_path, web, job):
    shape = {"sites": ["attn_out", "mlp_out"], "tile": Tile(1, 2), "columns": {"n": [3] * 150}}
    noise(tmp_path / "m/r", np.full(150, 6), width=4, **shape)
    {
        "cwa": lambda url: ss.cwa(url, target="n").compute(),
        "export": lambda url: ss.export(url, tmp_path / "copy"),
        "verify": ss.verify,
    }[job](f"{web.url}/m/r")
    requests = [request for request in web.requests if not request[0].endswith("zarr.json")]
    assert max(Counter(requests).values()) == 1, Counter(requests).most_common(3)
    assert max(Counter(path for path, _ in requests).values()) <= 3


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as server:
        yield server


def test_a_hub_file_is_resolved_once_and_the_token_stays_with_the_hub(own_run, hub, web, monkeypatch):
    resolved, tokens, expired = Counter(), set(), set()

    def redirect(request):
        path = request.path.removeprefix("/datasets/lab/acts/resolve/main/")
        resolved[path] += request.headers["Authorization"] == "Bearer secret"
        request.send_empty(302, {"Location": f"{web.url}/{path}?signature={resolved[path]}"})

    def send_if_signed(request):
        tokens.add(request.headers["Authorization"])
        return request.send_empty(403) if request.path in expired else request.send_file()

    hub.answer, web.answer = redirect, send_if_signed
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "secret")
    remote, shard = ss.open_run("hf://datasets/lab/acts/store/tiny/main"), "store/tiny/main/mlp_out/c.0.0.0.0"
    assert_same_run(remote, own_run, 0)
    assert resolved[shard] == 1 and tokens == {None}
    expired.add(f"/{shard}?signature=1")
    np.testing.assert_array_equal(remote["mlp_out"][:, :, 0], own_run["mlp_out"][:, :, 0])
    assert resolved[shard] == 2


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, lambda: {"Retry-After": "120"}, 120),
        (429, lambda: {"RateLimit": '"resolvers";r=0;t=290'}, 290),
        (503, lambda: {"Retry-After": formatdate(time.time() + 61, usegmt=True)}, 59),
        (503, dict, 100),
    ],
)
def test_a_busy_server_is_waited_for(own_run, web, clock, caplog, status, headers, seconds):
    web.answer = lambda request: request.send_empty(status, headers()) if clock.now < seconds else request.send_file()
    assert len(ss.open_run(f"{web.url}/store/tiny/main")) == len(own_run)
    assert "limits requests" in caplog.text and clock.now < seconds + 31 and len(web.requests) < 20


def test_a_server_that_stays_busy_is_not_blamed_on_the_credentials(web, clock):
    web.answer = lambda request: request.send_empty(429, {"Retry-After": "100"})
    with pytest.raises(ss.StepstoreError, match="limits requests, so try later"):
        ss.open_run(f"{web.url}/store/tiny/main")
    assert 300 <= clock.now < 360


@pytest.mark.parametrize("url", ["x.zip?download=1/tiny/main", "x.zip/tiny/main?download=1"])
def test_a_query_goes_with_every_request(run, tmp_path, web, url):
    ss.export(run, tmp_path / "x.zip")
    assert ss.info(f"{web.url}/x.zip?download=1")["run"].tolist() == ["main"]
    assert_same_run(ss.open_run(f"{web.url}/{url}"), run, 0)
    assert {path for path, _ in web.requests} == {"/x.zip?download=1"}


@pytest.mark.parametrize("place", ["{folder}", "~", "{url}"])
@pytest.mark.parametrize("lost", ["attn/c/0/0/0/0", "attn/c", "char_end/c/0/0", "n_steps/c/0"])
@pytest.mark.slow
def test_a_lost_chunk_of_an_attribution_is_an_error_wherever_it_lies(run, tmp_path, web, monkeypatch, place, lost):
    monkeypatch.setenv("HOME", str(tmp_path))
    ss.save(ss.dla(run, heads=True), tmp_path / "dla.zarr")
    location = place.format(folder=tmp_path, url=web.url) + "/dla.zarr"
    np.testing.assert_allclose(ss.cwa(location, target="n")["mlp"], ss.cwa(run, target="n")["mlp"], atol=1e-6)
    (shutil.rmtree if lost == "attn/c" else Path.unlink)(tmp_path / "dla.zarr" / lost)
    with pytest.raises(ss.DamagedStoreError, match="missing"):
        ss.cwa(location, target="n").compute()


def test_an_attribution_in_hdf5_is_read_from_a_url(run, tmp_path, web):
    ss.save(ss.dla(run), tmp_path / "dla.h5")
    np.testing.assert_allclose(
        ss.cwa(f"{web.url}/dla.h5", target="n")["mlp"], ss.cwa(run, target="n")["mlp"], atol=1e-6
    )


def test_an_hdf5_result_at_a_url_can_be_sent_to_workers(run, web, tmp_path):
    ss.save(ss.dla(run), tmp_path / "dla.h5")
    sent = pickle.loads(cloudpickle.dumps(ss.cwa(f"{web.url}/dla.h5", target="n")))
    xr.testing.assert_allclose(sent["mlp"], ss.cwa(run, target="n")["mlp"])
    with pytest.raises(ss.StepstoreError, match="no such file"):
        ss.cwa(f"{web.url}/absent.h5", target="n")
