"""Measuring time, memory and size, and printing table rows, for all benchmarks."""

import json
import subprocess
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR_SITES = ("attn_out", "resid_mid", "mlp_out", "resid_post")


def timed(function, *args, **kwargs):
    """Call a function, and return its result and the seconds that it took."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def peak_megabytes():
    # ru_maxrss would be wrong here, since a child process inherits it from its parent.
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def stored_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def in_new_process(python, script, *args):
    """Run a script alone, so that its peak memory is its own, and return the JSON on its last line."""
    done = subprocess.run([python, str(script), *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
