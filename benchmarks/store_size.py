"""The parts of store.py that count bytes and files, and what a kill loses."""

import json
import math
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from common import MODEL, in_new_process, peak_megabytes, row, stored_bytes
from shapes import number_tokenizer, random_llama, random_prompts

import stepstore as ss
from stepstore.extraction.jobs.store_sink import StoreSink
from stepstore.store.format import records
from stepstore.store.format.layout import is_tiled
from stepstore.store.reading.run import reader_of

BATCH_SIZE = 64


def bytes_per_value(run, scratch):
    """Replay a few of the run's generations in each precision, in full and in compact form."""
    few = run.select(range(8)).table()
    options = {"template": "{prompt_text}", "replay": "completion", "compute": ss.Compute(progress=False)}
    row("Precision", "Bytes a value", "Compact over full", "Stream values that differ", "Largest error of a logit")
    for dtype in ("float32", "bfloat16", "float16"):
        model = ss.load_model(ss.ModelSpec(run.attrs["model"]["id"], dtype=dtype))
        full, compact = (
            ss.extract(few, scratch / dtype, model=model, run=name, recording=ss.Recording(compact=flag), **options)
            for name, flag in (("full", False), ("compact", True))
        )
        reader, errors = reader_of(full), abs(compact.dataset[["resid_mid", "resid_post", "logits"]] - full.dataset)
        specs = [spec for spec in reader.sources.arrays.group.specs.values() if is_tiled(spec)]
        n_values = reader.table.n_steps.sum() * sum(math.prod(spec.shape[2:]) for spec in specs)
        differing = sum(int((errors[site] > 0).sum()) for site in ("resid_mid", "resid_post"))
        size = stored_bytes(full.path)
        row(dtype, size / n_values, stored_bytes(compact.path) / size, differing, float(errors["logits"].max()))


def sharing(run, scratch):
    for weights in (True, False):
        options = {"sites": ["resid_post"], "layers": [15], "logits": False, "weights": weights, "progress": False}
        ss.export(run, scratch / str(weights), **options)
    row("one layer with and without weights (MB)", *(stored_bytes(scratch / name) / 1e6 for name in ("True", "False")))


def _options(kind):
    """Return the arguments of a large job. It records three layers, since the number of files is the same for all."""
    options = {
        "model": MODEL,
        "chat": False,
        "recording": ss.Recording(layers=[0, 15, 29], logits=5),
        "compute": ss.Compute(batch_size=BATCH_SIZE, progress=False),
    }
    if kind == "many":
        prompts = [f"{number % 200} plus {number // 200} is" for number in range(20_000)]
        return options | {"prompts": prompts, "decoding": ss.Decoding(max_new_tokens=4)}
    if kind == "sampled":  # A toy model ends each text at random, so a few are ten times as long as the mean.
        toy = random_llama("toy").float()
        toy.generation_config.eos_token_id = list(range(10))
        options |= {"model": toy, "tokenizer": number_tokenizer(300), "model_name": Path(MODEL).name}
        options |= {"recording": ss.Recording(logits=5), "decoding": ss.Decoding(max_new_tokens=1024, temperature=1)}
        return options | {"prompts": random_prompts(20_000, 3, 6, 300)}
    random = np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(20, 3000, 128).astype(int))
    prompts = [{"prompt": "Go on:", "ids": random.integers(100, 2000, length - 1).tolist()} for length in lengths]
    return options | {"prompts": prompts, "replay": "ids"}


def _watched_job(kind, store, fatal_band):
    """Run a job, and print the most steps that were ever generated but not committed. It dies before one commit."""
    counts, add, write_record = Counter(), StoreSink.add, records.write_record

    def count_steps(sink, steps):
        counts["unsaved"] += len(steps.scores)
        add(sink, steps)

    def count_commit(folder, key, record):
        counts["most"] = max(counts["most"], counts["unsaved"])
        print(json.dumps([counts["most"], peak_megabytes()]), flush=True)
        if key == records.commit_key(fatal_band):
            os.kill(os.getpid(), signal.SIGKILL)
        write_record(folder, key, record)
        counts["unsaved"] -= sum(record["n_steps"])

    StoreSink.add, records.write_record = count_steps, count_commit
    ss.extract(store=store, **_options(kind))


def _large_run(kind, fatal_band, scratch):
    """Kill a job midway, resume it, and count what it wrote."""
    killed = subprocess.run([sys.executable, __file__, kind, scratch, str(fatal_band)], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    halves = json.loads(killed.stdout.splitlines()[-1]), in_new_process(sys.executable, __file__, kind, scratch, -1)
    (most_unsaved, peak), path = np.max(halves, axis=0), scratch / Path(MODEL).name / "main"
    entries, n_steps = list(path.rglob("*")), ss.open_run(path).table()["n_steps"]
    row(f"{kind}: prompts, steps, longest", len(n_steps), n_steps.sum(), n_steps.max())
    row("MB; peak memory (MB)", stored_bytes(path) // 10**6, round(peak))
    planned = ss.estimate(**{name: value for name, value in _options(kind).items() if name != "model_name"}).files
    fullest = max(Counter(entry.parent for entry in entries).values())
    row("files and folders; by --dry-run; most in a folder", len(entries), planned, fullest)
    shares = (100 * float(steps) / n_steps.sum() for steps in (most_unsaved, BATCH_SIZE * n_steps.mean()))
    row("most work that a kill could lose; one batch (% of the steps)", *shares)
    row("damaged objects", len(ss.verify(scratch, progress=False).damage))


def many_prompts(_, scratch):
    _large_run("many", 40, scratch)


def ragged_lengths(_, scratch):
    _large_run("ragged", 2, scratch)


def sampled_lengths(_, scratch):
    _large_run("sampled", 40, scratch)


if __name__ == "__main__":
    _watched_job(sys.argv[1], sys.argv[2], int(sys.argv[3]))
