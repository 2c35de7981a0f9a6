"""The commands that look for circuits: where heads attend, and what each edit does."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

import stepstore as ss
from stepstore.arguments.choices import SCAN_BY, SCAN_METRICS
from stepstore.cli import options as shared
from stepstore.cli.analysis import layers_option, token_option
from stepstore.cli.intervention import moved_model_options, take_model
from stepstore.cli.options import INTEGERS, choice
from stepstore.cli.printing import say, say_table
from stepstore.cli.results import analysis_options, deliver, out_option, take_runs

if TYPE_CHECKING:
    import xarray as xr


def _where_heads_look(result: xr.Dataset) -> None:
    import xarray as xr

    from stepstore.analysis.common.step_bounds import mean_over_grid

    position, own = result["position"], result["n_input"] - 1 + result["step"]
    own = own.chunk({dim: result["value"].chunksizes[dim] for dim in own.dims})  # This keeps the comparisons lazy.
    places = {"first": 0, "previous": own - 1, "own": own}
    weights = {
        name: (result["value"] * (position == place)).sum("position", min_count=1) for name, place in places.items()
    }
    weights["highest"] = result["value"].fillna(0).max("position").where(weights["own"].notnull())
    say("Each head's mean weight on the first, the previous and its own position, and its highest weight:")
    say_table(mean_over_grid(xr.Dataset(weights)).reset_coords(drop=True).to_dataframe().reset_index(), most=40)


@click.command()
@click.argument("run")
@layers_option
@click.option("--heads", type=INTEGERS, help="The heads to use. The default is all.")
@shared.steps_option
@analysis_options
def attention(run: str, **options: Any) -> None:
    """Work out where each head attends.

    RUN must have been extracted with query,key among --sites.
    """
    deliver(partial(ss.attention, take_runs(run, options)), options, _where_heads_look)


@click.command()
@click.argument("run")
@click.option("--site", required=True, help="The site to edit, such as head_out or resid_post.")
@click.option(
    "--by", type=choice(SCAN_BY), default="layer", help="Edit each layer, each head, or each step of each layer."
)
@click.option("--patch", metavar="DONOR", help="Replace the site by that run's values at the same step.")
@click.option("--zero", is_flag=True, help="Set the site to 0.")
@click.option("--mean", is_flag=True, help="Replace the site by its mean in RUN.")
@click.option("--layers", type=INTEGERS, help="The layers to edit. The default is all that have a replacement.")
@click.option(
    "--steps",
    help="The steps to edit, as for intervene, or last for each text's last. "
    "The default is all, or all that DONOR recorded.",
)
@click.option(
    "--metric",
    type=choice(SCAN_METRICS),
    help="The token's logit or log-probability, or the KL divergence from the unedited model. The default is logit "
    "if there is a second token, and else logprob.",
)
@token_option
@click.option(
    "--at",
    metavar="STEPS",
    help="The steps over which the metric is summed, or last. The default is last for the end token, 0 for any other "
    "token that you name, and otherwise 0:. A replay's appended end token counts only if you name its step.",
)
@shared.keep_edits_option
@moved_model_options
@click.option(
    "--batch-size", type=int, help="How many edits are tried at once. By default it is chosen from free memory."
)
@out_option
@shared.selection_options
def scan(run: str, patch: str | None, out: str | None, batch_size: int | None, **options: Any) -> None:
    """Try an edit at each layer, head or step in turn.

    The model reads the prompts and tokens of RUN under each edit, and nothing is stored but the result.
    """
    from stepstore.analysis.results.outputs import RESULT_KINDS, check_output

    if out is not None:
        check_output(out, RESULT_KINDS)
    donor = None if patch is None else shared.open_donor(patch, run, options)
    opened = take_runs(run, options)
    model = take_model(opened, options)
    result = ss.scan(opened, patch=donor, model=model, compute=ss.Compute(batch_size=batch_size), **options)
    if out is not None:
        ss.save(result, out)
    effects = result[["effect", "effect_low", "effect_high"]].reset_coords(drop=True).to_dataframe().reset_index()
    say(f"The mean {result.attrs['metric']} is {float(result['baseline'].mean()):.4g}. These edits change it most:")
    say_table(effects.dropna(subset="effect").sort_values("effect", key=abs, ascending=False), most=15)
    if out is not None:
        say(f"Wrote {out}")


COMMANDS = [attention, scan]
