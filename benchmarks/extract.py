"""Extraction by stepstore, generate(), nnsight and TransformerLens, side by side. See docs/benchmarks.md."""

import argparse
import json
import sys
from pathlib import Path

from common import MODEL, in_new_process, row

PEERS = ("nnsight", "TransformerLens")


def measure(args, contender, batch, *, count=None, steps=64, repeats=1):
    job = {"contender": contender, "batch": batch, "count": count, "steps": steps, "repeats": repeats}
    job |= {name: getattr(args, name) for name in ("prompts", "model", "device", "random_8b")}
    python = args.peers if contender in PEERS else sys.executable
    result = in_new_process(python, Path(__file__).with_name("contenders.py"), json.dumps(job))
    return result | {"batch": batch, "rate": sum(map(len, result["tokens"])) / result["seconds"]}


def compare(args, contenders, **workload):
    row("Tool", "Batch", "Load (s)", "Seconds", "Tokens/s", "Peak MB", "Same tokens")
    best = {}
    for contender in contenders:
        for batch in args.our_batch_sizes if contender.startswith("stepstore") else args.batch_sizes:
            result = measure(args, contender, batch, **workload)
            best[contender] = max(best.get(contender, result), result, key=lambda each: each["rate"])
            same = result["tokens"] == best["stepstore"]["tokens"] if "repeats" not in workload else "sampled"
            row(contender, batch, result["load"], result["seconds"], result["rate"], round(result["peak"]), same)
    ours = best.pop("stepstore")
    for contender, theirs in best.items():
        speed, memory = ours["rate"] / theirs["rate"], ours["peak"] / theirs["peak"]
        print(f"Against {contender}: {speed:.2f} times the speed, {memory:.2f} of the memory.", flush=True)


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
    parser.add_argument("--parts", nargs="+", default=["speed", "repeats", "memory"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 32, 64])
    parser.add_argument("--our-batch-sizes", nargs="+", type=int, default=[32, 64])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-8b", action="store_true", help="random bfloat16 weights of Llama-3-8B's shape")
    args = parser.parse_args()
    peers = list(PEERS) if args.peers and not args.random_8b else ["generate() with hooks"]
    on_gpu = ["stepstore, no capture", "stepstore --compile"] if args.device != "cpu" else []
    if "speed" in args.parts:
        compare(args, ["stepstore", *on_gpu, "generate()", *peers])
    if "repeats" in args.parts:
        compare(args, ["stepstore", *peers], count=8, steps=16, repeats=20)
    if "memory" in args.parts:
        memory_growth(args)
