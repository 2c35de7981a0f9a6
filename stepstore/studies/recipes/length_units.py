"""Moon et al.'s study of length representations: what it generates at each size, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

import stepstore as ss
from stepstore.errors import require_positive
from stepstore.extraction.options import Compute, name_in_store
from stepstore.store.folders.locations import Location
from stepstore.studies.jobs import Job, Subject, cost_of
from stepstore.studies.recipes import length_units_steps as steps
from stepstore.studies.recipes.length_units_steps import SUMMARY_TASKS, Design, Scaling
from stepstore.studies.study import Study
from stepstore.studies.workspace import Workspace


@dataclass(frozen=True)
class _Size:
    sentences: int
    training_pairs: int | None
    main: tuple[int, Sequence[int], Sequence[int]]
    """Of the greedy sweep of the Priming prompt: how many prompts, which k, and which factors."""
    others: tuple[int, Sequence[int], Sequence[int]]
    probed_layers: int | None
    """How many evenly spaced layers get MLP probes, besides the second. None for all."""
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
class LengthUnitsStudy(Study):
    """Find where models keep count of their steps, and scale those units, before and after fine-tuning."""

    data: Location
    """Sentence pairs, as for `prompt_set`. The first ones are studied."""
    models: Sequence[Location | ss.ModelSpec] = ()
    """By default SmolLM2-135M-Instruct, or at the paper's size five of its models."""
    train: Location | None = None
    """Pairs to fine-tune on; by default the rest of `data`. Studied sentences are left out."""
    translation: Location | None = None
    stories: Location | None = None
    judge: Location | ss.ModelSpec | None = None
    """Gives the stories' perplexity. By default the studied model, or at the paper's size Qwen 2.5 7B."""
    limit: int | None = None
    """The most sentences to study, in place of the size's."""
    precisions: bool = True
    """Probe the two other precisions too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(limit=self.limit)
        if isinstance(self.models, str | Path | ss.ModelSpec):
            object.__setattr__(self, "models", [self.models])

    def cost(self) -> pd.DataFrame:
        return cost_of(job for design in self._designs() for job in design.jobs)

    def run(self, out: Location, *, compute: Compute = Compute()) -> Path:
        designs, size = self._designs(), _SIZES[self.size]
        work = Workspace(out, "Length units", self.size, (job for each in designs for job in each.jobs), compute)
        for design in designs:
            runs = {job.key: work.extract(job) for job in design.extractions}
            steps.fine_tuning(work, design, runs)
            steps.probes(work, design, runs, size.probed_layers, seeds=size.seeds, seed=self.seed)
            rankings = steps.units(work, design, runs, seeds=size.unit_seeds, seed=self.seed)
            steps.scaling(work, design, runs, rankings)
        return work.report()

    def _designs(self) -> list[Design]:
        size = _SIZES[self.size]
        prompts = {task: ss.prompt_set(task, self.data, limit=self.limit or size.sentences) for task in SUMMARY_TASKS}
        pairs = self._training_pairs(prompts["priming"]["source"])
        for task, data in (("translation", self.translation), ("story", self.stories)):
            if data is not None:
                prompts[task] = ss.prompt_set(task, data, limit=size.others[0])
        designs = [self._design(self._spec(model), prompts, pairs) for model in self.models or size.models]
        if len({job.key for each in designs for job in each.jobs}) < sum(len(each.jobs) for each in designs):
            raise ss.StepstoreError("Two models would get the same name in the store; study them in separate folders.")
        return designs

    def _training_pairs(self, studied: pd.Series) -> pd.DataFrame:
        """Each sentence once, in the three prompts by turns."""
        tables = [ss.prompt_set(task, self.train or self.data) for task in SUMMARY_TASKS]
        mixed = pd.concat(table.iloc[turn :: len(SUMMARY_TASKS)] for turn, table in enumerate(tables)).sort_index()
        unseen = mixed[~mixed["source"].isin(studied)].iloc[: _SIZES[self.size].training_pairs]
        if unseen.empty:
            raise ss.StepstoreError("No sentence is left to fine-tune on; give others as --train, or lower --limit.")
        return unseen[["prompt", "reference"]]

    def _design(self, spec: ss.ModelSpec, prompts: dict[str, pd.DataFrame], pairs: pd.DataFrame) -> Design:
        size, name = _SIZES[self.size], name_in_store(spec.id)
        spec = replace(spec, quantize=spec.quantize or size.quantize)
        plain = Subject(name, spec)
        tuned = Subject(
            f"{name}-lora", spec, pairs=pairs, training=ss.Training(learning_rate=size.learning_rate, seed=self.seed)
        )
        precisions = [
            Subject(f"{name}-{bits or 'full'}", replace(spec, quantize=bits))
            for bits in (None, "8bit", "4bit")
            if self.precisions and bits != spec.quantize
        ]
        greedy = ss.Decoding(max_new_tokens=self.max_new_tokens, seed=self.seed)
        every_layer = ss.Recording(sites=("attn_out", "resid_mid", "mlp_out", "resid_post"), logits=5)
        three_layers = replace(every_layer, layers=[0, 1, -1])
        extractions = [Job(plain, task, prompts[task], greedy, every_layer) for task in SUMMARY_TASKS]
        extractions += [Job(tuned, task, prompts[task], greedy, three_layers) for task in SUMMARY_TASKS]
        for subject in precisions:
            extractions += [Job(subject, task, prompts[task], greedy, three_layers) for task in size.quantized_tasks]

        def scaling(subject: Subject, task: str, label: str = "greedy", decoding: ss.Decoding = greedy) -> Scaling:
            count, top, factors = size.main if (task, label) == ("priming", "greedy") else size.others
            n_runs = 1 + 2 * len(top) * len(factors)  # the best and the weakest units
            job = Job(subject, f"{task}-{label}", prompts[task].head(count), decoding, runs=n_runs)
            return Scaling(job, task, top, factors)

        scalings = [scaling(plain, task) for task in prompts if task not in SUMMARY_TASKS]
        for subject in (plain, tuned):
            scalings += [scaling(subject, task) for task in reversed(SUMMARY_TASKS)]
            scalings.append(scaling(subject, "priming", "beam3", replace(greedy, beams=3)))
            scalings.append(scaling(subject, "priming", "sampled", replace(greedy, top_k=10)))
        judging = plain
        if "story" in prompts and (judge := self.judge or size.judge):
            judging = Subject("(judge)", self._spec(judge))
            ss.estimate(prompts["story"], model=judging.spec)  # a wrong judge should not wait for hours to fail
        return Design(plain, tuned, judging, extractions, scalings)
