"""The demo, which extracts, attributes, probes, edits the model in two ways, and writes a report."""

import shlex
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import stepstore as ss

_TEMPLATE = "{question} Answer in about {words_wanted} words."
_TARGET = "words_wanted"
_LEARNT = "rain trains bread owls maps tides chess wool salt glass moss kites tea bees snow clocks jazz ink sand soap"
_TESTED = "rivers cheese lamps wolves paper fog violins rice deserts bicycles honey stars bridges cats winter coins"
_CHANGE = -6


def run_demo(folder: Path, model_id: str, say: Callable[[str], object]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".* texts were cut off")  # The demo prints these counts itself.
        _run_steps(folder, model_id, say)


def _run_steps(folder: Path, model_id: str, say: Callable[[str], object]) -> None:
    model, store = ss.load_model(model_id), folder / "store"
    questions, decoding = Path(__file__).with_name("demo_questions.jsonl"), ss.Decoding(max_new_tokens=96)
    run = ss.extract(questions, store, model=model, template=_TEMPLATE, decoding=decoding)
    say(f"1. Stored {run.table()['n_steps'].sum():,} steps of {len(run)} answers in {run.path}")

    remainder = float(abs(ss.dla(run, heads=True)["remainder"]).max())
    say(f"2. Heads, MLPs and the embedding add up to every logit within {remainder:.0e}.")

    best = ss.to_table(ss.probe(run, sites=["resid_post"], folds=5)).nlargest(1, "r2").iloc[0]
    say(f"3. A probe reads the step best from the stream after layer {best['layer']}: R² {best['r2']:.2f}")
    say(f"   (position alone {best['r2_position']:.2f}, shuffled labels {best['r2_shuffled']:.2f}).")

    ranking = ss.to_table(ss.units(run, site="attn_out", layer=1))
    leaders = ", ".join(f"{row.unit} (R² {row.r2:.2f})" for row in ranking.head(3).itertuples())
    say(f"4. The units of attn_out in layer 1 that follow the step best: {leaders}.")

    command = ["stepstore", "view", str(store), "--target", _TARGET]
    if (run.table()["finish_reason"] == "eos").mean() < 0.5:
        say("5. This model seldom ends an answer by itself, so no direction for the end can be found.")
    else:
        _shorten(run, model, say).save(folder / "ending.json")
        command += ["--load", str(folder / "ending.json")]
    _ask_for_fewer_words(folder / "outcomes", model, say)
    say(f"7. Open the report: {ss.write_report(store, folder / 'report.html', target=_TARGET)}")
    say(f"   Or explore every unit: {shlex.join(command)}")


def _shorten(run: ss.Run, model: ss.LoadedModel, say: Callable[[str], object]) -> ss.Direction:
    """Find a direction in half of the answers, and measure what adding it does to the other half."""
    learnt, tested = range(len(run) // 2), range(len(run) // 2, len(run))
    layer, far = (len(run.layers) - 1) // 2, int(run.table()["n_steps"].median() * 0.75)
    # The last two steps are left out. They hold the stop itself, and adding that would cut sentences off.
    near = ["remaining>=2", "remaining<=8"]
    ending = ss.difference_of_means(
        run.select(learnt), site="resid_post", layer=layer, of=near, minus=f"remaining>={far}"
    )
    noise = np.random.default_rng(0).normal(size=len(ending.vector))
    noise *= np.linalg.norm(ending.vector) / np.linalg.norm(noise)
    random = replace(ending, vector=noise, origin={"method": "random"})
    conditions = {
        f"{name}_x{factor}": ss.Add(direction, factor)
        for name, direction in (("ending", ending), ("random", random))
        for factor in (1, 2)
    }
    runs = {"unedited": run, **ss.sweep(run, conditions, model=model)}
    say(f"5. In {len(learnt)} answers, layer {layer} has a direction that says the end is near. Added to the others:")
    for name, each in runs.items():
        means = ss.evaluate(each.select(tested), judge=model)["mean"].to_series()
        quality = ", ".join(f"{means[metric]:4.0%} {metric}" for metric in ("finished", "complete", "looping"))
        n_cut_off = round(means["cut_off"] * len(tested))
        say(f"   {name:10} {means['words']:5.1f} words, {quality}, {n_cut_off} cut off")
    say("   A text is complete if the unedited model, reading it alone, expects a stop where it ends.")
    texts = {name: runs[name].table().loc[tested[0]] for name in ("unedited", "ending_x2")}
    for name, row in texts.items():
        say(f"   {name:10} {row['completion']!r}")
    return ending


def _ask_for_fewer_words(store: Path, model: ss.LoadedModel, say: Callable[[str], object]) -> None:
    """Find from stored gradients the factors that shorten sentences by a given amount, and try them on other topics."""

    def sample(name: str, topics: str, repeats: int) -> ss.Run:
        prompts = [f"Write a sentence about {topic}." for topic in topics.split()]
        decoding, texts = ss.Decoding(max_new_tokens=80, temperature=0.8), ss.Recording(sites=[], logits="none")
        return ss.extract(prompts, store, run=name, model=model, repeats=repeats, decoding=decoding, recording=texts)

    effects = ss.backward(sample("learnt", _LEARNT, 10), name="effects", model=model)
    say(f"6. Stored the effect of every head and MLP on {len(effects)} sampled sentences in {effects.path}")
    try:
        scaling = ss.scaling_for(effects, target="words", change=_CHANGE, top=8)
    except ss.StepstoreError as error:
        say(f"   {error}")
        return
    unedited = sample("tested", _TESTED, 4)
    shorter = ss.intervene(unedited, scaling, name="shorter", model=model)
    words = ss.to_table(ss.evaluate(shorter, baseline=unedited)).set_index("metric").loc["words"].to_dict()
    say(f"   {scaling}")
    say("   On other topics the change is {diff:+.1f} ({diff_low:+.1f} to {diff_high:+.1f}).".format_map(words))
    for name, each in (("unedited", unedited), ("scaled", shorter)):
        say(f"   {name:10} {each.table()['completion'][0]!r}")
