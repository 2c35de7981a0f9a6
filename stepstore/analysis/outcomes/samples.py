"""The texts of a run of effects as samples: each one's outcome, and its effects summed over the edited steps."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from stepstore.analysis.attribution.metric import METRIC_NAMES
from stepstore.analysis.common.bootstrap import unit_sums
from stepstore.analysis.common.evidence import Evidence, find_pairs, numbered
from stepstore.analysis.text.own_metrics import own_metric
from stepstore.errors import StepstoreError
from stepstore.reducing.loop import feed
from stepstore.reducing.tasks import lazy_array, once
from stepstore.reducing.totals import Totals
from stepstore.selection.columns import BUILT_IN_PREFIX
from stepstore.selection.endings import note_lengths
from stepstore.selection.rows import Selection
from stepstore.selection.selecting import require_rows, select
from stepstore.selection.steps import Steps, parse_steps
from stepstore.selection.text_spans import steps_to_measure, texts_at
from stepstore.selection.values import as_cells, as_quantities
from stepstore.store.format.sites import Site
from stepstore.store.reading.overview import open_parent
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource
from stepstore.store.reading.tiling import Tiling

Outcome = str | Callable[..., Any]
"""A column of numbers or of true and false, or a function of a text as `evaluate` takes it."""
_TASK_ROWS = 1 << 16


@dataclass(frozen=True)
class Samples:
    """Sampled texts that have an outcome, and others to be compared with."""

    run: RunReader
    name: str
    """What the outcome is called."""
    outcome: np.ndarray
    groups: np.ndarray
    """For each text, which group it is compared with: the texts of its prompt, or else all that are alone in theirs."""
    units: np.ndarray
    """For each text, its unit of evidence."""
    edited: Selection

    @classmethod
    def of(cls, run: RunReader, target: Outcome, steps: Steps) -> "Samples":
        _require_sampler(run)
        if not (choice := parse_steps(steps)).is_range:
            raise StepstoreError(f"An edit cannot find the steps {choice} while it generates; give a range of steps.")
        name, outcome = _outcome(run, target)
        known = np.flatnonzero(~np.isnan(outcome))
        prompts = Evidence(run.table).prompts[known]
        groups = numbered(np.where(np.bincount(prompts)[prompts] > 1, prompts, -1))
        has_others = np.bincount(groups)[groups] > 1
        kept, groups = known[has_others], numbered(groups[has_others])
        varies_within_a_group = (pd.Series(outcome[kept]).groupby(groups).nunique() > 1).any()
        if not varies_within_a_group:
            raise StepstoreError(
                f"No two texts of one prompt of {run} differ in {name!r}, so nothing shows what changes it; give an "
                "outcome of the texts, or sample more with `repeats=`."
            )
        run = run.narrowed(run.table.prompts[kept])
        edited, evidence = select(run.table, steps), Evidence(run.table)
        require_rows(run, edited, steps)
        if (earliest := edited.span.start) < -run.sources.depth():
            raise StepstoreError(
                f"{run} has no effects at step {earliest}; call backward with `prompt_steps='all'`, or choose later "
                "`steps=`."
            )
        evidence.note_single_prompts([np.arange(len(kept))])
        return cls(run, name, outcome[kept], groups, evidence.units(), edited)

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Subtract each group's mean from (text, ...) values, so that the mean of a product is a covariance."""
        sums, sizes = unit_sums(values, self.groups)
        deviations = values - (sums.T / sizes).T[self.groups]
        return np.asarray((deviations.T * np.sqrt(sizes / (sizes - 1))[self.groups]).T)

    def summed(self, site: Site, layers: Sequence[int]) -> da.Array:
        """Return a site's sum over each text's edited steps, by (text, layer, unit). Absent heads are NaN."""
        sources, edited = self.run.sources, self.edited
        shared = once([sources.of_site(site, layer) for layer in layers])
        width = site.array_width(self.run.model, layers)
        # A task takes whole blocks, so that no chunk is read twice.
        blocks = edited.prompts // sources.tiling.tile.prompts
        first_of_block = np.searchsorted(blocks, blocks)
        tasks = np.cumsum(edited.stops - edited.starts)[first_of_block] // _TASK_ROWS
        cuts = [*np.unique(tasks, return_index=True)[1].tolist(), len(blocks)]
        chunks = []
        for first, stop in itertools.pairwise(cuts):
            own, shape = edited[first:stop], (stop - first, len(layers), width)
            chunks.append(lazy_array(_sums, shared, once((own, sources.tiling)), shape, shape=shape, dtype=np.float32))
        return da.concatenate(chunks)


def _sums(sources: Sequence[RowSource], part: tuple[Selection, Tiling], shape: tuple[int, ...]) -> np.ndarray:
    edited, tiling = part
    rows, out = tiling.ordered(edited.rows()), np.full(shape, np.nan, np.float32)
    totals = [Totals("sum", np.searchsorted(edited.prompts, rows.prompt), shape[0], each.width) for each in sources]
    feed(totals, sources, rows)
    for column, (total, source) in enumerate(zip(totals, sources, strict=True)):
        out[:, column, : source.width] = total.finish()
    return out


def _require_sampler(run: RunReader) -> None:
    if not run.table.was_sampled:
        raise StepstoreError(
            f"The texts of {run} were not sampled, so they do not show what else the model could write; extract with "
            "a `Decoding.temperature` and `repeats=16`, and call backward on that run."
        )
    gradient = run.settings.gradient
    if gradient is None:
        raise StepstoreError(f"{run} holds no effects; give the run that backward makes of it.")
    if (gradient["metric"], gradient["at"]) != (METRIC_NAMES["sampler"], "0:"):
        raise StepstoreError(
            f"The effects of {run} are not on whole texts under their sampler; call backward without `metric=`, `at=` "
            "and tokens."
        )


def _outcome(run: RunReader, target: Outcome) -> tuple[str, np.ndarray]:
    """Return the outcome's name, and its value for each text. That is NaN where there is none."""
    if callable(target):
        name = getattr(target, "__name__", type(target).__name__).replace("<lambda>", "the outcome")
        return name, own_metric(run.table, texts_at(run.table, steps_to_measure(run.table, None)), name, target)
    if not isinstance(target, str):
        raise StepstoreError(f"`target=` is a {type(target).__name__}; add the values with label, and give their name.")
    parents = [open_parent(RunReader(group)) for group in run.groups]
    later = _later_label(run, parents, target)
    if later is None:
        column = run.table.find(target, also=[name for each in parents if each for name in each.table.labels])
        cells = column.read(run.table.read)
        if not column.is_users:
            note_lengths(run.table, BUILT_IN_PREFIX + column.name)
    elif run.table.own_column(target) and not np.array_equal(as_cells(run.table.column(target)), as_cells(later)):
        raise StepstoreError(
            f"The label {target!r} differs between {run} and the run whose texts it has; label both alike with "
            "`replace=True`."
        )
    else:
        cells = later
    return target, as_quantities(cells, target)


def _later_label(run: RunReader, parents: Sequence[RunReader | None], name: str) -> np.ndarray | None:
    """Read a label from the runs that the effects were made of, since it may have been added there afterwards."""
    parts = []
    for effects, parent in zip(map(RunReader, run.groups), parents, strict=True):
        label = parent and parent.table.own_column(name)
        if not (parent and label and label.name in parent.table.labels):
            return None
        if (pairs := find_pairs(effects.table, parent.table)) is None:
            return None
        own, theirs = pairs
        if not np.array_equal(effects.table.read("completion"), parent.table.read("completion")[theirs]):
            return None
        parts.append(pd.Series(parent.table.column(name)[theirs], effects.table.prompts[own]))
    origins, prompts = run.origins, run.table.prompts
    joined = pd.concat(parts, keys=range(len(parts)))
    return joined.loc[list(zip(origins.part[prompts], origins.number[prompts], strict=True))].to_numpy()
