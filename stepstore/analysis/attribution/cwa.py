"""Cumulative weighted attribution (CWA): DLA with a sign that says whether each step keeps to a target length."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.attributed import Attributed, Attribution, open_attribution
from stepstore.analysis.attribution.category_means import Categorised, category_means, compared
from stepstore.analysis.common.comparing import combined, is_one_run, listed
from stepstore.analysis.common.step_bounds import by_length
from stepstore.analysis.common.step_grid import GRID
from stepstore.analysis.results.table_forms import COMPONENTS
from stepstore.analysis.text.categories import CategoryGrid, categories_of
from stepstore.analysis.text.cut_off import note_all_cut_off, require_same_limits, require_targets_reached
from stepstore.analysis.text.lengths import SIGN_RULES, SignRule, lengths_within
from stepstore.arguments.checks import require_choice, require_positive, require_seed
from stepstore.arguments.choices import LENGTH_UNITS
from stepstore.errors import StepstoreError
from stepstore.selection.ragged import Ragged
from stepstore.selection.steps import Steps
from stepstore.selection.text_spans import steps_to_measure, text_bounds
from stepstore.selection.values import as_list, as_numbers


def cwa(
    runs: Attributed | Sequence[Attributed],
    *,
    target: str,
    by: str | Sequence[str] | None = None,
    heads: bool = False,
    norm: str | None = None,
    sign: str | SignRule = "prose",
    unit: str = "words",
    baseline: Attributed | None = None,
    where: str | Sequence[str] = (),
    steps: Steps | None = None,
    allow_cut_off: bool = False,
    resamples: int = 1000,
    seed: int = 0,
) -> xr.Dataset:
    """Measure how much each component helps a text keep to its target length, lazily.

    A step within the target has the sign +1, and a step past it -1. A component's CWA is the mean over a generation's
    steps of that sign times its DLA.

    Args:
        runs: A run, a result of `dla`, or the path of either. A list adds the dimensions `model` and `run`.
        target: The column that holds each prompt's requested length.
        by: Average over the prompts that have the same values in these columns. `[]` averages over all prompts.
            They become dimensions as in `length_error`.
        heads: Split `attn` by head.
        norm: As for `dla`. The default is `final`, or what a given attribution used.
        sign: `prose` counts an early end token as a failure, and `equation` does not. You can also give a function that
            takes the length after each step, the target, and whether the text ended, and returns the signs.
        unit: What length is counted in: `words`, `characters` or `tokens`.
        baseline: A run or attribution whose means are subtracted, such as a base model's from a tuned model's.
        where: Conditions on the prompts, as for `Run.where`.
        steps: Use the `answer`, the `reasoning` or `all` of each text, or a range of steps. Length counts from there.
            The default is the answer.
        allow_cut_off: Accept texts that were cut off before they passed their target, and runs under different limits.
        resamples: How many resamples the bootstrap draws.
        seed: The seed of the bootstrap.

    Returns:
        `attn` and `mlp` by (prompt, layer), and the other components of `dla`. With `by` or `baseline`, the `by`
        columns replace `prompt`, and each component has a 95% interval such as `attn_low` to `attn_high`. The
        coordinate `cut_off` marks the texts that did not end by themselves, or is their fraction of `count`.

    Examples:
        >>> ss.cwa(run, target="n", allow_cut_off=True)["mlp"].dims
        ('prompt', 'layer')
        >>> ss.cwa(run, target="n", by="n", heads=True, allow_cut_off=True)["attn_high"].dims
        ('n', 'layer', 'head')
    """
    require_choice("unit of length", unit, LENGTH_UNITS)
    require_positive(resamples=resamples)
    require_seed(seed)
    if isinstance(sign, str):
        require_choice("sign rule", sign, SIGN_RULES)
    rule = SIGN_RULES[sign] if isinstance(sign, str) else sign

    by_names = as_list(by or ())
    weigh = partial(_weigh, target=target, rule=rule, unit=unit, allow_cut_off=allow_cut_off)
    sources = listed(runs) if baseline is None else [*listed(runs), baseline]
    everything = [open_attribution(source, heads=heads, norm=norm, where=where) for source in sources]
    opened = everything if baseline is None else everything[:-1]
    _require_same_options(everything)
    if not allow_cut_off:
        require_same_limits([each if each.run is None else each.run for each in everything])

    def by_category(attribution: Attribution) -> Categorised:
        measured = steps_to_measure(attribution, steps)
        has_steps = np.less(*text_bounds(attribution, measured))  # A prompt without steps has no CWA.
        return Categorised(attribution, weigh(attribution, measured), categories_of(attribution, by_names, has_steps))

    if by is None and baseline is None:
        results = [weigh(each, steps_to_measure(each, steps)) for each in opened]
        result = combined(results, opened, alone=is_one_run(runs))
    else:
        subtracted = None if baseline is None else by_category(everything[-1])
        comparisons = [compared(by_category(each), subtracted, by_names) for each in opened]
        grid = CategoryGrid(by_names, (category for sides in comparisons for category in sides[0].members))
        results = [category_means(sides, grid, resamples, seed) for sides in comparisons]
        result = grid.with_columns(combined(results, opened, alone=is_one_run(runs)))
    note_all_cut_off(everything)
    return result.assign_attrs(analysis="cwa", target=target, unit=unit, sign=getattr(sign, "__name__", str(sign)))


def _require_same_options(attributions: Sequence[Attribution]) -> None:
    for name in ("norm", "of_token", "minus"):
        if len({each.values.attrs[name] for each in attributions}) > 1:
            raise StepstoreError(
                f"The attributions differ in {name.removeprefix('of_')}; make them with the same options."
            )


def _weigh(
    attribution: Attribution, steps: Steps | None, target: str, rule: SignRule, unit: str, allow_cut_off: bool
) -> xr.Dataset:
    """Return each prompt's CWA: the mean over its steps of each component's DLA times the step's sign."""
    values, targets = attribution.values, as_numbers(attribution.column(target), target)
    n_steps = attribution.n_steps
    weights = Ragged(np.full(n_steps.sum(), np.nan, np.float32), n_steps)
    errors = -targets.astype(float)
    for place, (span, lengths, ended) in enumerate(lengths_within(attribution, unit, steps)):
        if len(lengths):
            weights[place][span] = rule(lengths, targets[place], ended) / len(lengths)
            errors[place] += lengths.max()
    if not allow_cut_off:
        require_targets_reached(attribution, errors, steps)

    def weighted_means(positions: np.ndarray, some: xr.Dataset) -> xr.Dataset:
        own = xr.DataArray(weights.grid(positions, some["step"].to_numpy(), np.nan), dims=GRID)
        return (some * own).sum("step", min_count=1)

    divided = by_length(values[[name for name in COMPONENTS if name in values]])
    result, *others = (weighted_means(*each) for each in divided)
    if others:
        order = np.argsort(np.concatenate([positions for positions, _ in divided]))
        result = xr.concat([result, *others], "prompt", data_vars="minimal", coords="minimal", compat="override").isel(
            prompt=order
        )
    columns = [name for name, coord in result.coords.items() if coord.dims == ("prompt",)]
    return result.drop_vars(set(columns) - {"prompt", "cut_off"}).assign_attrs(norm=values.attrs["norm"])
