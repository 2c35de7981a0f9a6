"""This checkout against another one, taking turns on the same jobs. See docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import FOUR_SITES, MODEL, in_new_process, peak_megabytes, row, timed

COMMANDS = {"help": lambda run: ["--help"], "info": lambda run: ["info", run]}


def extraction(ss, run, scratch):
    options = {"model": ss.load_model(MODEL), "recording": ss.Recording(sites=FOUR_SITES)}
    return partial(ss.extract, run.table()["prompt_text"][:64], scratch, **options)


def sweep(ss, run, scratch):
    conditions = {f"x{factor}": ss.Scale(ss.Target("attn_out", 1, [100, 446]), factor) for factor in (-5, 0, 2, 5)}
    return partial(ss.sweep, run.select(range(16)), conditions, model=ss.load_model(MODEL), store=scratch)


# Each prepares a job, and returns the call that is timed. They use only the public API, which both checkouts have.
JOBS = {
    "extraction": extraction,
    "sweep": sweep,
    "cwa": lambda ss, run, _: lambda: ss.cwa(run, target="keep", heads=True, by="keep").compute(),
    "ridge": lambda ss, run, _: lambda: ss.probe(run).compute(),
    "mlp": lambda ss, run, _: ss.probe(run, kind="mlp", sites=["attn_out"], layers=[1]).compute,
    "units": lambda ss, run, _: lambda: ss.units(run, site="attn_out").compute(),
    "export": lambda ss, run, scratch: partial(ss.export, run, f"{scratch}/copy", logits=False),
}


def run_job(name, path):
    import stepstore as ss

    for each in ss.__all__:  # Imports are left out of the time, also where they happen on first use.
        getattr(ss, each)
    with tempfile.TemporaryDirectory() as scratch:
        seconds = timed(JOBS[name](ss, ss.open_run(path), scratch))[1]
    print(json.dumps([seconds, peak_megabytes()]))


def measure(checkout, name, run):
    """Return the seconds and the peak memory of one job or command, in a new process that imports from `checkout`."""
    os.environ["PYTHONPATH"] = str(checkout.resolve())
    if name in JOBS:
        return in_new_process(sys.executable, __file__, checkout, run, "--job", name)
    command = [sys.executable, "-P", "-m", "stepstore", *COMMANDS[name](run)]
    return timed(subprocess.run, command, capture_output=True, check=True)[1], np.nan


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("run", help=f"a run of {MODEL} with the default arrays and a column 'keep'")
    parser.add_argument("--parts", nargs="+", choices=[*COMMANDS, *JOBS], default=[*COMMANDS, *JOBS])
    parser.add_argument("--rounds", type=int, default=5, help="the medians of this many rounds are shown")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        run_job(args.job, args.run)
    else:
        checkouts = Path(__file__).parents[1], args.other
        row("Job", "This one (s)", "The other (s)", "Ratio of times", "Its range", "Ratio of peak memory")
        for name in args.parts:
            # Its axes are the round, the checkout, and time or memory.
            results = np.array([[measure(each, name, args.run) for each in checkouts] for _ in range(args.rounds)])
            times, peaks = (results[:, 0] / results[:, 1]).T
            spread = f"{times.min():.2f} to {times.max():.2f}"
            row(name, *np.median(results[..., 0], axis=0), np.median(times), spread, np.median(peaks))
