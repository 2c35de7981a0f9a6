"""The CPU time that recording costs for each stored value. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import sys
import tempfile

import torch
from common import FOUR_SITES, in_new_process, row, stored_bytes
from shapes import number_tokenizer, random_llama, random_prompts

import stepstore as ss

PROMPTS, STEPS, ROUNDS = 32, 128, 3


def measure():
    """Return the CPU time, in ns a value, that a job takes beyond the same job with nothing recorded."""
    torch.set_num_threads(1)  # Idle threads of torch spin, which would count as CPU time.
    module = random_llama("wide")
    vocab = module.config.vocab_size
    model, prompts = ss.load_model(module, number_tokenizer(vocab)), random_prompts(PROMPTS, 4, 8, vocab)
    options = {
        "decoding": ss.Decoding(max_new_tokens=STEPS, temperature=1.0),
        "compute": ss.Compute(batch_size=PROMPTS, progress=False),
    }
    nothing, everything = ss.Recording(sites=(), logits="none"), ss.Recording(sites=FOUR_SITES)
    with tempfile.TemporaryDirectory() as store:
        ss.extract(prompts[:2], store, model=model, run="first", recording=nothing, **options)
        clock = [os.times()]
        for name, recording in (("nothing", nothing), ("everything", everything)):
            run = ss.extract(prompts, store, model=model, run=name, recording=recording, **options)
            clock.append(os.times())
        n_values = int(run["n_steps"].sum()) * sum(run[name][0, 0].size for name in (*FOUR_SITES, "logits"))
        cost = {part: clock[2][i] - 2 * clock[1][i] + clock[0][i] for i, part in enumerate(("user", "system"))}
        return {part: seconds * 1e9 / n_values for part, seconds in cost.items()} | {
            "total": sum(cost.values()) * 1e9 / n_values,
            "bytes": stored_bytes(run.path) / n_values,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().once:
        print(json.dumps(measure()))
    else:
        rounds = [in_new_process(sys.executable, __file__, "--once") for _ in range(ROUNDS)]
        row("User time (ns)", "System time (ns)", "Total (ns)", "Bytes stored")
        row(*(statistics.median(each[part] for each in rounds) for part in rounds[0]))
