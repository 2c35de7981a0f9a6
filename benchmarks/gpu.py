"""Bulk extraction on random weights of Llama-3-8B's shape, or without a GPU on a toy. See docs/benchmarks.md."""

import argparse
import logging
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from common import FOUR_SITES, row, stored_bytes, timed
from contenders import hooked_generate
from shapes import number_tokenizer, random_llama, random_prompts

import stepstore as ss
from stepstore.extraction.model.devices import chosen_attention_backends
from stepstore.store.folders.local import LocalFolder

_MOST_BYTES, _MOST_SECONDS_OF_WRITING = 30e9, 30


@dataclass(frozen=True)
class Size:
    shape: str
    prompts: int
    prompt_tokens: tuple[int, int]
    steps: int
    baseline_batch: int
    disk_test_bytes: int


FULL = Size("llama-3-8b", 512, (30, 2000), 256, baseline_batch=64, disk_test_bytes=4 << 30)
TOY = Size("toy", 12, (3, 40), 10, baseline_batch=4, disk_test_bytes=16 << 20)


def disk_speed(scratch, n_bytes):
    """Return the bytes a second at which 16 threads write and sync files of 16 MB."""
    folder, data = LocalFolder(scratch / "disk"), os.urandom(16 << 20)
    names = [str(index) for index in range(n_bytes // len(data))]
    with ThreadPoolExecutor(16) as pool:
        _, seconds = timed(lambda: list(pool.map(lambda name: folder.put(name, data, durably=True), names)))
    shutil.rmtree(folder.path)
    return n_bytes / seconds


class Bench:
    """One model and one list of prompts. Each measurement takes the first few of them, and removes what it wrote."""

    def __init__(self, size, device, scratch):
        self._size, self._device, self._scratch = size, device, scratch
        self._module = random_llama(size.shape, device)
        self._tokenizer = number_tokenizer(self._module.config.vocab_size)
        self._prompts = random_prompts(size.prompts, *size.prompt_tokens, len(self._tokenizer))
        self._model = ss.load_model(self._module, self._tokenizer)
        print("Attention:", type(self._model._model.kernel).__name__, flush=True)
        self.middle_layer = self._module.config.num_hidden_layers // 2
        self._extract(8, ss.Recording(), steps=9)  # This stores the weights and warms the device up.

    def _extract(self, count, recording, steps, compile=False):
        options = {"recording": recording, "decoding": ss.Decoding(max_new_tokens=steps)}
        options["compute"] = ss.Compute(progress=False, compile=compile)
        run, seconds = timed(ss.extract, self._prompts[:count], self._scratch / "store", model=self._model, **options)
        result = int(run["n_steps"].sum()), stored_bytes(run.path), seconds
        shutil.rmtree(run.path)
        return result

    def prompts_within(self, n_bytes, recording):
        options = {"recording": recording, "decoding": ss.Decoding(max_new_tokens=self._size.steps)}
        each = ss.estimate(self._prompts[:1], model=self._model, **options).bytes
        return int(max(1, min(self._size.prompts, n_bytes // each)))

    def ours(self, name, count, recording, compile=False):
        return self._report(name, count, *self._extract(count, recording, self._size.steps, compile))

    def theirs(self, name, batch, layers=None):
        """Time generate() with hooks on two batches: those around the first and third quartile of prompt length."""
        by_length, first = sorted(self._prompts, key=len), len(self._prompts) // 4 - batch // 2
        prompts = by_length[first:][:batch] + by_length[::-1][first:][:batch]
        job = SimpleNamespace(device=self._device, batch=batch, steps=self._size.steps, repeats=1)
        # Like stepstore, generate() runs without cuDNN, whose plans for every new length would take most of its time.
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder, chosen_attention_backends():
            run = hooked_generate(job, self._tokenizer, self._module, layers)
            texts, seconds = timed(run, prompts, Path(folder))
            return self._report(name, len(prompts), sum(map(len, texts)), stored_bytes(folder), seconds)

    def _report(self, name, count, n_tokens, n_bytes, seconds):
        peak = "-"
        if self._device != "cpu":
            peak = torch.cuda.max_memory_allocated() / 1e9
            torch.cuda.reset_peak_memory_stats()
        row(name, count, seconds, round(n_tokens / seconds), n_bytes / seconds / 1e6, peak)
        return SimpleNamespace(tokens=n_tokens / seconds, bytes=n_bytes / seconds)


def show(what, ratio, target):
    print(f"{what}: {ratio:.2f} (the target on an H100 is {target})", flush=True)


def main(size, device, scratch, compile):
    where = torch.cuda.get_device_name() if device != "cpu" else "a CPU, where the figures mean nothing"
    print(f"The shape {size.shape} on {where}, with torch {torch.__version__}", flush=True)
    disk = disk_speed(scratch, size.disk_test_bytes)
    print(f"The disk writes {disk / 1e6:,.0f} MB/s", flush=True)
    bench = Bench(size, device, scratch)
    layer, batch = [bench.middle_layer], size.baseline_batch
    row("Job", "Prompts", "Seconds", "Tokens/s", "MB/s", "Peak GB on the device")
    nothing = bench.ours("nothing recorded", size.prompts, ss.Recording(sites=(), logits="none"))
    of_one_layer = ss.Recording(sites=FOUR_SITES, layers=layer, logits="none")
    one_layer = bench.ours("one layer", size.prompts, of_one_layer)
    show("One layer against nothing", one_layer.tokens / nothing.tokens, 0.9)
    room = min(_MOST_BYTES, disk * _MOST_SECONDS_OF_WRITING, shutil.disk_usage(scratch).free / 2)
    count = bench.prompts_within(room, ss.Recording())
    everything = bench.ours("everything", count, ss.Recording())
    show("Everything against the disk's speed", everything.bytes / disk, 0.8)
    hooked = bench.theirs("generate() with hooks, one layer", batch, layer)
    show("One layer against generate() with hooks", one_layer.tokens / hooked.tokens, 5)
    # generate() holds a batch's recordings on the device and does not compress them, so its batches are smaller.
    hooked = bench.theirs("generate() with hooks, everything", max(1, min(batch // 2, count // 3)))
    show("Everything against generate() with hooks", everything.tokens / hooked.tokens, 5)
    if compile:
        bench.ours("one layer, with compiling included", size.prompts, of_one_layer, compile=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--toy", action="store_true", help="use the toy size on a GPU too")
    parser.add_argument("--compile", action="store_true", help="also measure --compile, which takes minutes more")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("stepstore").setLevel(logging.INFO)  # The log says why a faster attention was not chosen.
    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory(prefix="gpu-benchmark-", dir=args.folder) as folder:
        main(FULL if has_gpu and not args.toy else TOY, "cuda" if has_gpu else "cpu", Path(folder), args.compile)
