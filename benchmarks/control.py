"""Length control beside its baselines, on sentence compression. See docs/benchmarks.md.

After an interruption, the same command resumes.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import MODEL, row, timed
from rouge_score.rouge_scorer import RougeScorer

import stepstore as ss
from stepstore.analysis.text.metrics import parse_references
from stepstore.studies.prompt_sets import SUMMARY_TEMPLATES
from stepstore.text import count_words, ends_a_sentence

TARGETS = (6, 10, 14, 18)
ROUGE = RougeScorer(["rougeL"], use_stemmer=True)


def report(name, texts, ended, asked, references):
    words = np.array([count_words(text) for text in texts])
    finished = np.mean([end and ends_a_sentence(text) for text, end in zip(texts, ended, strict=True)])
    rouge = np.mean(
        [ROUGE.score_multi(parse_references(r), t)["rougeL"].fmeasure for t, r in zip(texts, references, strict=True)]
    )
    row(name, words.mean(), np.abs(words - asked).mean(), np.polyfit(asked, words, 1)[0], finished, rouge)


def report_run(name, run, prompts, repeat=1):
    table = run.table().loc[lambda frame: frame.index.repeat(repeat)]
    report(
        name, table["completion"], table["finish_reason"] == "eos", prompts["asked"].to_numpy(), prompts["reference"]
    )


def with_end_bias(run, prompts, asked, slope, offset):
    """Return the greedy texts if the end token's logit gained `slope * (words - target) + offset` where that is over 0.

    Such a bias can only end a text earlier, so the stored run is enough. Also return whether each text ended.
    """
    texts, ended = [], []
    arrays = run.dataset[["completion", "char_end", "end_prob", "token_logprob", "n_steps", "finish_reason"]].compute()
    arrays = {name: values.to_numpy() for name, values in arrays.items()}
    for prompt, target in zip(prompts, asked, strict=True):
        n, text = arrays["n_steps"][prompt], arrays["completion"][prompt]
        before = [text[:end] for end in (0, *arrays["char_end"][prompt, : n - 1])]
        bias = np.maximum(0, slope * (np.array([count_words(each) for each in before]) - target) + offset)
        wins = np.flatnonzero(
            np.log(arrays["end_prob"][prompt, :n] + 1e-38) + bias > arrays["token_logprob"][prompt, :n] + 1e-4
        )
        texts.append(before[wins[0]] if len(wins) else text)
        ended.append(len(wins) > 0 or arrays["finish_reason"][prompt] == "eos")
    return texts, ended


def tuned_end_bias(run):
    """Return the slope and offset of the end-token bias that are best on the learning run.

    They are judged by the controller's cost, without its fluency term.
    """
    asked = np.resize(TARGETS, len(run))

    def cost(gains):
        texts, _ = with_end_bias(run, range(len(run)), asked, *gains)
        error = np.abs([count_words(text) for text in texts] - asked).mean() / asked.mean()
        return error + 0.5 * np.mean([not ends_a_sentence(text) for text in texts])

    return min(((slope, offset) for slope in (0.5, 1, 2, 4) for offset in (0, 4, 8, 12, 16)), key=cost)


def baselines(args, model, learning, plain, grid):
    asked, source = grid["asked"].to_numpy(), np.repeat(np.arange(len(plain)), len(TARGETS))
    lengths = grid["source"].str.split().str.len()
    rewritten = [
        SUMMARY_TEMPLATES["priming"].format(source=text, length=length, keep=n, drop=length - n)
        for text, length, n in zip(grid["source"], lengths, asked, strict=True)
    ]
    text_only = ss.Recording(sites=(), logits="none")
    report_run(
        "the prompt alone", ss.extract(rewritten, args.store, model=model, run="prompted", recording=text_only), grid
    )
    ranking = ss.units(learning, site="attn_out", layer=1).compute()
    conditions = {f"top{k}_x10": ss.Scale(ss.top_units(ranking, k), 10) for k in (1, 10)}
    for name, run in ss.sweep(plain, conditions, model=model).items():
        report_run(f"unit scaling, {name}", run, grid, len(TARGETS))
    texts = plain.table()["completion"].to_numpy()[source]
    cut = [" ".join(text.split()[:n]) for text, n in zip(texts, asked, strict=True)]
    report(
        "cutting at the target",
        cut,
        [len(text.split()) <= n for text, n in zip(texts, asked, strict=True)],
        asked,
        grid["reference"],
    )
    report("end-token bias", *with_end_bias(plain, source, asked, *tuned_end_bias(learning)), asked, grid["reference"])


def main(args):
    model, saved = ss.load_model(args.model), Path(args.store, f"{Path(args.model).name}.controller.json")
    recording = ss.Recording(sites=["attn_out", "resid_post"], logits="none")
    learning = ss.extract(
        ss.prompt_set("priming", args.valid, limit=args.learn),
        args.store,
        model=model,
        run="learn",
        recording=recording,
    )
    if not saved.exists():
        controller, seconds = timed(ss.calibrate, learning, TARGETS, model=model, held_out=args.held_out)
        controller.save(saved)
        print(f"Calibrated in {seconds:.0f} s.")
    controller = ss.Controller.load(saved)
    print("Layer, push, lead, hold:", controller.direction.layer, controller.push, controller.lead, controller.hold)
    test = ss.prompt_set("priming", args.test)
    test = test[test["source"].str.split().str.len() >= 22].head(args.sentences)
    plain = ss.extract(test, args.store, model=model, run="plain", recording=ss.Recording(sites=(), logits="none"))
    grid, gold = test.merge(pd.DataFrame({"asked": TARGETS}), how="cross"), test.assign(asked=test["keep"])

    def steered(name, prompts, **options):
        run = ss.control(learning, prompts, target="asked", name=name, controller=controller, model=model, **options)
        report_run(f"control, {name}", run, prompts)

    row("Method", "Words", "MAE", "Slope", "Ends in a stop by itself", "ROUGE-L")
    steered("targets", grid)
    report_run("unsteered, targets", plain, grid, len(TARGETS))
    steered("gold-length", gold)
    if controller.opening is not None:
        report_run(
            "the opening alone, gold-length",
            ss.intervene(plain, ss.Add(controller.opening, steps="0"), name="opening", model=model),
            gold,
        )
    report_run("unsteered, gold-length", plain, gold)
    natural = plain.table()["words"].to_numpy()
    longer = test.assign(asked=natural + np.resize([5, 10], len(test)))[natural < 35]
    steered("5-or-10-words-longer", longer, decoding=ss.Decoding(max_new_tokens=96))
    if not args.no_baselines:
        baselines(args, model, learning, plain, grid)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("valid", help="sentence pairs to learn from")
    parser.add_argument("test", help="sentence pairs to test on")
    parser.add_argument("store")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--learn", type=int, default=400, help="how many pairs to learn from")
    parser.add_argument("--held-out", type=int, default=48, help="how many of those to calibrate on")
    parser.add_argument("--sentences", type=int, default=100)
    parser.add_argument("--no-baselines", action="store_true")
    main(parser.parse_args())
