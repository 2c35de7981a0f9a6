"""Moon et al.'s study of how models represent length: probes, single units, and scaling those units.

This file uses only stepstore's public API, so you can copy it as the start of your own study.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import stepstore as ss

SUMMARY_TASKS = ("no-constraint", "length", "priming")
_METRICS = {"translation": ["delta_cr", "bleu"], "story": ["words", "perplexity"]}
_CASES = 3
_AS_IN_THE_PAPER = {"kind": "mlp", "split": "row", "steps": "1:"}


@dataclass(frozen=True)
class _Scaling:
    """One sweep: its job, the task of its prompts, how many units each set has, and the factors."""

    job: ss.StudyJob
    task: str
    top: Sequence[int]
    factors: Sequence[int]
    random_sets: int = 0
    """How many random sets are controls for the largest set, at the lowest and the highest factor."""

    @property
    def extremes(self) -> list[int]:
        return sorted({min(self.factors), max(self.factors)})


@dataclass(frozen=True)
class _Design:
    """Everything that is generated for one model, in its original and any fine-tuned form."""

    plain: ss.StudyModel
    tuned: ss.StudyModel | None
    judge: ss.StudyModel
    extractions: list[ss.StudyJob]
    scalings: list[_Scaling]

    @property
    def jobs(self) -> list[ss.StudyJob]:
        return [*self.extractions, *(scaling.job for scaling in self.scalings)]


@dataclass(frozen=True)
class _Size:
    """What one of the study's sizes runs."""

    sentences: int
    training_pairs: int | None
    main: tuple[int, Sequence[int], Sequence[int]]
    """The greedy sweep of the Priming prompt: the number of prompts, the sizes of the unit sets, and the factors."""
    others: tuple[int, Sequence[int], Sequence[int]]
    """The same three settings for every other sweep."""
    probed_layers: int | None
    """How many evenly spaced layers get MLP probes, in addition to layer 1. None means all."""
    seeds: int
    unit_seeds: int = 1
    learning_rate: float = 1e-3
    quantize: str | None = None
    quantized_tasks: Sequence[str] = ("priming",)
    models: Sequence[str] = ("HuggingFaceTB/SmolLM2-135M-Instruct",)
    judge: str | None = None


_PAPER_SWEEP = (2000, (1, 10), (-10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 10))
_SIZES = {
    "small": _Size(40, 128, (12, (1, 10), (-10, -5, 5, 10)), (8, (10,), (-5, 5)), 3, 3),
    "medium": _Size(96, 384, (48, (1, 10), (-10, -5, 5, 10)), (24, (10,), (-5, 5)), 5, 5),
    "paper": _Size(
        1000,
        None,
        _PAPER_SWEEP,
        _PAPER_SWEEP,
        None,
        5,
        unit_seeds=5,
        learning_rate=2e-4,
        quantize="4bit",
        quantized_tasks=SUMMARY_TASKS,
        models=(
            "meta-llama/Llama-2-7b-chat-hf",
            "meta-llama/Llama-2-13b-chat-hf",
            "meta-llama/Meta-Llama-3-8B-Instruct",
            "microsoft/Phi-3-mini-4k-instruct",
            "Qwen/Qwen2.5-7B-Instruct",
        ),
        judge="Qwen/Qwen2.5-7B-Instruct",
    ),
}


@dataclass(frozen=True, kw_only=True)
class LengthUnitsStudy(ss.Study):
    """Find the units in which a model counts its steps, and scale them, before and after fine-tuning."""

    data: str | PathLike[str]
    """A file of sentences and their summaries, as for `prompt_set`. The first ones are studied."""
    models: Sequence[str | PathLike[str] | ss.ModelSpec] = ()
    """The models to study. The default is SmolLM2-135M-Instruct, or at the paper's size five of the paper's models."""
    train: str | PathLike[str] | None = None
    """A file of pairs to fine-tune on. The default is the rest of `data`. Studied sentences are always left out."""
    translation: str | PathLike[str] | None = None
    """The data of the `translation` task. If given, the same units are also scaled on that task."""
    stories: str | PathLike[str] | None = None
    """The data of the `story` task. If given, the same units are also scaled on that task."""
    judge: str | PathLike[str] | ss.ModelSpec | None = None
    """The model that gives the stories' perplexity. The default is the studied one, or at the paper's size Qwen 2.5."""
    limit: int | None = None
    """The number of sentences to study. The default depends on the size."""
    precisions: bool = True
    """Whether to probe the model at all three of full precision, 8 bits and 4 bits."""
    random_sets: int = 0
    """How many random sets of units are controls in the greedy sweep of the Priming prompt."""
    part_names = ("zero-shot", "fine-tuned")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None and self.limit < 1:
            raise ss.StepstoreError(f"`limit=` is {self.limit}; give 1 or more.")
        if self.random_sets < 0:
            raise ss.StepstoreError(f"`random_sets=` is {self.random_sets}; give 0 or more.")
        if isinstance(self.models, str | Path | ss.ModelSpec):
            object.__setattr__(self, "models", [self.models])

    def jobs(self) -> list[ss.StudyJob]:
        return [job for design in self._designs() for job in design.jobs]

    def run(self, out: str | PathLike[str], *, compute: ss.Compute = ss.Compute()) -> Path:
        designs, size = self._designs(), _SIZES[self.size]
        jobs = [job for design in designs for job in design.jobs]
        work = ss.Workspace(out, jobs, title="Length units", size=self.size, compute=compute)
        for design in designs:
            runs = {job.key: work.extract(job) for job in design.extractions}
            if design.tuned:
                _report_fine_tuning(work, design.plain, design.tuned, runs)
            _report_probes(work, design, runs, size.probed_layers, seeds=size.seeds, seed=self.seed)
            rankings = _report_units(work, design, runs, seeds=size.unit_seeds, seed=self.seed)
            _report_scaling(work, design, runs, rankings)
        return work.report()

    def _designs(self) -> list[_Design]:
        size = _SIZES[self.size]
        prompts = {task: ss.prompt_set(task, self.data, limit=self.limit or size.sentences) for task in SUMMARY_TASKS}
        pairs = self._training_pairs(prompts["priming"]["source"]) if "fine-tuned" in self.parts else None
        for task, data in (("translation", self.translation), ("story", self.stories)):
            if data is not None:
                prompts[task] = ss.prompt_set(task, data, limit=size.others[0])
        designs = [self._design(self.model_spec(model), prompts, pairs) for model in self.models or size.models]
        if len({job.key for each in designs for job in each.jobs}) < sum(len(each.jobs) for each in designs):
            raise ss.StepstoreError("Two models would get the same name in the store; study them in separate folders.")
        return designs

    def _training_pairs(self, studied: pd.Series) -> pd.DataFrame:
        """Return pairs from the sentences that are not studied. Each gets one of the three summary prompts, in turn."""
        tables = [ss.prompt_set(task, self.train or self.data) for task in SUMMARY_TASKS]
        mixed = pd.concat(table.iloc[turn :: len(SUMMARY_TASKS)] for turn, table in enumerate(tables)).sort_index()
        unseen = mixed[~mixed["source"].isin(studied)].iloc[: _SIZES[self.size].training_pairs]
        if unseen.empty:
            raise ss.StepstoreError("No sentence is left to fine-tune on; give others as `train=`, or lower `limit=`.")
        return unseen[["prompt", "reference"]]

    def _design(self, spec: ss.ModelSpec, prompts: dict[str, pd.DataFrame], pairs: pd.DataFrame | None) -> _Design:
        size, name = _SIZES[self.size], spec.default_name
        spec = replace(spec, quantize=spec.quantize or size.quantize)
        plain = ss.StudyModel(name, spec)
        training = ss.Training(learning_rate=size.learning_rate, seed=self.seed)
        tuned = None if pairs is None else ss.StudyModel(f"{name}-lora", spec, pairs=pairs, training=training)
        is_zero_shot = "zero-shot" in self.parts
        precisions = [
            ss.StudyModel(f"{name}-{bits or 'full'}", replace(spec, quantize=bits))
            for bits in (None, "8bit", "4bit")
            if is_zero_shot and self.precisions and bits != spec.quantize
        ]
        greedy = ss.Decoding(max_new_tokens=self.max_new_tokens, seed=self.seed)
        every_layer = ss.Recording(sites=("attn_out", "resid_mid", "mlp_out", "resid_post"), logits=5)
        three_layers = replace(every_layer, layers=[0, 1, -1])
        extractions = [ss.StudyJob(plain, task, prompts[task], greedy, every_layer) for task in SUMMARY_TASKS]
        extractions += [
            ss.StudyJob(tuned, task, prompts[task], greedy, three_layers) for task in SUMMARY_TASKS if tuned
        ]
        for model in precisions:
            extractions += [
                ss.StudyJob(model, task, prompts[task], greedy, three_layers) for task in size.quantized_tasks
            ]

        def scaling(model: ss.StudyModel, task: str, label: str = "greedy", decoding: ss.Decoding = greedy) -> _Scaling:
            is_main = (task, label) == ("priming", "greedy")
            count, top, factors = size.main if is_main else size.others
            n_random = is_main * self.random_sets
            # There is one baseline, and each factor is applied to the best and to the weakest units.
            n_runs = 1 + 2 * len(top) * len(factors) + n_random * min(2, len(factors))
            job = ss.StudyJob(model, f"{task}-{label}", prompts[task].head(count), decoding, runs=n_runs)
            return _Scaling(job, task, top, factors, n_random)

        scalings = [scaling(plain, task) for task in prompts if is_zero_shot and task not in SUMMARY_TASKS]
        for model in filter(None, (plain if is_zero_shot else None, tuned)):
            scalings += [scaling(model, task) for task in reversed(SUMMARY_TASKS)]
            scalings.append(scaling(model, "priming", "beam3", replace(greedy, beams=3)))
            scalings.append(scaling(model, "priming", "sampled", replace(greedy, top_k=10)))
        judging = plain
        if "story" in prompts and (judge := self.judge or size.judge):
            judging = ss.StudyModel("(judge)", self.model_spec(judge))
            ss.estimate(prompts["story"], model=judging.spec)  # This makes a wrong judge fail now, and not hours later.
        return _Design(plain, tuned, judging, extractions, scalings)


def _stacked(results: dict[str, xr.Dataset]) -> pd.DataFrame:
    tables = {key: ss.to_table(result).drop(columns="model", errors="ignore") for key, result in results.items()}
    return pd.concat(tables, names=["run"]).reset_index(level=0).reset_index(drop=True)


def _report_fine_tuning(
    work: ss.Workspace, plain: ss.StudyModel, tuned: ss.StudyModel, runs: dict[str, ss.Run]
) -> None:
    name = plain.name
    work.section(f"{name}: fine-tuning")
    tables = []
    for task in SUMMARY_TASKS:
        before, after = runs[f"{name}/{task}"], runs[f"{tuned.name}/{task}"]
        scores = ss.evaluate([before, after], baseline=before)
        tables.append(
            ss.to_table(scores.sel(metric=["words", "delta_cr", "rouge_l", "cut_off"])).drop(columns="factor")
        )
    work.table(f"{name}-fine-tuning", "Before and after fine-tuning, on held-out sentences.", pd.concat(tables))


def _report_probes(
    work: ss.Workspace, design: _Design, runs: dict[str, ss.Run], n_layers: int | None, **seeding: int
) -> None:
    name = design.plain.name
    work.section(f"{name}: probes")
    plain = [runs[f"{name}/{task}"] for task in SUMMARY_TASKS]
    last = plain[0].attrs["model"]["n_layers"] - 1
    spread = None if n_layers is None else sorted({1, *np.linspace(0, last, n_layers).round().astype(int).tolist()})

    # The device is no option of the result, so that a study can be resumed on another one.
    def probe(run: ss.Run, **options: Any) -> xr.Dataset:
        return ss.probe(run, device=design.plain.probe_device, **options)

    scores = {
        key: work.result(
            f"probes/{key}", probe, run, layers=spread if run in plain else None, **_AS_IN_THE_PAPER, **seeding
        )
        for key, run in runs.items()
    }
    grid = xr.concat([scores[f"{name}/{task}"].drop_dims(["prompt", "step"]) for task in SUMMARY_TASKS], "run")
    caption = "Figure 1: R² by layer, site and prompt, with standard errors over seeds."
    work.figure(f"{name}-probes", caption, ss.plot_probe(grid))
    table = _stacked(scores)
    ends = table[table["layer"].isin([0, 1, last])].pivot(index=["run", "layer"], columns="site", values="r2")
    caption = "Tables 2 and 3: R² of the first, second and last layer, by precision and after fine-tuning."
    work.table(f"{name}-probe-ends", caption, ends.reset_index())
    work.table(f"{name}-probes", "Every probe, with its standard error and baselines.", table)

    ridge = work.result(f"ridge/{name}", ss.probe, plain, steps="1:")
    caption = "A check beyond the paper: ridge probes of every layer, scored on sentences that they never saw."
    work.figure(f"{name}-ridge", caption, ss.plot_probe(ridge))
    work.table(f"{name}-ridge", "The numbers of that check.", ss.to_table(ridge))


def _report_units(
    work: ss.Workspace, design: _Design, runs: dict[str, ss.Run], **seeding: int
) -> dict[str, xr.Dataset]:
    name = design.plain.name
    work.section(f"{name}: single units")
    keys = [f"{model.name}/{task}" for model in (design.plain, design.tuned) if model for task in SUMMARY_TASKS]

    def rank(run: ss.Run, **options: Any) -> xr.Dataset:
        return ss.units(run, site="attn_out", layer=1, device=design.plain.probe_device, **options)

    rankings = {key: work.result(f"units/{key}", rank, runs[key], **_AS_IN_THE_PAPER, **seeding) for key in keys}
    table = _stacked(rankings).query("rank <= 5")
    table["top30_mean"] = [rankings[key]["top30_mean"].item() for key in table["run"]]
    work.table(f"{name}-units", "Table 4: the five best units of attn_out in layer 1, and the mean of 30.", table)

    # Units are compared by their number, also between the model and its fine-tuned form.
    tables = {key: ss.to_table(ranking) for key, ranking in rankings.items()}
    pairs = itertools.combinations(keys, 2)
    shared = [(a, b, *(ss.overlap(tables[a], tables[b], k) for k in (5, 10))) for a, b in pairs]
    table = pd.DataFrame(shared, columns=["run", "other", "top5", "top10"])
    work.table(f"{name}-overlap", "The fraction of their best units that two rankings have in common.", table)
    key = f"{name}/priming"
    work.figure(f"{name}-units", "The best units under the Priming prompt.", ss.plot_units(rankings[key], runs[key]))
    return rankings


def _report_scaling(
    work: ss.Workspace, design: _Design, runs: dict[str, ss.Run], rankings: dict[str, xr.Dataset]
) -> None:
    work.section(f"{design.plain.name}: scaling")

    def score(runs: list[ss.Run], judge: ss.StudyModel | None) -> xr.Dataset:
        return ss.evaluate(runs, baseline=runs[0], judge=work.model(judge) if judge else None)

    tables = []
    for each in design.scalings:
        job, label = each.job, each.job.key.replace("/", "-")
        # Translation and stories are edited at the units that were found on summaries.
        ranked_on = f"{job.model.name}/{each.task if each.task in SUMMARY_TASKS else 'priming'}"
        with_random = ss.scaling_conditions(job.name, rankings[ranked_on], each.factors, top=each.top)
        conditions = {name: edits for name, edits in with_random.items() if "_random" not in name}
        random = _random_conditions(each, rankings[ranked_on])
        swept = work.sweep(job, runs[ranked_on], conditions | random)
        written = [swept[name] for name in conditions]

        judge = design.judge if each.task == "story" else None
        scores = work.result(f"scaling/{job.key}", score, written, judge=judge)
        metrics = [*_METRICS.get(each.task, ["delta_cr", "rouge_l"]), "cut_off"]
        caption = f"{job.key}: scaling the best and the weakest units, with standard errors (Figures 2 to 7)."
        work.figure(label, caption, ss.plot_sweep(scores, metrics=metrics))
        tables.append(ss.to_table(scores.sel(metric=list(dict.fromkeys(["words", *metrics, "looping"])))))
        if job.name == "priming-greedy":
            work.table(f"{label}-cases", "Table 6: words [-dropped-] and {+added+} in single cases.", _cases(*written))
        if random:
            caption = "The change in words, and how many random sets of as many units change it as much, either way."
            work.table(f"{label}-controls", caption, _against_random_sets(each, swept))
    caption = "All sweeps, each run paired with the unedited one."
    work.table(f"{design.plain.name}-scaling", caption, pd.concat(tables))


def _random_conditions(scaling: _Scaling, ranking: xr.Dataset) -> dict[str, list[ss.Edit]]:
    sets = [ss.top_units(ranking, max(scaling.top), pick="random", seed=i) for i in range(scaling.random_sets)]
    return {
        f"{scaling.job.name}_set{number}_x{factor}": [ss.Scale(units, factor)]
        for number, units in enumerate(sets, 1)
        for factor in scaling.extremes
    }


def _against_random_sets(scaling: _Scaling, swept: dict[str, ss.Run]) -> pd.DataFrame:
    name, rows = scaling.job.name, []
    tables = {key: run.table() for key, run in swept.items()}
    words = pd.Series({key: table.get("answer_words", table["words"]).mean() for key, table in tables.items()})
    change = words - words[f"{name}_baseline"]
    for factor in scaling.extremes:
        key = f"{name}_top{max(scaling.top)}_x{factor}"
        top, random = change[key], change.filter(regex=f"_set[0-9]+_x{factor}$")
        cut_off = (tables[key]["finish_reason"] != "eos").mean()
        rows.append((factor, top, cut_off, len(random), *random.quantile([0, 0.5, 1]), sum(random.abs() >= abs(top))))
    columns = ["factor", "diff", "cut_off", "random_sets", "random_min", "random_median", "random_max", "as_large"]
    return pd.DataFrame(rows, columns=columns)


def _cases(baseline: ss.Run, *edited: ss.Run) -> pd.DataFrame:
    """Return a table that shows, for the first few prompts, how each edited text differs from the baseline's."""
    rows, tables = [], {run.name: run.table() for run in edited}
    for prompt, case in enumerate(baseline.table().head(_CASES).to_dict("records")):
        rows += [(prompt, name, len(case[name].split()), case[name]) for name in ("source", "reference", "completion")]
        for name, table in tables.items():
            text = table["completion"][prompt]
            rows.append((prompt, name, len(text.split()), ss.word_diff(case["completion"], text)))
    return pd.DataFrame(rows, columns=["prompt", "text_of", "length", "text"])
