"""Timing the analyses against plain implementations, and on large synthetic runs. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import FOUR_SITES, in_new_process, peak_megabytes, row, timed
from synthetic import write_run

import stepstore as ss


def rows_of(run, site, layer, held_out):
    valid = run["token"].to_numpy() >= 0
    return (
        run[site].sel(layer=layer).to_numpy()[valid],
        np.nonzero(valid)[1].astype(np.float32),
        held_out.to_numpy()[valid],
    )


def plain_mlp(inputs, target, held_out, batch_size, patience):
    import torch

    torch.manual_seed(0)
    inputs = torch.tensor((inputs - inputs[~held_out].mean(0)) / inputs[~held_out].std(0))
    target = torch.tensor(target)[:, None]
    layers = torch.nn.Linear(inputs.shape[1], 100), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(100, 1)
    network = torch.nn.Sequential(*layers)
    optimizer, losses = torch.optim.Adam(network.parameters(), 1e-3), []
    training = torch.tensor(np.flatnonzero(~held_out))
    while len(losses) < 1000 and (not losses or len(losses) - 1 - np.argmin(losses) < patience):
        network.train()
        for batch in training[torch.randperm(len(training))].split(batch_size):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(inputs[batch]), target[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            losses.append(torch.nn.functional.mse_loss(network.eval()(inputs[held_out]), target[held_out]).item())
    return 1 - min(losses) / target[held_out].var(correction=0).item()


def layer_mlps(run, args):
    result = ss.probe(run, kind="mlp", layers=args.mlp_layers)
    result, ours = timed(result.compute)
    theirs = 0
    for site in FOUR_SITES:
        for layer in args.mlp_layers:
            r2, seconds = timed(plain_mlp, *rows_of(run, site, layer, result["held_out"]), 32, 10)
            batched, theirs = result.sel(site=site, layer=layer), theirs + seconds
            row(
                site,
                layer,
                "plain R², seconds; batched R², SD",
                r2,
                seconds,
                float(batched["r2"]),
                float(batched["r2_se"]) * 5**0.5,
            )
    # The batched time also covers the shuffled controls and the position baseline.
    row("MLP probes, five seeds: plain, stepstore (s), ratio", 5 * theirs, ours, 5 * theirs / ours)


def unit_scores(run, _):
    binned, binned_seconds = timed(lambda: ss.to_table(ss.units(run, site="attn_out", layer=1)))
    trained, mlp_seconds = timed(lambda: ss.to_table(ss.units(run, site="attn_out", layer=1, kind="mlp")))
    inputs, target, held_out = rows_of(run, "attn_out", 1, ss.probe(run, holdout=0.1)["held_out"])
    sample = range(0, inputs.shape[1], inputs.shape[1] // 12)
    plain = inputs.shape[1] * np.mean([timed(plain_mlp, inputs[:, [u]], target, held_out, 64, 5)[1] for u in sample])
    row("an MLP for each unit: plain, stepstore (s), ratio", plain, mlp_seconds, plain / mlp_seconds)
    row("binned ranking: plain, stepstore (s), ratio", plain, binned_seconds, plain / binned_seconds)
    row("leading units: binned, MLP", binned["unit"][:5].tolist(), trained["unit"][:5].tolist())


def ridge(run, _):
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    result, ours = timed(lambda: ss.probe(run).compute())

    def score(site, layer, estimator, dtype=np.float32):
        inputs, target, held_out = rows_of(run, site, layer, result["held_out"])
        fitted = make_pipeline(StandardScaler(), estimator).fit(inputs[~held_out].astype(dtype), target[~held_out])
        return fitted.score(inputs[held_out], target[held_out])

    places = [(site, layer) for site in FOUR_SITES for layer in run["layer"].to_numpy()]
    theirs = 4 * timed(lambda: [score(*place, RidgeCV(np.logspace(-2, 8, 21))) for place in places[::4]])[1]
    row("ridge: RidgeCV (a quarter, times 4), stepstore (s), ratio", theirs, ours, theirs / ours)
    cells = [result.sel(site=site, layer=layer) for site, layer in places[::12]]
    gaps = [c["r2"] - score(c["site"].item(), c["layer"].item(), Ridge(c["alpha"].item()), float) for c in cells]
    row("largest gap in R² from scikit-learn's Ridge", float(np.abs(gaps).max()))


def cwa_by_head(run, _):
    """Time CWA by head against hooked forward passes. Those are given the texts, so they generate nothing."""
    import torch
    import transformers

    ours = timed(lambda: ss.cwa(run.path, target="keep", heads=True, allow_cut_off=True).compute())[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(run.attrs["model"]["id"], dtype=torch.float32)
    seen, projections = [], [layer.self_attn.o_proj for layer in model.model.layers]
    for projection in projections:
        projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    ids, tokens = run["input_ids"].to_numpy(), run["token"].to_numpy()

    @torch.inference_mode()
    def by_head(prompt):
        chosen = torch.tensor(tokens[prompt][tokens[prompt] >= 0]).long()
        seen.clear()
        model.model(torch.cat([torch.tensor(ids[prompt][ids[prompt] >= 0]), chosen[:-1]])[None])
        vector, heads = model.lm_head.weight[chosen] * model.model.norm.weight, (model.config.num_attention_heads, -1)
        return [
            (x[-len(chosen) :] * (vector @ p.weight)).unflatten(1, heads).sum(2)
            for x, p in zip(seen, projections, strict=True)
        ]

    theirs = 4 * timed(lambda: [by_head(prompt) for prompt in range(0, len(run), 4)])[1]
    row("CWA by head: forward passes (a quarter, times 4), stepstore (s), ratio", theirs, ours, theirs / ours)


def against_transformer_lens(run, args):
    if args.peers:
        one = run.select([0])
        ids, tokens = (values[values >= 0].tolist() for values in (one[n].to_numpy() for n in ("input_ids", "token")))
        script = Path(__file__).with_name("lens_dla.py")
        theirs = np.array(in_new_process(args.peers, script, run.attrs["model"]["id"], json.dumps([ids, tokens])))
        ours = ss.dla(one, heads=True)["attn"].to_numpy()[0, : len(tokens)]
        row("largest gap in DLA by head from TransformerLens", float(np.abs(ours - theirs).max()))


JOBS = {
    "cwa": lambda run: ss.cwa(run, target="n", heads=True, allow_cut_off=True),
    "ridge": lambda run: ss.probe(run, sites=["mlp_out"], layers=[0, 1]),
    "units": lambda run: ss.units(run, site="mlp_out", layer=[0, 1]),
}


def out_of_core(_, __):
    """Measure time and memory at width 4,096 with a vocabulary of 128,000. Each analysis has a process of its own."""
    noise = np.random.default_rng(0).standard_normal((4099, 4, 4096), np.float32)
    row("Rows", "Activations (GB)", "Analysis", "Seconds", "Peak MB")
    for n_prompts in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            shape = {"width": 4096, "layers": 4, "vocab": 128_000, "sites": ("head_out", "mlp_out")}
            columns, n_steps = {"n": np.full(n_prompts, 20)}, np.full(n_prompts, 32)
            run = write_run(
                f"{folder}/m/r", n_steps, lambda _, p, s: noise[(33 * p + s) % 4099], columns=columns, **shape
            )
            for job in JOBS:
                result = in_new_process(sys.executable, __file__, run.path, "--job", job)
                row(
                    n_steps.sum(),
                    2 * n_steps.sum() * noise[0].nbytes / 1e9,
                    job,
                    result["seconds"],
                    round(result["peak"]),
                )


PARTS = {
    part.__name__: part for part in (ridge, cwa_by_head, against_transformer_lens, unit_scores, layer_mlps, out_of_core)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run of a Llama-like model with the default arrays and a column 'keep'")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--mlp-layers", nargs="+", type=int, default=[1], help="the sample that MLP probes are timed on"
    )
    parser.add_argument("--peers", help="the python of an environment that has transformer_lens")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        warnings.simplefilter("ignore")
        print(json.dumps({"seconds": timed(lambda: JOBS[args.job](args.run).compute())[1], "peak": peak_megabytes()}))
    else:
        for name in args.parts:
            PARTS[name](ss.open_run(args.run), args)
