"""The parts of store.py that time reading, writing, opening and adding to a store."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from common import FOUR_SITES, MODEL, row, timed
from one_command import measure_command
from static_server import serving
from synthetic import write_run

import stepstore as ss
from stepstore.reducing.loop import map_rows
from stepstore.store.reading.run import reader_of

CORES = os.cpu_count()


def in_threads(function, items):
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(function, items))


def best_of_three(function, *args):
    return min(timed(function, *args)[1] for _ in range(3))


def one_layer(run, scratch):
    reader = reader_of(run)
    sources, files = reader.sources, []
    for start in range(0, len(run), 32):
        rows = reader.narrowed(reader.table.prompts[start : start + 32]).rows()
        batch = {
            site: np.stack([sources.of_array(site, i).read(rows) for i in sources.layers], 1) for site in FOUR_SITES
        }
        batch["logits"] = reader.sources.of_array("logits").read(rows)
        files.append(scratch / f"{start}.pt")
        torch.save({name: torch.from_numpy(values) for name, values in batch.items()}, files[-1])
    theirs = best_of_three(lambda: torch.cat([torch.load(file)["resid_post"][:, 15].clone() for file in files]))
    ours = best_of_three(lambda: ss.open_run(run.path)["resid_post"].sel(layer=15).to_numpy())
    row("one layer: torch.load, stepstore (s), ratio", theirs, ours, theirs / ours)


def against_the_codec(run, scratch):
    reader, site = reader_of(run), "resid_post"
    spec, rows = reader.sources.arrays.group.specs[site], reader.rows()
    values = np.stack([reader.sources.of_array(site, layer).read(rows) for layer in run.layers], 1)
    per_chunk = spec.chunks[0] * spec.chunks[1]
    row("fill of the tiles", len(rows) / per_chunk / len(np.unique(rows.tile)))
    starts = range(0, len(rows) - per_chunk + 1, per_chunk)
    full = [values[i : i + per_chunk, layer].reshape(spec.chunks).copy() for i in starts for layer in run.layers]
    encoded, size = in_threads(spec.encode_chunk, full), sum(chunk.nbytes for chunk in full)
    encoding = size / best_of_three(in_threads, lambda chunk: len(spec.encode_chunk(chunk)), full)
    place = np.zeros((len(run), spec.shape[1]), int)
    place[rows.prompt, rows.step] = np.arange(len(rows))
    names = iter("abc")

    def decode(chunk):
        return len(spec.decode_chunk(chunk))

    def write():
        def tile(_, prompt, step):
            return values[place[prompt[0], step[0]] :][: len(prompt)]

        write_run(
            scratch / "written/m" / next(names),
            reader.table.n_steps,
            tile,
            width=spec.shape[-1],
            layers=len(run.layers),
        )

    writing = values.nbytes / best_of_three(write)

    def scan(layer):
        return len(map_rows(lambda _, values: values[:, 0], reader.sources.of_array(site, layer), rows))

    # The machine's speed drifts, so the three take turns.
    padded = [chunk for layer in run.layers for _, chunk in sealed_chunks(reader, site, layer)]
    jobs = [(size, decode, encoded), (values.nbytes, decode, padded), (values.nbytes, scan, run.layers)]
    speeds = np.array([[n_bytes / best_of_three(in_threads, *job) for n_bytes, *job in jobs] for _ in range(5)])
    (decoding, _, scanning), (_, at_most, ratio) = np.median(speeds, axis=0), np.median(speeds / speeds[:, :1], axis=0)
    row(
        "writing durably: codec, stepstore (MB/s), ratio",
        round(encoding / 1e6),
        round(writing / 1e6),
        writing / encoding,
    )
    row("scanning: codec, stepstore (MB/s), ratio", round(decoding / 1e6), round(scanning / 1e6), ratio)
    row("decoding the stored chunks in memory, with their padding: ratio", at_most)
    plain = best_of_three(lambda: xr.open_zarr(run.path)[site].to_numpy())
    row("scanning with zarr-python (MB/s)", round(values.nbytes / plain / 1e6))


def opening(_, scratch):
    path = scratch / "large/m/main"
    write_run(path, np.full(100_000, 2), lambda _, prompt, __: np.zeros((len(prompt), 1, 4)), width=4)
    row("opening 100,000 prompts (s)", timed(lambda: ss.open_run(path).dataset)[1])


def adding(_, scratch):
    """Time a job of one token, which is little more than the cost of adding a run."""
    model = ss.load_model(MODEL)
    options = {"model": model, "decoding": ss.Decoding(max_new_tokens=1), "compute": ss.Compute(progress=False)}

    def add(n_runs, name):
        return ss.extract(["Hi"], scratch / str(n_runs), run=name, **options)

    sizes = (31, 332)
    for n_runs in sizes:
        first = Path(add(n_runs, "first").path)
        for number in range(n_runs - 2):
            shutil.copytree(first, first.with_name(f"copy{number}"))
        add(n_runs, "last")
    os.sync()
    few, many = np.median([[timed(add, n_runs, f"new{turn}")[1] for n_runs in sizes] for turn in range(7)], axis=0)
    row("adding a run to 31 and to 332 (s), ratio", few, many, many / few)


def token_limit(run, scratch):
    """Time commands on the same texts of 16 steps, stored under three token limits."""
    tokens, table = run["token"][:64, :15].to_numpy(), run.table()[:64]
    texts = table[["keep"]].assign(text=table["prompt_text"], ids=[ids[ids >= 0].tolist() for ids in tokens])
    options = {"template": "{text}", "replay": "ids", "compute": ss.Compute(progress=False)}
    model, limits = ss.load_model(MODEL), (64, 8192, 32_768)
    runs = [
        ss.extract(texts, scratch / str(limit), model=model, decoding=ss.Decoding(max_new_tokens=limit), **options)
        for limit in limits
    ]
    commands = [
        f"dla --heads --out {scratch}/x.zarr",
        "cwa --target keep --heads --by keep --allow-cut-off",
        "lengths --target keep --allow-cut-off",
        "probe",
        f"report --out {scratch}/x.html",
    ]
    row(
        "Command",
        "Limit 64 (s)",
        "Peak MB",
        *(f"{limit:,}: {what}" for limit in limits[1:] for what in ("time", "memory")),
    )
    for name, *arguments in map(str.split, commands):
        low, *high = np.median(
            [[measure_command(name, each.path, *arguments) for each in runs] for _ in range(3)], axis=0
        )
        row(name, low[0], round(low[1]), *(high / low).flat)
    tabulate_results(runs[-1])


def tabulate_results(run):
    """Time `to_table` on a run's DLA, beside the same on a part of it and on a changed copy."""
    lazy = ss.dla(run)
    row("DLA", "MB", "to_table (s)", "Half of it, as a multiple", "Doubled, as a multiple")
    for name, result in (("lazy", lazy), ("computed", lazy.compute())):
        half = result.isel(prompt=slice(len(run) // 2))
        whole, *others = (best_of_three(ss.to_table, each) for each in (result, half, 2 * result))
        row(name, result.nbytes / 1e6, whole, *(each / whole for each in others))


def from_afar(run, scratch):
    """Count and time the requests to a server that waits 50 ms before each answer."""
    store, target = Path(run.path).parents[1], "keep" if "keep" in run.table() else "words_wanted"  # The demo has that.
    row("Command", "Seconds", "From disk", "Requests", "MB")
    with serving(store, latency=0.05) as server:
        url = f"{server.url}/{run.model_name}/{run.name}"
        commands = [
            ["cwa", "--target", target, "--allow-cut-off"],
            ["units", "--site", "attn_out"],
            ["export", scratch / "copy"],
            ["probe", "--sites", "resid_post"],
            ["probe", "--sites", "resid_post", "--layers", "15"],
        ]
        for name, *arguments in commands:
            server.requests, server.sent = [], []
            seconds = measure_command(name, url, *arguments)[0]
            shutil.rmtree(scratch / "copy", ignore_errors=True)
            from_disk = measure_command(name, run.path, *arguments)[0]
            row(name, seconds, from_disk, len(server.requests), round(sum(server.sent) / 1e6))
        layer_bytes = sum(len(chunk) for _, chunk in sealed_chunks(reader_of(run), "resid_post", 15))
        row("bytes to probe one layer, over that layer's", sum(server.sent) / layer_bytes)


def sealed_chunks(reader, site, layer):
    return reader.sources.arrays.group.sealed_chunks(
        reader.sources.arrays.group.specs[site], reader.sources.of_array(site, layer).chunks_of(reader.rows())
    )
