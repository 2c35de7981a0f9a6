"""Size, reading, writing and opening, on the real activations of a stored run. See docs/benchmarks.md."""

import argparse
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from common import FOUR_SITES, row, timed
from synthetic import write_run

import stepstore as ss
from stepstore.store.format.layout import is_tiled
from stepstore.store.reading.run import reader_of

CORES = os.cpu_count()


def in_threads(function, items):
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(function, items))


def best_of_three(function, *args):
    return min(timed(function, *args)[1] for _ in range(3))


def bytes_per_value(run, scratch):
    """Replay a few of the run's generations in each precision, and print the stored bytes for each value."""
    few = run.select(range(8)).table()
    for dtype in ("float32", "bfloat16", "float16"):
        spec = ss.ModelSpec(run.attrs["model"]["id"], dtype=dtype)
        options = {"template": "{prompt_text}", "replay": "completion", "compute": ss.Compute(progress=False)}
        stored = reader_of(ss.extract(few, scratch / dtype, model=spec, **options))
        specs = [spec for spec in stored.group.specs.values() if is_tiled(spec)]
        size = sum(stored.group.folder.size(key) for spec in specs for key in stored.group.folder.walk(spec.name))
        row(f"bytes a value, {dtype}", size / stored.n_steps.sum() / sum(math.prod(spec.shape[2:]) for spec in specs))


def one_layer(run, scratch):
    reader = reader_of(run)
    files = []
    for start in range(0, len(run), 32):
        rows = reader.narrowed(reader.prompts[start : start + 32]).rows()
        batch = {
            site: np.stack([reader.array_source(site, i).read(rows) for i in reader.layers], 1) for site in FOUR_SITES
        }
        batch["logits"] = reader.array_source("logits").read(rows)
        files.append(scratch / f"{start}.pt")
        torch.save({name: torch.from_numpy(values) for name, values in batch.items()}, files[-1])
    theirs = best_of_three(lambda: torch.cat([torch.load(file)["resid_post"][:, 15].clone() for file in files]))
    ours = best_of_three(lambda: ss.open_run(run.path)["resid_post"].sel(layer=15).to_numpy())
    row("one layer: torch.load, stepstore (s), ratio", theirs, ours, theirs / ours)


def against_the_codec(run, scratch):
    reader, site = reader_of(run), "resid_post"
    spec, rows = reader.group.specs[site], reader.rows()
    values = np.stack([reader.array_source(site, layer).read(rows) for layer in reader.layers], 1)
    per_chunk = spec.chunks[0] * spec.chunks[1]
    row("fill of the tiles", len(rows) / per_chunk / len(np.unique(rows.tile)))
    starts = range(0, len(rows) - per_chunk + 1, per_chunk)
    full = [values[i : i + per_chunk, layer].reshape(spec.chunks).copy() for i in starts for layer in reader.layers]
    encoded, size = in_threads(spec.encode_chunk, full), sum(chunk.nbytes for chunk in full)
    encoding = size / best_of_three(in_threads, lambda chunk: len(spec.encode_chunk(chunk)), full)
    decoding = size / best_of_three(in_threads, lambda chunk: len(spec.decode_chunk(chunk)), encoded)
    place = np.zeros((len(run), spec.shape[1]), int)
    place[rows.prompt, rows.step] = np.arange(len(rows))
    names = iter("abc")

    def write():
        def tile(_, prompt, step):
            return values[place[prompt[0], step[0]] :][: len(prompt)]

        write_run(
            scratch / "written/m" / next(names), reader.n_steps, tile, width=spec.shape[-1], layers=len(reader.layers)
        )

    writing = values.nbytes / best_of_three(write)
    scanning = values.nbytes / best_of_three(
        in_threads, lambda i: len(reader.array_source(site, i).read(rows)), reader.layers
    )
    row(
        "writing durably: codec, stepstore (MB/s), ratio",
        round(encoding / 1e6),
        round(writing / 1e6),
        writing / encoding,
    )
    row("scanning: codec, stepstore (MB/s), ratio", round(decoding / 1e6), round(scanning / 1e6), scanning / decoding)
    plain = best_of_three(lambda: xr.open_zarr(run.path)[site].to_numpy())
    row("scanning with zarr-python (MB/s)", round(values.nbytes / plain / 1e6))


def opening(scratch):
    path = scratch / "large/m/main"
    write_run(path, np.full(100_000, 2), lambda _, prompt, __: np.zeros((len(prompt), 1, 4)), width=4)
    row("opening 100,000 prompts (s)", timed(lambda: ss.open_run(path).dataset)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run with the default arrays")
    opened = ss.open_run(parser.parse_args().run)
    for part in (bytes_per_value, one_layer, against_the_codec, lambda _, scratch: opening(scratch)):
        with tempfile.TemporaryDirectory() as folder:
            part(opened, Path(folder))
