"""Telling a run from another one that has its name, by the digest of its contents and while it is open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from synthetic import write_run

import stepstore as ss
from stepstore.store.format import records
from stepstore.store.format.layout import Tile
from stepstore.store.reading.run import reader_of

VALUES = np.random.default_rng(0).normal(size=(6, 5, 2, 4)).astype(np.float32)
LENGTHS = [5, 2, 4, 1, 5, 3]


def write(path, values=VALUES, lengths=LENGTHS, **options):
    return write_run(path, lengths, lambda _, p, s: values[p, s], width=4, layers=2, tile=Tile(2, 2), **options)


def changed():
    values = VALUES.copy()
    values[4, 3, 1, 2] += 1e-3
    return values


def digest(run):
    return reader_of(run).content_digest()


def test_the_digest_follows_every_stored_value_and_nothing_else(tmp_path, reads):
    first, same, other = write(tmp_path / "m/a"), write(tmp_path / "m/b"), write(tmp_path / "m/c", changed())
    labelled = write(tmp_path / "m/d", columns={"n": np.arange(6)})
    reads.clear()
    assert digest(first) == digest(same) == digest(first.select([1]))
    assert len({digest(first), digest(other), digest(labelled)}) == 3 and not reads


def test_a_whole_export_has_the_digest_of_its_source(run, tmp_path):
    ss.export(run, tmp_path / "copy.zip", progress=False)
    assert digest(tmp_path / "copy.zip/tiny/main") == digest(run)


def test_commits_without_a_digest_give_the_same_one(own_run, run):
    for path in Path(own_run.path, records.COMMITS).iterdir():
        record = {
            key: value for key, value in json.loads(path.read_text()).items() if key not in ("contents", "crc32c")
        }
        records.write_record(reader_of(own_run).folder, f"{records.COMMITS}/{path.name}", record)
    assert digest(own_run.path) == digest(run)


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("anew", [{"values": changed()}, {"lengths": LENGTHS[::-1]}, {"lengths": LENGTHS[:4]}])
def test_an_open_run_says_that_it_was_removed_or_replaced(tmp_path, anew, was_read):
    old = write(tmp_path / "m/r")
    if was_read:
        old["attn_out"].compute()
    shutil.rmtree(tmp_path / "m/r")
    with pytest.raises(ss.StepstoreError, match="m/r was removed after it was opened"):
        old["attn_out"].compute()
    write(tmp_path / "m/r", **anew)
    with pytest.raises(ss.StepstoreError, match="m/r was replaced after it was opened") as caught:
        old["attn_out"].compute()
    assert not isinstance(caught.value, ss.DamagedStoreError)
