"""The Python that runs between two decode steps, while a GPU would be idle. See docs/benchmarks.md."""

import tempfile
import time
from unittest import mock

import numpy as np
from common import FOUR_SITES, row
from shapes import number_tokenizer, random_llama, random_prompts

import stepstore as ss
from stepstore.extraction.decoding.loop import Decoder

BATCH, STEPS = 256, 48


def idle_milliseconds(module, model, decoding):
    """Return for each step the time from the arrival of its tokens until the next forward pass begins."""
    arrivals, starts, accept = [], [], Decoder._accept

    def timed_accept(*args):
        arrivals.append(time.perf_counter())
        accept(*args)

    prompts = random_prompts(BATCH, 30, 100, module.config.vocab_size)
    options = {"recording": ss.Recording(sites=FOUR_SITES, logits="none"), "decoding": decoding}
    with (
        tempfile.TemporaryDirectory() as store,
        mock.patch.object(Decoder, "_accept", timed_accept),
        module.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())),
    ):
        ss.extract(prompts, store, model=model, compute=ss.Compute(batch_size=BATCH, progress=False), **options)
    return 1000 * (np.array(starts[-(STEPS - 1) :]) - arrivals[:-1])


if __name__ == "__main__":
    module = random_llama("deep toy").float()
    module.generation_config.eos_token_id = []
    model = ss.load_model(module, number_tokenizer(module.config.vocab_size))
    row("Decoding", "Mean (ms)", "Median (ms)")
    for name, temperature in (("greedy", 0.0), ("sampled", 1.0)):
        idle = idle_milliseconds(module, model, ss.Decoding(max_new_tokens=STEPS, temperature=temperature))
        row(name, idle.mean(), float(np.median(idle)))
