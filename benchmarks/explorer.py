"""Time the explorer in Chromium, from an action until all that follows from it is drawn.

    python benchmarks/explorer.py RUN

Beside RUN, which has the default arrays, it makes a run of 100,000 prompts and one of 4,000 steps.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from common import row, timed
from synthetic import write_run

import stepstore as ss

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import opened, started

SITES = ("attn_out", "head_out", "mlp_out", "resid_post")
FRAME = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def made_up(path, n_steps, layers, width):
    """Each prompt has 60 words, of 5,000 different ones."""
    random = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in random.choice(list("abcdefghiklmnoprstuw"), (5000, 5))])
    prompts = [" ".join(each) for each in random.choice(words, (len(n_steps), 60))]

    def values(site, prompt, step):
        return random.standard_normal((len(prompt), layers, width), np.float32)

    options = {"width": width, "layers": layers, "sites": SITES, "columns": {"n": np.arange(len(n_steps)) % 20}}
    return write_run(path, n_steps, values, prompts=prompts, vocab=49_152, **options)


@contextmanager
def served(path):
    command = [sys.executable, "-m", "stepstore", "view", path, "--port", "0", "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


def measure(browser, run):
    """Return the seconds of each action, and the server's peak memory. Repeated actions give their median."""
    table, loading = timed(run.table)
    words = table["prompt_text"].iloc[-1].split()[-6:]
    plain = loading + timed(lambda: table["prompt_text"].str.contains(words[0], case=False, regex=False))[1]
    found, start = {}, time.perf_counter()
    with served(run.path) as (url, pid):
        found["starting the command"], start = time.perf_counter() - start, time.perf_counter()
        with opened(browser, url) as page:
            found["the first page"] = time.perf_counter() - start

            def seconds(*action):
                return timed(lambda: page.do(*action).evaluate(FRAME))[1]

            def change(changes):
                return seconds("evaluate", "changes => relist(changes)", changes)

            found["the first search"] = change({"q": words[0]})
            found["a later search"] = statistics.median(change({"q": word}) for word in words[1:])
            found["a search by a column"] = change({"q": "n_steps>2"})
            prompts = np.linspace(1, len(run) - 1, 5).astype(int).tolist()
            name = f"{run.model_name}/{run.name}"
            found["a generation"] = statistics.median(change({"run": name, "prompt": each}) for each in prompts)
            found["a token"] = statistics.median(seconds(page.keyboard.press, "ArrowRight") for _ in range(5))
            marking = "step => markStep(step)"
            found["moving the mark"] = statistics.median(seconds("evaluate", marking, step) for step in range(5))
            for label, colour in (
                ("a unit", "unit:mlp_out:1:3"),
                ("a head", "dla:1:0"),
                ("all heads", "dla:attention"),
            ):
                found[f"colouring by {label}"] = seconds("evaluate", "colour => go({colour})", colour)
            found["a unit's examples"] = seconds("evaluate", "go({view: 'units', unit: 'mlp_out:1:3'})")
            assert not page.locator(".failed").count()
        peak = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    found["`table()` and a search with pandas"] = plain
    return found | {"the server's peak (MB)": round(int(peak.split()[1]) * 1024 / 1e6)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    given = ss.open_run(parser.parse_args().run)
    with tempfile.TemporaryDirectory() as folder, started() as browser:
        many = made_up(Path(folder, "many", "main"), np.random.default_rng(0).integers(8, 24, 100_000), 2, 32)
        long = made_up(Path(folder, "long", "main"), [4000] * 6, 12, 256)
        results = [measure(browser, run) for run in (many, long, given)]
    row("Seconds for", "100,000 prompts", "4,000 steps", "RUN")
    for name in results[0]:
        row(name, *(each[name] for each in results))
