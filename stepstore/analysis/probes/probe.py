"""Probing every site and layer, beside baselines that see no activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import Runs, analysed, is_one_run, labelled, readers_of
from stepstore.analysis.common.first_position import note_pooled_first_position
from stepstore.analysis.common.step_grid import StepGrid, fill_of
from stepstore.analysis.probes.base import ProbeOptions
from stepstore.analysis.probes.baselines import Columns
from stepstore.analysis.probes.grading import Grader
from stepstore.analysis.probes.kinds import as_kind, note_idle_options
from stepstore.analysis.probes.places import pick_places, pick_sites, telling_place
from stepstore.analysis.probes.samples import (
    DEFAULT_TARGET,
    Sample,
    require_comparable_lengths,
    target_labels,
)
from stepstore.analysis.probes.splits import training_hashes
from stepstore.analysis.probes.transfer import Transfer, like_sources
from stepstore.messages.notes import warn
from stepstore.reducing.pooling import Pooling
from stepstore.selection.columns import BUILT_IN_PREFIX, PromptTable
from stepstore.selection.ragged import Ragged
from stepstore.selection.rows import Selection
from stepstore.selection.steps import Steps
from stepstore.selection.values import as_list
from stepstore.store.format.sites import ATTN_OUT, MLP_OUT, RESID_MID, RESID_POST, Site
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource

_PAPER_SITES = (ATTN_OUT, RESID_MID, MLP_OUT, RESID_POST)
_POSITION = f"{BUILT_IN_PREFIX}position"


def probe(
    runs: Runs,
    *,
    target: str = DEFAULT_TARGET,
    kind: Any = "ridge",
    sites: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    split: str = "prompt",
    holdout: float | None = None,
    folds: int | None = None,
    steps: Steps | None = None,
    pool: str | None = None,
    pool_by: str | None = None,
    baseline: str | Sequence[str] = (),
    transfer: RunLike | None = None,
    max_rows: int | None = None,
    alpha: float | None = None,
    seeds: int = 5,
    seed: int = 0,
    device: str = "cpu",
    allow_trained: bool = False,
    allow_cut_off: bool = False,
) -> xr.Dataset:
    """Predict a target from the activations of each site and layer, and score that on held-out rows, lazily.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        target: A column of the prompts, or of the steps: a label, the number `step`, the steps `remaining`, the
            `words_so_far`, the absolute `position`, `role`, `turn` or `sentence`. The default is the step. If your own
            column has one of these names, write `run_step` for the one and `col_step` for the other.
        kind: `ridge` or `mlp` for a number, `logistic` or `mass-mean` for classes, or any scikit-learn estimator.
        sites: The sites to probe. The default is those of `attn_out`, `resid_mid`, `mlp_out` and `resid_post` that were
            recorded. If none of them was, it is all recorded sites.
        layers: The layers to probe. The default is all that were recorded.
        split: `prompt` keeps all steps and repeats of a prompt on the same side. A column also keeps together the
            prompts that have the same value in it. `row` splits single steps at random, as Moon et al. do.
        holdout: The fraction that is held out. The default is 0.1 for `mlp`, as in the paper, and otherwise 0.2.
        folds: Cross-validate over this many folds, in place of one split. Every row is then scored.
        steps: The steps to use, by default `"0:"`. Give a range such as `"2:5"` or `"-5:"`, in which negative steps are
            recorded prompt positions; `all`; `prompt`; the `reasoning` or the `answer`; or `"@COLUMN"` for the last
            token of that column's text in the prompt. `all-but-first` and `prompt-but-first` leave out each prompt's
            first position, whose activations can dwarf all others. `last` is each text's last step. A condition such
            as `"position>=3"` chooses among all recorded steps. A list holds single steps, or a range with conditions
            and `last`. A table with the columns `prompt` and `step` names any rows.
        pool: Make one row of each prompt's steps: the `last`, or each unit's `mean` or `max`.
        pool_by: Make one row for each value of this column of steps in each prompt, such as `turn`, `sentence` or a
            label that numbers spans. Steps without a value are left out. `pool` is then `mean` by default, and for
            `turn` and `role` the default steps are `all`.
        baseline: Columns or other targets. A probe on those alone is scored too.
        transfer: Another run, on which each probe is scored too. Prompts that the probes learnt from are left out.
        max_rows: Use only a random sample of this many rows.
        alpha: The ridge penalty, for standardised inputs. By default it is chosen on the training rows.
        seeds: How many MLPs are trained for each site and layer.
        seed: The seed of the split and of the training.
        device: Where MLPs are trained, such as `cuda`.
        allow_trained: Keep those prompts in `transfer`.
        allow_cut_off: If the target is a length, accept runs under different limits.

    Returns:
        `r2` by (site, layer). For classes, `accuracy`, `balanced_accuracy` and `auroc` take its place. Each comes with
        these, where they apply:

        - `r2_shuffled` for shuffled labels, and `r2_transfer` on the other run.
        - `r2_position` and `r2_baseline` for the probes without activations, and their `_transfer`.
        - For a label of steps, `r2_token` from the token that each step reads, and nothing else.
        - For ridge, `r2_position_token` from position and the current token, and what a layer adds to that, `r2_gain`.

        Every score has a 95% interval over prompts, such as from `r2_low` to `r2_high`. Ridge adds its `alpha`, and the
        MLP its standard error over seeds, `r2_se`. The coordinates `held_out` and, with folds, `fold` show the split by
        (prompt, step). The attribute `sampled_from` says if only some rows were used. If the target is a length,
        `n_cut_off` counts the texts that did not end by themselves, which `remaining` leaves out.

    Examples:
        >>> scores = ss.probe(run, sites=["attn_out", "mlp_out"], layers=[0, 1]).compute()
        >>> dict(scores["r2"].sizes)
        {'site': 2, 'layer': 2}
    """
    named_kind = as_kind(kind, ProbeOptions(alpha=alpha, seeds=seeds, device=device))
    note_idle_options(named_kind.name, alpha=alpha is not None, seeds=seeds != 5, device=device != "cpu")
    columns, other = as_list(baseline or ()), None if transfer is None else reader_of(transfer)
    opened = readers_of(runs)
    if not allow_cut_off:
        require_comparable_lengths([run.table for run in (*opened, other) if run], target)

    def analyse(run: RunReader) -> xr.Dataset:
        by_step = [] if pool or pool_by else run.sources.step_sites  # One probing cannot mix steps and pooled rows.
        recorded = by_step or run.sources.sites or list(run.sources.derived.values())
        named = pick_sites(run.sources, default_sites(recorded) if sites is None else sites)
        places = pick_places(run.sources, named, layers)
        pooling = Pooling.of(run, steps, pool, pool_by, about=[target], sites=named)
        probed = [pooling.over(run.sources.of_site(*place)) for place in places]
        width = max(source.width for source in probed)
        chosen_kind = named_kind.for_width(width, folds)
        if named_kind.takes_control and not chosen_kind.takes_control:
            warn(f"At {width:,} units, ridge holds the rows in memory, and leaves out r2_gain.")
        sample = chosen_kind.sample(
            run.table, pooling, target, probed, holdout, split=split, folds=folds, max_rows=max_rows, seed=seed
        )
        note_pooled_first_position(run.table, run.sources.of_site(*telling_place(places)), pooling)
        baselines = [Columns.of(run.table, sample.rows, names) for names in ([_POSITION], columns) if names]
        sources = [*probed, *baselines]
        elsewhere, twins = None, list[RowSource]()
        if other is not None:
            trained_on = [] if allow_trained else training_hashes(run.table, sample.rows, sample.fold)
            theirs = Pooling.of(other, pooling.steps if pooling.how else steps, pooling.how, pooling.by, about=[target])
            elsewhere = Transfer.to(other.table, theirs, target, sample.classes, trained_on, seed)
            twins = [theirs.over(source) for source in like_sources(other, places, like=run)]
            twins += [Columns.of(other.table, elsewhere.rows, each.names, like=each) for each in baselines]
        grader = Grader(chosen_kind, run, sample, split, elsewhere)
        result = grader.lazy_scores(places, sources, twins)
        if run.table.step_label(target):
            result = result.assign(grader.lazy_token_scores(pooling))
        options: dict[str, Any] = {"kind": chosen_kind.name, **target_labels(run.table, target), "split": split}
        options |= pooling.labels
        given: dict[str, Any] = {"folds": folds, "baseline": ", ".join(columns), "transfer": other and other.full_name}
        given = options | {name: value for name, value in given.items() if value} | sample.size_labels
        return labelled(result.assign_coords(_split_by_step(run.table, sample)), run, "probe", **given)

    return analysed(opened, analyse, alone=is_one_run(runs))


def default_sites(recorded: Sequence[Site]) -> list[str]:
    of_the_paper = [site for site in _PAPER_SITES if site in recorded]
    return [site.name for site in of_the_paper or recorded or _PAPER_SITES]


def _split_by_step(run: PromptTable, sample: Sample) -> dict[str, Any]:
    """Show the split in (prompt, step) arrays, which begin at step 0 or at the first row."""
    starts = np.minimum(Selection.of_rows(run.prompts, sample.rows).starts, 0)
    grid = StepGrid(Selection(run.prompts, starts, run.n_steps), range(starts.min(), run.n_steps.max()))
    shown = {"held_out": sample.held_out}
    if sample.n_folds > 1:
        shown["fold"] = sample.fold.astype(np.int32)
    coords = grid.coords
    for name, values in shown.items():
        marks = Ragged.empty(starts, run.n_steps, values.dtype)
        marks.values[:] = fill_of(values.dtype)
        marks.values[marks.places(np.searchsorted(run.prompts, sample.rows.prompt), sample.rows.step)] = values
        coords[name] = grid.padded(marks)
    return coords
