"""Whole commands on workers and beside a busy process, against the same commands alone. See docs/benchmarks.md."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import distributed
import numpy as np
from common import MODEL, row, timed


@contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def own_worker():
    """Start a scheduler and one worker as a user would, with Dask's own defaults for memory and threads."""
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=0, **loopback) as cluster:
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--memory-limit", "0"]
        with running("-m", "dask", "worker", cluster.scheduler_address, *options):
            while not cluster.scheduler.workers:
                time.sleep(0.1)
            yield ["--scheduler", cluster.scheduler_address]


@contextmanager
def busy_process():
    with running("-c", "while True: pass"):
        yield []


# Each is a context in which to run a command, and gives the options to add to it.
SETTINGS = {
    "alone": lambda: nullcontext([]),
    "one-worker": lambda: nullcontext(["--workers", "1"]),
    "two-workers": lambda: nullcontext(["--workers", "2"]),
    "own-worker": own_worker,
    "busy": busy_process,
}


def seconds(setting, *arguments):
    with SETTINGS[setting]() as options:
        command = [sys.executable, "-P", "-m", "stepstore", *map(str, arguments), *options]
        return timed(subprocess.run, command, capture_output=True, check=True)[1]


def compare(name, measure, settings, rounds):
    times = np.array([[measure(setting) for setting in ("alone", *settings)] for _ in range(rounds)])
    for column, setting in enumerate(settings, 1):
        ratios = times[:, column] / times[:, 0]
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        row(name, setting, np.median(times[:, 0]), np.median(times[:, column]), np.median(ratios), spread)


def main(args, scratch):
    def extract(setting):
        shutil.rmtree(scratch / "store", ignore_errors=True)
        return seconds(setting, "extract", args.prompts, scratch / "store", "--model", MODEL)

    row("Command", "Setting", "Alone (s)", "In the setting (s)", "Ratio", "Its range")
    if "extract" in args.commands:
        compare("extract", extract, args.settings, args.rounds)
    else:
        extract("alone")
    run = scratch / "store" / Path(MODEL).name / "main"
    analyses = {"probe": [], "cwa": ["--target", "keep", "--heads", "--allow-cut-off"], "dla": ["--heads"]}
    for name in (name for name in analyses if name in args.commands):
        command = [name, run, *analyses[name], "--out", scratch / f"{name}.{'zarr' if name == 'dla' else 'csv'}"]
        seconds("alone", *command)  # This brings the run into the page cache.
        compare(name, lambda setting, command=command: seconds(setting, *command), args.settings, args.rounds)


if __name__ == "__main__":
    commands = ["extract", "probe", "cwa", "dla"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of Priming prompts")
    parser.add_argument("--commands", nargs="+", choices=commands, default=commands)
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS)[1:], default=list(SETTINGS)[1:])
    parser.add_argument("--rounds", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
