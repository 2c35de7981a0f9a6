"""Any changed byte of a store is an error or changes no result, in stores of today and in the frozen ones."""

import itertools
import json
import re
import shutil
import warnings
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr
from helpers import record

import stepstore as ss
from stepstore.store.reading.dataset import _views
from stepstore.store.reading.run import reader_of

HERE = Path(__file__).parents[1]
SMALL = {"max_new_tokens": 3, "batch_size": 2, "temperature": 1.0}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Folders with a small store of today and with one run of each frozen store."""
    top = tmp_path_factory.mktemp("sound")
    rows = [{"prompt": f"a b {i}", "n": i} for i in range(3)]
    options = {"model_name": "tiny", "sites": ["mlp_out"], "logits": 2, "prompt_steps": 1}
    record(top / "new", tiny.build(), rows, **SMALL, **options)
    for number in (1, 2):
        shutil.unpack_archive(HERE / f"format_{number}.zip", frozen := top / f"format_{number}")
        for other in {*frozen.glob("*/*/")} - {frozen / "tiny/main", frozen / "tiny/weights"}:
            shutil.rmtree(other)
    return top


@pytest.fixture
def store(sound, tmp_path, request):
    return shutil.copytree(sound / getattr(request, "param", "new"), tmp_path / "store")


def contents(store, run="tiny/main"):
    """Return all that stepstore reads from a run and its weights, as something that can be compared."""
    reader = reader_of(f"{store}/{run}")
    views = [*_views(reader, prefill=False), *_views(reader, prefill=True)]
    values = [(view.spec.name, view.spec.dims, view[:]) for view in views]
    values += [(name, spec.dims, reader.weights.read(name)) for name, spec in reader.weights.group.specs.items()]
    arrays = [
        (name, dims, each.shape, each.tolist() if each.dtype == object else each.tobytes())
        for name, dims, each in values
    ]
    constants = {name: value for name, value in vars(reader.weights.constants).items() if name != "model"}
    return sorted(arrays), reader.settings, reader.edits, reader.model.end_tokens, constants


def listed(store):
    return ss.info(store)[["model", "run", "committed"]].to_numpy().tolist()


def error_or_same(store, reads=(contents, listed)):
    """Return a function which asserts that each way of reading the store fails, or gives what it gives now."""
    expected = {read: read(store) for read in reads}

    def check(change):
        for read, result in expected.items():
            with suppress(ss.StepstoreError):
                assert read(store) == result, change

    return check


@contextmanager
def changed(path, place, mask):
    data = path.read_bytes()
    path.write_bytes(data[:place] + bytes([data[place] ^ mask]) + data[place + 1 :])
    yield f"{path}, byte {place}: {data[max(0, place - 40) : place + 1]} ^ {mask}"
    path.write_bytes(data)


def kind_of(path):
    if path.name != "zarr.json":
        return path.suffix if path.parent.name == "commits" else "object"
    return str(path) if b"consolidated" in path.read_bytes() else "array"


def random_changes(files, count, seed):
    """Choose bits so that each kind of file gets its share. Low bits come more often, since they leave JSON valid."""
    random, by_kind = np.random.default_rng(seed), defaultdict(list)
    for path in sorted(files):
        by_kind[kind_of(path)].append(path)
    for paths in itertools.islice(itertools.cycle(by_kind.values()), count):
        path = paths[random.integers(len(paths))]
        yield path, int(random.integers(path.stat().st_size)), 1 << int(random.choice([0, 0, 1, 1, 2, 3, 4, 5, 6, 7]))


def files_of(store):
    """Return the files of the run `tiny/main`, of its weights and of the groups above."""
    below = [path for group in ("main", "weights") for path in (store / "tiny" / group).rglob("[!.]*")]
    return [store / "zarr.json", store / "tiny/zarr.json", *filter(Path.is_file, below)]


@pytest.mark.parametrize("count", [7, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.parametrize("store", ["new", "format_1", "format_2"], indirect=True)
def test_a_changed_byte_is_an_error_or_changes_nothing(store, count):
    check = error_or_same(store)
    for change in random_changes(files_of(store), count, seed=count):
        with changed(*change) as description:
            check(description)


@pytest.mark.parametrize("count", [16, pytest.param(80, marks=pytest.mark.slow)])
def test_verify_finds_every_changed_byte(store, count):
    for change in random_changes(files_of(store), count, seed=count):
        with changed(*change) as description:
            try:
                assert ss.verify(store, progress=False).damage, description
            except ss.StepstoreError as error:
                assert "upgrade stepstore" in str(error), description
    assert not ss.verify(store, progress=False).damage


def test_a_changed_byte_of_a_listing_hides_no_run_on_a_web_server(store, web):
    check = error_or_same(f"{web.url}/store", [listed])
    for path in (store / "zarr.json", store / "tiny/zarr.json"):
        for word in (b'"stepstore', b'"consolidated_metadata', b'"metadata', b'"main', b'"tiny', b'"attributes'):
            if (place := path.read_bytes().find(word)) >= 0:
                with changed(path, place + 2, 2) as description:
                    check(description)


@pytest.mark.parametrize("count", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_a_changed_byte_of_a_zip_file_is_an_error_or_changes_nothing(sound, tmp_path, count):
    ss.export(sound / "new", path := tmp_path / "copy.zip", progress=False)
    check, random, data = error_or_same(path), np.random.default_rng(count), path.read_bytes()
    directory = data.index(b"PK\x01\x02")
    for turn in range(count):
        place = int(random.integers(turn % 2 * directory, len(data)))
        with changed(path, place, 1 << int(random.integers(8))) as description:
            check(description)
    last = data.rindex(b"PK\x01\x02")
    for place, mask in [(last + 10, 4), (last + 8, 1), (last + 46, 1), (data.rindex(b"PK\x05\x06") + 18, 1)]:
        with changed(path, place, mask) as description:  # These are the compression, a flag, a name and an offset.
            check(description)


def test_verify_finds_a_changed_byte_of_an_hdf5_file(sound, tmp_path, cli):
    ss.export(sound / "new", path := tmp_path / "copy.h5", progress=False)
    assert "No damage" in cli("verify", path).out
    assert xr.open_dataset(path, group="tiny/main")["col_n"].to_numpy().tolist() == [0, 1, 2]
    for change in [*random_changes([path], 20, seed=0), (path, path.stat().st_size - 12, 1)]:
        with changed(*change):
            assert not ss.verify(path).damage[0].repairable


@pytest.mark.parametrize(
    ("store", "group", "old", "new"),
    [
        *(
            pytest.param(store, *change, marks=() if store == "new" else pytest.mark.slow)
            for store in ("new", "format_1", "format_2")
            for change in [
                ("weights", '"logit_scale":1.0', '"logit_scale":3.0'),
                ("weights", '"norm":"rms"', '"norm":"rmr"'),
                ("weights", '"stepstore"', '"stepstord"'),
                ("main", '"end_tokens":[2', '"end_tokens":[3'),
                ("main", '"stepstore":"run"', '"stepstore":"ruo"'),
                ("main", '"attributes":{"model"', '"attributer":{"model"'),
                ("main", '"token_logit":{', '"token_logiu":{'),
            ]
        ),
        ("format_2", "weights", '"norm_eps":1e-06', '"norm_eps":1e-02'),
        ("new", "main", '"batch_size":2', '"batch_size":3'),
        ("format_1", "main", '"format_version":1', '"format_version":2'),
        *(("new", group, '"zarr.json"', '"zarr.jsoo"') for group in ("main", "weights")),
        *(("new", group, '"sha256"', '"sha257"') for group in ("main", "weights")),
        *((store, "main", '"identity"', '"identitx"') for store in ("new", "format_2")),
        *(
            (store, group, '"format_version":2', '"format_version":1')
            for store in ("new", "format_2")
            for group in ("main", "weights")
        ),
    ],
    indirect=["store"],
)
def test_changed_metadata_is_damage_that_a_repair_undoes(store, group, old, new):
    path, expected = store / "tiny" / group / "zarr.json", contents(store)
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
    with pytest.raises(ss.DamagedStoreError, match=f"{group}/zarr.json"):
        contents(store)
    (damage,) = ss.verify(store / "tiny/main", repair=True, progress=False).damage
    assert damage.backup == f"{store}/tiny/zarr.json" and contents(store) == expected


@pytest.mark.parametrize("dim", ["prompt", "step", "unit", "vocab"])
@pytest.mark.parametrize("store", ["new", "format_1", "format_2"], indirect=True)
def test_a_huge_shape_is_damage(store, dim):
    for path in (store / "tiny/main/zarr.json", store / "tiny/weights/zarr.json"):
        metadata = json.loads(path.read_text())
        for array in metadata["consolidated_metadata"]["metadata"].values():
            if dim in array.get("dimension_names", ()):
                array["shape"][array["dimension_names"].index(dim)] = 10**12
        path.write_text(json.dumps(metadata))
    with pytest.raises(ss.DamagedStoreError, match=r"zarr\.json"):
        contents(store)


def add_a_score(store, group, attrs):
    with warnings.catch_warnings(action="ignore"):
        xr.Dataset({"score": ("prompt", [0.5, 1, 2])}, attrs=attrs).to_zarr(store / group, mode="a")


def test_an_array_that_a_user_adds_is_left_alone(store):
    expected = contents(store)
    add_a_score(store, "tiny/main", xr.open_zarr(store / "tiny/main").attrs | {"note": "mine"})
    assert contents(store) == expected and not ss.verify(store, progress=False).damage


@pytest.mark.parametrize("group", ["tiny/main", "tiny", "."])
def test_attributes_that_xarray_wiped_are_named_and_come_back(store, group, cli):
    expected = contents(store)
    add_a_score(store, group, {"note": "mine"})
    if group == "tiny/main":
        cli("info", store, fails="main/zarr.json has lost stepstore's metadata")
        record(store, tiny.build(), ["a"], model_name="tiny", run="later", sites=[], **SMALL)
        shutil.rmtree(store / "tiny/later")
    out = cli("verify", store, status=1).out
    assert f"{store / group}/zarr.json" in out and "--repair" in out
    cli("verify", store, "--repair")
    assert contents(store) == expected and "No damage" in cli("verify", store).out
    assert json.loads((store / group / "zarr.json").read_text())["attributes"]["note"] == "mine"


@pytest.mark.parametrize("lost", [["tiny/main"], ["tiny"], ["tiny/main/n_steps", "tiny/main/zarr.json"]])
def test_verify_names_what_a_copy_lacks(sound, cli, web, lost):
    ss.export(sound / "new", "copy", progress=False)
    for path in (Path("copy", name) for name in lost):
        path.unlink() if path.is_file() else shutil.rmtree(path)
    named = re.escape("copy/" + "/".join(lost[0].split("/")[:2]))
    for arguments in (["copy"], [f"{web.url}/copy"], ["copy", "--repair"], ["copy"]):
        assert re.search(f"Damaged: .*{named} ", cli("verify", *arguments, status=1).out)


def test_a_repair_unlists_a_run_that_its_owner_removed(store, cli):
    shutil.rmtree(store / "tiny/main")
    assert ss.info(store).empty and "tiny/main is missing" in cli("verify", store, status=1).out
    cli("verify", store, "--repair")
    assert "No damage" in cli("verify", store).out and list(xr.open_datatree(store, engine="zarr")["tiny"]) == [
        "weights"
    ]
