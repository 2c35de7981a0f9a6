"""Measure derived sites, cross-validation and unit rankings, each beside the work that it cannot avoid.

    python benchmarks/features.py RUN

RUN has resid_post and attn_out.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from common import in_new_process, peak_megabytes, row, timed
from synthetic import write_run
from threadpoolctl import threadpool_limits

import stepstore as ss
from stepstore.store.reading.run import reader_of

WIDTH, FEATURES, STEPS, ROUNDS = 768, 32_768, 100_000, 3


def in_batches(run, site, layers, work, n_rows):
    """Read every row of some layers and call `work` on it, on all cores."""
    reader = reader_of(run)
    rows, sources = reader.rows(None), [reader.sources.pick(site, layer) for layer in layers]

    def read(job):
        work(job[0].read(rows[job[1]]))

    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(read, [(source, batch) for source in sources for batch in rows.batches(n_rows)]))


def feature_job(job, path):
    """An encoder with random weights, of whose features about one in 200 is active."""
    weights = np.random.default_rng(0).standard_normal((WIDTH, FEATURES), np.float32)
    weights /= np.float32(WIDTH**0.5)

    def encode(values):
        features = values @ weights
        features -= 2.6
        return np.maximum(features, 0, out=features)

    stored = ss.open_run(path)
    run = stored.derive("sae", encode, site="attn_out")
    return {
        "reading and encoding": lambda: in_batches(stored, "attn_out", [0], encode, 512),
        "most_active": lambda: ss.most_active(run, site="sae"),
        "units": lambda: ss.units(run, site="sae").compute(),
        "probe": lambda: ss.probe(run, sites=["sae"]).compute(),
        "RowBatches": lambda: sum(len(batch["values"]) for batch in ss.RowBatches(run, site="sae")),
    }[job]


@contextmanager
def synthetic_run(layers):
    random = np.random.default_rng(0)

    def values(site, prompt, step):
        return random.standard_normal((len(prompt), layers, WIDTH), np.float32)

    with tempfile.TemporaryDirectory() as folder:
        yield write_run(Path(folder, "model", "run"), [100] * (STEPS // 100), values, width=WIDTH, layers=layers)


def features(arguments):
    row("Job", "Seconds", "Ratio to the first", "Peak MB")
    with synthetic_run(1) as run:
        first = None
        for job in ("reading and encoding", "most_active", "units", "probe", "RowBatches"):
            seconds, peak = in_new_process(sys.executable, __file__, run.path, "--job", job)
            first = first or seconds
            row(job, seconds, seconds / first, round(peak))


def folds(arguments):
    def seconds(job):
        return in_new_process(sys.executable, __file__, arguments.run, "--job", job)[0]

    jobs = ["one split", "five folds"]
    medians = np.median([[seconds(job) for job in jobs] for _ in range(ROUNDS)], axis=0).tolist()
    row("Probes of resid_post", "Seconds", "Ratio to the first")
    for job, median in zip(jobs, medians, strict=True):
        row(job, median, median / medians[0])


def units(arguments):
    row("Steps", "Units", "Reading (s)", "Ranking (s)", "Ratio")
    rank_beside_reading(ss.open_run(arguments.run))
    with synthetic_run(8) as run:
        rank_beside_reading(run)


def rank_beside_reading(run):
    layers = run["layer"].to_numpy().tolist()
    jobs = lambda: in_batches(run, "attn_out", layers, len, 4096), lambda: ss.units(run, site="attn_out").compute()
    rounds = [[timed(job)[1] for job in jobs] for _ in range(1 + ROUNDS)][1:]
    read, ranked = map(statistics.median, zip(*rounds, strict=True))
    row(int(run["n_steps"].sum()), len(layers) * run["attn_out"].sizes["unit"], read, ranked, ranked / read)


def run_job(job, path):
    if job in ("one split", "five folds"):
        run, probe, options = ss.open_run(path), ss.probe, {"folds": 5} if job == "five folds" else {}
        seconds = timed(lambda: probe(run, sites=["resid_post"], **options).compute())[1]
    else:
        seconds = timed(feature_job(job, path))[1]
    print(json.dumps([seconds, peak_megabytes()]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (features, folds, units)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        run_job(arguments.job, arguments.run)
    else:
        for name in arguments.parts:
            parts[name](arguments)
