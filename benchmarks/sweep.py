"""A sweep of 9 factors on 32 prompts, against a loop of generate() with a hook. See docs/benchmarks.md."""

import argparse
import tempfile

import torch
import transformers
from common import row, timed

import stepstore as ss

FACTORS = (-10, -5, -2, 0, 1, 2, 3, 5, 10)


@torch.inference_mode()
def loop_of_generate(run, model, units, batch_size):
    prompts = [ids[ids >= 0].tolist() for ids in run["input_ids"].to_numpy()]
    order, end = sorted(range(len(prompts)), key=lambda i: len(prompts[i])), model.generation_config.eos_token_id
    tokens = {}
    for factor in FACTORS:

        def scale(_, __, output, factor=factor):
            if output.shape[1] == 1:
                output[..., units] *= factor

        with model.model.layers[1].self_attn.o_proj.register_forward_hook(scale):
            for start in range(0, len(order), batch_size):
                members = order[start : start + batch_size]
                width = len(prompts[members[-1]])
                ids = torch.tensor([[-1] * (width - len(prompts[i])) + prompts[i] for i in members])
                out = model.generate(
                    ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=64, do_sample=False
                )
                for member, new in zip(members, out[:, width:].tolist(), strict=True):
                    tokens[factor, member] = new[: new.index(end) + 1] if end in new else new
    return tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a greedy run of a Llama-like model, with attn_out at layer 1")
    parser.add_argument("--batch-size", type=int, default=32, help="the batch size of generate()")
    args = parser.parse_args()
    whole = ss.open_run(args.run)
    run, (target,) = whole.select(range(32)), ss.top_units(ss.units(whole, site="attn_out", layer=1), 1)
    loaded, conditions = ss.load_model(ss.model_spec_of(run)), {f"x{x}": ss.Scale(target, x) for x in FACTORS}
    with tempfile.TemporaryDirectory() as store:
        runs, ours = timed(ss.sweep, run, conditions, model=loaded, store=store, compute=ss.Compute(progress=False))
        stored = {x: runs[f"x{x}"]["token"].to_numpy() for x in FACTORS}
    plain = transformers.AutoModelForCausalLM.from_pretrained(run.attrs["model"]["id"], dtype=torch.float32)
    expected, theirs = timed(loop_of_generate, run, plain, list(target.units), args.batch_size)
    same = sum(stored[x][i][stored[x][i] >= 0].tolist() == tokens for (x, i), tokens in expected.items())
    row("generate() loop, stepstore (s), ratio", theirs, ours, theirs / ours)
    row("texts with the same tokens", f"{same} of {len(expected)}")
