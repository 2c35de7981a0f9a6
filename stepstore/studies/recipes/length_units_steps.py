"""The analyses of Moon et al.'s study, for one model: each makes a section of the report."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

import stepstore as ss
from stepstore.studies.jobs import Job, Subject
from stepstore.studies.workspace import Workspace

SUMMARY_TASKS = ("no-constraint", "length", "priming")
_METRICS = {"translation": ["delta_cr", "bleu"], "story": ["words", "perplexity"]}
_CASES = 3
_PAPERS_WAY = {"kind": "mlp", "split": "row", "steps": "1:"}


@dataclass(frozen=True)
class Scaling:
    job: Job
    task: str
    top: Sequence[int]
    factors: Sequence[int]


@dataclass(frozen=True)
class Design:
    """All that is generated for one model."""

    plain: Subject
    tuned: Subject
    judge: Subject
    extractions: list[Job]
    scalings: list[Scaling]

    @property
    def jobs(self) -> list[Job]:
        return [*self.extractions, *(scaling.job for scaling in self.scalings)]


def _stacked(results: dict[str, xr.Dataset]) -> pd.DataFrame:
    tables = {key: ss.to_table(result).drop(columns="model", errors="ignore") for key, result in results.items()}
    return pd.concat(tables, names=["run"]).reset_index(level=0).reset_index(drop=True)


def fine_tuning(work: Workspace, design: Design, runs: dict[str, ss.Run]) -> None:
    name = design.plain.name
    work.section(f"{name}: fine-tuning")
    tables = []
    for task in SUMMARY_TASKS:
        before, after = runs[f"{name}/{task}"], runs[f"{design.tuned.name}/{task}"]
        scores = ss.evaluate([before, after], baseline=before)
        tables.append(ss.to_table(scores.sel(metric=["words", "delta_cr", "rouge_l"])).drop(columns="factor"))
    work.table(f"{name}-fine-tuning", "Before and after fine-tuning, on held-out sentences.", pd.concat(tables))


def probes(work: Workspace, design: Design, runs: dict[str, ss.Run], n_layers: int | None, **seeding: int) -> None:
    name = design.plain.name
    work.section(f"{name}: probes")
    plain = [runs[f"{name}/{task}"] for task in SUMMARY_TASKS]
    last = plain[0].attrs["model"]["n_layers"] - 1
    spread = None if n_layers is None else sorted({1, *np.linspace(0, last, n_layers).round().astype(int).tolist()})
    probe = partial(ss.probe, device=design.plain.device)
    scores = {
        key: work.result(f"probes/{key}", probe, run, layers=spread if run in plain else None, **_PAPERS_WAY, **seeding)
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


def units(work: Workspace, design: Design, runs: dict[str, ss.Run], **seeding: int) -> dict[str, xr.Dataset]:
    name = design.plain.name
    work.section(f"{name}: single units")
    keys = [f"{subject.name}/{task}" for subject in (design.plain, design.tuned) for task in SUMMARY_TASKS]
    rank = partial(ss.units, site="attn_out", layer=1, device=design.plain.device)
    rankings = {key: work.result(f"units/{key}", rank, runs[key], **_PAPERS_WAY, **seeding) for key in keys}
    table = _stacked(rankings).query("rank <= 5")
    table["top30_mean"] = [rankings[key]["top30_mean"].item() for key in table["run"]]
    work.table(f"{name}-units", "Table 4: the five best units of attn_out in layer 1, and the mean of 30.", table)

    # Units are compared by their number, also between the model and its fine-tuned form.
    tables = {key: ss.to_table(ranking) for key, ranking in rankings.items()}
    pairs = itertools.combinations(keys, 2)
    shared = [(a, b, *(ss.overlap(tables[a], tables[b], k) for k in (5, 10))) for a, b in pairs]
    table = pd.DataFrame(shared, columns=["run", "other", "top5", "top10"])
    work.table(f"{name}-overlap", "The share of their best units that two rankings have in common.", table)
    key = f"{name}/priming"
    work.figure(f"{name}-units", "The best units under the Priming prompt.", ss.plot_units(rankings[key], runs[key]))
    return rankings


def scaling(work: Workspace, design: Design, runs: dict[str, ss.Run], rankings: dict[str, xr.Dataset]) -> None:
    work.section(f"{design.plain.name}: scaling")
    tables = []
    for each in design.scalings:
        job, label = each.job, each.job.key.replace("/", "-")
        # Translation and stories take over the units that summaries named.
        ranked_on = f"{job.subject.name}/{each.task if each.task in SUMMARY_TASKS else 'priming'}"
        with_random = ss.scaling_conditions(job.name, rankings[ranked_on], each.factors, top=each.top)
        conditions = {name: edits for name, edits in with_random.items() if "_random" not in name}
        written = list(work.sweep(job, runs[ranked_on], conditions).values())

        judge = design.judge if each.task == "story" else None
        scores = work.result(f"scaling/{job.key}", partial(_scores, work), written, judge=judge)
        metrics = [*_METRICS.get(each.task, ["delta_cr", "rouge_l"]), "cut_off"]
        caption = f"{job.key}: scaling the best and the weakest units, with standard errors (Figures 2 to 7)."
        work.figure(label, caption, ss.plot_sweep(scores, metrics=metrics))
        tables.append(ss.to_table(scores.sel(metric=list(dict.fromkeys(["words", *metrics, "looping"])))))
        if job.name == "priming-greedy":
            work.table(f"{label}-cases", "Table 6: words [-dropped-] and {+added+} in single cases.", _cases(*written))
    caption = "All sweeps, each run paired with the unedited one."
    work.table(f"{design.plain.name}-scaling", caption, pd.concat(tables))


def _scores(work: Workspace, runs: list[ss.Run], judge: Subject | None) -> xr.Dataset:
    return ss.evaluate(runs, baseline=runs[0], judge=work.model(judge) if judge else None)


def _cases(baseline: ss.Run, *edited: ss.Run) -> pd.DataFrame:
    rows, tables = [], {run.name: run.table() for run in edited}
    for prompt, case in enumerate(baseline.table().head(_CASES).to_dict("records")):
        rows += [(prompt, name, len(case[name].split()), case[name]) for name in ("source", "reference", "completion")]
        for name, table in tables.items():
            text = table["completion"][prompt]
            rows.append((prompt, name, len(text.split()), ss.word_diff(case["completion"], text)))
    return pd.DataFrame(rows, columns=["prompt", "text_of", "length", "text"])
