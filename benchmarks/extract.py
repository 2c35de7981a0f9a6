"""Extraction by stepstore, generate(), nnsight and TransformerLens, side by side. See docs/benchmarks.md."""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

from common import MODEL, in_new_process, row

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PARTS = ("speed", "repeats", "large", "load", "memory")
PEERS = ("nnsight", "TransformerLens")


def measure(args, contender, batch, *, count=None, steps=64, repeats=1):
    job = {"contender": contender, "batch": batch, "count": count, "steps": steps, "repeats": repeats}
    job |= {name: getattr(args, name) for name in ("prompts", "model", "device", "dtype")}
    python = args.peers if contender in PEERS else sys.executable
    result = in_new_process(python, Path(__file__).with_name("contenders.py"), json.dumps(job))
    return result | {"batch": batch, "rate": sum(map(len, result["tokens"])) / result["seconds"]}


def count_same(texts, others):
    return f"{sum(a == b for a, b in zip(texts, others, strict=True))} of {len(texts)}"


def compare(args, contenders, **workload):
    row("Tool", "Batch", "Load (s)", "Seconds", "Tokens/s", "Peak MB", "Same texts")
    best = {}
    for contender in contenders:
        for batch in args.our_batch_sizes if contender.startswith("stepstore") else args.batch_sizes:
            result = measure(args, contender, batch, **workload)
            best[contender] = max(best.get(contender, result), result, key=lambda each: each["rate"])
            same = "sampled" if "repeats" in workload else count_same(result["tokens"], best["stepstore"]["tokens"])
            row(contender, batch, result["load"], result["seconds"], result["rate"], round(result["peak"]), same)
    ours = best.pop("stepstore")
    for contender, theirs in best.items():
        speed, memory = ours["rate"] / theirs["rate"], ours["peak"] / theirs["peak"]
        print(f"Against {contender}: {speed:.2f} times the speed, {memory:.2f} of the memory.", flush=True)


def large_model(args):
    """Compare the tools on the larger model. A CPU uses bfloat16 only if it has instructions that make that fast."""
    has_bfloat16 = args.device != "cpu" or re.search("avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text())
    larger = argparse.Namespace(
        **vars(args) | {"model": LARGE_MODEL, "dtype": "bfloat16" if has_bfloat16 else "float32"}
    )
    print(f"{larger.model} in {larger.dtype}", flush=True)
    compare(larger, ["stepstore", *args.against])


def loading(args):
    """Take turns at loading each model, and give the medians. A first turn brings the files into the page cache."""
    row("Model", "Precision", "Tool", "stepstore (s)", "The tool (s)", "Ratio")
    for model, dtype in ((args.model, args.dtype), (LARGE_MODEL, "bfloat16"), (LARGE_MODEL, "float32")):
        job = argparse.Namespace(**vars(args) | {"model": model, "dtype": dtype})
        for tool in args.against:
            turns = [
                [measure(job, each, 1, count=1, steps=2)["load"] for each in ("stepstore", tool)] for _ in range(4)
            ]
            ours, theirs = (statistics.median(seconds) for seconds in zip(*turns[1:], strict=True))
            row(Path(model).name, dtype, tool, ours, theirs, ours / theirs)


def memory_growth(args):
    row("Prompts", "Token limit", "Steps", "Longest", "Peak MB")
    for count, steps in ((16, 16), (160, 16), (16, 160)):
        result = measure(args, "stepstore", 16, count=count, steps=steps)
        lengths = [len(tokens) for tokens in result["tokens"]]
        row(count, steps, sum(lengths), max(lengths), round(result["peak"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSON Lines file with a column 'prompt'")
    parser.add_argument("--peers", help="the python of an environment that has nnsight and transformer_lens")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--against", nargs="+", help="names from contenders.py; by default the peers, if given")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 32, 64])
    parser.add_argument("--our-batch-sizes", nargs="+", type=int, default=[32, 64])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    args.against = args.against or (PEERS if args.peers else ["generate() with hooks"])
    if "speed" in args.parts:
        compare(args, ["stepstore", *args.against])
    if "repeats" in args.parts:
        compare(args, ["stepstore", *args.against], count=8, steps=16, repeats=20)
    if "large" in args.parts:
        large_model(args)
    if "load" in args.parts:
        loading(args)
    if "memory" in args.parts:
        memory_growth(args)
