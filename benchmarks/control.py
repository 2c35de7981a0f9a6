"""Length control beside its baselines, on sentence compression and on open prompts. See docs/benchmarks.md.

After an interruption, the same command resumes.
"""

import argparse
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from common import MODEL, row, timed
from rouge_score.rouge_scorer import RougeScorer

import stepstore as ss
from stepstore.analysis.text.metrics import parse_references
from stepstore.extraction.engines.packed import PackedEngine
from stepstore.extraction.source import ModelSource
from stepstore.intervention.judging import judge_texts
from stepstore.studies.prompt_sets import SUMMARY_TEMPLATES
from stepstore.text.words import count_words, ends_a_sentence

TARGETS, OPEN_TARGETS = (6, 10, 14, 18), (15, 40, 80, 150)
TOPICS = (
    "earthquakes, the printing press, honey, vaccines, lighthouses, democracy, the ocean floor, opera, wind power, "
    "an old teacher, patience, the internet, deserts, football, ancient Egypt, spiders, a night train, money, "
    "photography, winter"
)
REQUESTS = (
    "Describe {}.",
    "Write a letter to a friend about {}.",
    "What is interesting about {}?",
    "Invent a tale that involves {}.",
    "Teach a child about {}.",
)
ROUGE = RougeScorer(["rougeL"], use_stemmer=True)
TEXT_ONLY = ss.Recording(sites=(), logits="none")


class Bench:
    """The model, its judge and the run to learn from. Each `report` prints one row of the table."""

    def __init__(self, args):
        self.args, self.model = args, ss.load_model(ss.ModelSpec(args.model, dtype=args.dtype))
        self.judge = ModelSource(args.judge)
        recording = ss.Recording(sites=["attn_out", "resid_post"], logits="none")
        self.learning = self.extract("learn", ss.prompt_set("priming", args.valid, limit=args.learn), recording)

    def extract(self, name, prompts, recording=TEXT_ONLY):
        return ss.extract(prompts, self.args.store, model=self.model, run=name, recording=recording)

    def report(self, name, texts, ended, prompts, *more):
        words, asked = np.array([count_words(text) for text in texts]), prompts["asked"].to_numpy()
        finished = np.mean([end and ends_a_sentence(text) for text, end in zip(texts, ended, strict=True)])
        complete = judge_texts(self.judge.model, self.judge.limits.context, np.array(texts, object))["complete"]
        pairs = zip(texts, prompts["reference"], strict=True) if "reference" in prompts else ()
        rouge = [ROUGE.score_multi(parse_references(gold), text)["rougeL"].fmeasure for text, gold in pairs]
        lengths = np.abs(words - asked).mean(), np.mean(words == asked)
        row(name, *lengths, finished, complete.mean(), np.mean(rouge) if rouge else "", *more)

    def report_run(self, name, run, prompts, *more, repeat=1):
        table = run.table().loc[lambda frame: frame.index.repeat(repeat)]
        looping = ss.evaluate(run)["mean"].sel(metric="looping").item()
        self.report(name, table["completion"].tolist(), table["finish_reason"] == "eos", prompts, looping, *more)

    def search(self, name, prompts, run=None):
        """Search, and count the tokens that are drawn and the positions that are computed, beyond the texts' own."""
        saved, counts = Path(self.args.store, f"{name}.json"), {"drawn": 0, "computed": 0}
        forward = PackedEngine._forward

        def counting(engine, feeds, *, record):
            counts["computed"] += sum(feed.count for feed in feeds)
            counts["drawn"] += sum(feed.count for feed in feeds if record and feed.generation.forced is None)
            return forward(engine, feeds, record=record)

        if not saved.exists():
            with mock.patch.object(PackedEngine, "_forward", counting):
                ss.control(run or self.learning, prompts, target="asked", name=name, exact=True, model=self.model)
            saved.write_text(json.dumps(counts))
        found, counts = ss.open_run(Path(self.learning.path).with_name(name)), json.loads(saved.read_text())
        own, given = found.table()[["n_steps", "n_input"]].sum()
        extra = (counts["drawn"] - own) / len(found), (counts["computed"] - own - given) / len(found)
        self.report_run(name, found, prompts, *extra)
        return found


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


def baselines(bench, plain, grid):
    asked, source = grid["asked"].to_numpy(), np.repeat(np.arange(len(plain)), len(TARGETS))
    lengths = grid["source"].str.split().str.len()
    rewritten = [
        SUMMARY_TEMPLATES["priming"].format(source=text, length=length, keep=n, drop=length - n)
        for text, length, n in zip(grid["source"], lengths, asked, strict=True)
    ]
    bench.report_run("the prompt alone", bench.extract("prompted", rewritten), grid)
    ranking = ss.units(bench.learning, site="attn_out", layer=1).compute()
    conditions = {f"top{k}_x10": ss.Scale(ss.top_units(ranking, k), 10) for k in (1, 10)}
    for name, run in ss.sweep(plain, conditions, model=bench.model).items():
        bench.report_run(f"unit scaling, {name}", run, grid, repeat=len(TARGETS))
    pairs = list(zip(plain.table()["completion"].to_numpy()[source], asked, strict=True))
    cut = [" ".join(text.split()[:n]) for text, n in pairs]
    bench.report("cutting at the target", cut, [len(text.split()) <= n for text, n in pairs], grid)
    bench.report("end-token bias", *with_end_bias(plain, source, asked, *tuned_end_bias(bench.learning)), grid)


def steering(bench, grid, gold):
    saved = Path(bench.args.store, f"{Path(bench.args.model).name}.controller.json")
    if not saved.exists():
        controller, seconds = timed(
            ss.calibrate, bench.learning, TARGETS, model=bench.model, held_out=bench.args.held_out
        )
        controller.save(saved)
        print(f"Calibrated in {seconds:.0f} s.")
    controller = ss.Controller.load(saved)
    print("Layer, push, lead, hold:", controller.direction.layer, controller.push, controller.lead, controller.hold)
    for name, prompts in (("steered", grid), ("steered-gold", gold)):
        run = ss.control(bench.learning, prompts, target="asked", name=name, controller=controller, model=bench.model)
        bench.report_run(name, run, prompts)


def everyday_sentences():
    """Model-written sentences. The reference of each is what is left without the words in brackets."""
    rows = []
    for line in Path(__file__).with_name("everyday_sentences.txt").read_text("utf-8").splitlines():
        source, kept = re.sub(r"[\[\]]", "", line), " ".join(re.sub(r" ?\[.*?\]", "", line).split())
        length, keep = len(source.split()), len(kept.split())
        prompt = SUMMARY_TEMPLATES["priming"].format(source=source, length=length, keep=keep, drop=length - keep)
        rows.append({"prompt": prompt, "source": source, "reference": kept[0].upper() + kept[1:], "asked": keep})
    return pd.DataFrame(rows)


def transfer(bench, blank):
    """Try the opening on other kinds of sentences and prompts than it was learnt from."""
    everyday, news = everyday_sentences(), ss.prompt_set("priming", bench.args.test)
    kinds = {
        "everyday": everyday,
        "reworded": everyday.assign(prompt="Shorten this sentence: " + everyday["source"]),
        "short-news": news[news["source"].str.split().str.len() < 18].head(len(everyday)).eval("asked = keep"),
    }
    for kind, prompts in kinds.items():
        plain = bench.extract(f"{kind}-plain", prompts)
        bench.report_run(f"{kind}, no control", plain, prompts)
        pairs = list(zip(plain.table()["completion"], prompts["asked"], strict=True))
        cut = [" ".join(text.split()[:n]) for text, n in pairs]
        bench.report(f"{kind}, cut", cut, [len(text.split()) <= n for text, n in pairs], prompts)
        bench.search(f"{kind}-plain-search", prompts, blank)
        bench.search(f"{kind}-exact", prompts)


def main(args):
    bench, test = Bench(args), ss.prompt_set("priming", args.test)
    test = test[test["source"].str.split().str.len() >= 22].head(args.sentences)
    grid, gold = test.merge(pd.DataFrame({"asked": TARGETS}), how="cross"), test.assign(asked=test["keep"])
    plain = bench.extract("plain", test)
    # From a run without references nothing is learnt, which leaves plain search.
    blank = bench.extract("blank", test["prompt"].head(1).tolist())
    row("Method", "MAE", "Exact", "Finished", "Complete", "ROUGE-L", "Looping", "Extra drawn", "Extra computed")
    bench.report_run("unsteered", plain, grid, repeat=len(TARGETS))
    bench.report("the references", [parse_references(each)[0] for each in test["reference"]], [True] * len(test), gold)
    if "exact" in args.parts:
        bench.search("exact-gold", gold)
        found = bench.search("exact", grid)
        for target, prompts in grid.groupby("asked"):
            bench.report_run(f"exact, at {target} words", found.where(f"asked={target}"), prompts)
    if "open" in args.parts:
        prompts = pd.DataFrame({"prompt": [each.format(topic) for topic in TOPICS.split(", ") for each in REQUESTS]})
        for target in OPEN_TARGETS:
            bench.search(f"open-{target}", prompts.head(args.sentences).assign(asked=target), blank)
    if "plain-search" in args.parts:
        bench.search("plain-search-gold", gold, blank)
        bench.search("plain-search", test.assign(asked=np.resize(TARGETS, len(test))), blank)
    if "transfer" in args.parts:
        transfer(bench, blank)
    if "steering" in args.parts:
        steering(bench, grid, gold)
    if "baselines" in args.parts:
        baselines(bench, plain, grid)


if __name__ == "__main__":
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        ["exact", "open", "plain-search", "transfer", "steering", "baselines"],
    )
    parser.add_argument("valid", help="sentence pairs to learn from")
    parser.add_argument("test", help="sentence pairs to test on")
    parser.add_argument("store")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype")
    parser.add_argument("--judge", default="openai-community/gpt2")
    parser.add_argument("--learn", type=int, default=400, help="how many pairs to learn from")
    parser.add_argument("--held-out", type=int, default=48, help="how many of those to calibrate on")
    parser.add_argument("--sentences", type=int, default=100)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    main(parser.parse_args())
