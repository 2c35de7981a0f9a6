"""`compare` beside plain NumPy on two runs of the same ids, and its memory on larger ones. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import in_new_process, peak_megabytes, row, stored_bytes, timed
from scipy.special import log_softmax
from synthetic import write_run

import stepstore as ss


def with_compare(a, b):
    result = ss.compare(a, b)[["mean_kl", "mean_distance", "cka"]].compute()
    return [float(result["mean_kl"]), float(result["mean_distance"][-1]), float(result["cka"][-1])]


def with_numpy(a, b):
    """Load both runs whole. This gives no intervals."""
    runs = ss.open_run(a), ss.open_run(b)
    exists = runs[0]["token"].to_numpy() >= 0
    p, q = (log_softmax(run["logits"].to_numpy()[exists], axis=1) for run in runs)
    kl = (np.exp(p) * (p - q)).sum(axis=1).mean()
    for x, y in zip(*(run["resid_post"].to_numpy()[exists].swapaxes(0, 1) for run in runs), strict=True):
        distance = np.linalg.norm(x - y, axis=1).mean()
        x, y = x - x.mean(axis=0), y - y.mean(axis=0)
        cka = np.square(x.T @ y).sum(dtype=float) / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)
    return [float(kl), float(distance), float(cka)]


def made_up(folder, n_prompts):
    random = np.random.default_rng(0)

    def values(site, prompt, step):
        return random.standard_normal((len(prompt), 2, 1024), np.float32)

    options = {"width": 1024, "layers": 2, "sites": ["resid_post"], "vocab": 32_000}
    return [write_run(Path(folder, str(n_prompts), name), [64] * n_prompts, values, **options).path for name in "ab"]


def measure(label, job, a, b):
    found = in_new_process(sys.executable, __file__, a, b, "--job", job)
    row(label, (stored_bytes(a) + stored_bytes(b)) / 1e9, found["seconds"], round(found["peak"]), found["values"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("other", help="a replay of it, with full logits and resid_post in both")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        values, seconds = timed({"compare": with_compare, "numpy": with_numpy}[args.job], args.run, args.other)
        print(json.dumps({"values": values, "seconds": seconds, "peak": peak_megabytes()}))
    else:
        row("Job", "GB stored", "Seconds", "Peak MB", "KL, and the last layer's distance and CKA")
        for job in ("compare", "numpy"):
            measure(job, job, args.run, args.other)
        with tempfile.TemporaryDirectory() as folder:
            for n_prompts in (256, 2560):
                measure(f"compare, {64 * n_prompts:,} synthetic steps", "compare", *made_up(folder, n_prompts))
