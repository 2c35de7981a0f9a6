"""The commands that attribute logits and describe lengths, without the model."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

import stepstore as ss
from stepstore.arguments.choices import LENGTH_UNITS, NORMS, SIGN_RULE_NAMES
from stepstore.cli import options as shared
from stepstore.cli.options import INTEGERS, NAMES, choice
from stepstore.cli.printing import say, say_table
from stepstore.cli.results import analysis_options, cut_off_option, deliver, take_runs

if TYPE_CHECKING:
    import xarray as xr


def _token(_: click.Context, __: click.Parameter, value: str | None) -> int | str | None:
    return int(value[3:]) if value and value.startswith("id:") and value[3:].isdecimal() else value


def _columns(_: click.Context, __: click.Parameter, values: tuple[list[str], ...]) -> list[str]:
    return [name for names in values for name in names]


runs_argument = click.argument("runs", nargs=-1, required=True, metavar="RUN...")
layers_option = click.option(
    "--layers", type=INTEGERS, help="The layers to use. The default is all that were recorded."
)
heads_option = click.option("--heads", is_flag=True, help="Split attention by head.")
token_option = shared.together(
    click.option(
        "--token",
        default="chosen",
        callback=_token,
        help="The token whose logit is used: chosen (at each step), end, id:N, or a token's text, "
        "which gets the space that it would have after the prompt.",
    ),
    click.option(
        "--token-column",
        metavar="COLUMN",
        help="A column with each prompt's own token, as text or as an id. "
        "For numbers, id:COLUMN or text:COLUMN says which.",
    ),
    click.option("--minus", callback=_token, help="A second token, whose logit is subtracted."),
    click.option("--minus-column", metavar="COLUMN", help="A column with each prompt's own second token."),
)
length_options = shared.together(
    click.option(
        "--target", required=True, metavar="COLUMN", help="The column that holds each prompt's requested length."
    ),
    click.option(
        "--by",
        type=NAMES,
        multiple=True,
        callback=_columns,
        help="Give one result for each combination of values in these columns.",
    ),
    click.option("--unit", type=choice(LENGTH_UNITS), default="words", help="What length is counted in."),
    shared.text_steps_option,
    cut_off_option,
)


def _largest_components(result: xr.Dataset) -> None:
    import xarray as xr

    from stepstore.analysis.common.step_bounds import by_length, mean_over_grid
    from stepstore.analysis.results.table_forms import COMPONENTS

    averaged = [dim for dim in ("prompt", "step") if dim in result.dims]
    if averaged:
        means = result[[name for name in COMPONENTS if name in result]].pipe(mean_over_grid)
        if "remainder" in result and "step" in averaged:
            divided = by_length(result[["remainder"]])
            means["worst"] = xr.concat([abs(each["remainder"]).max() for _, each in divided], "length").max()
        result = means.assign_attrs(analysis="cwa").compute()
    table = ss.to_table(result).drop(columns="fingerprint", errors="ignore")
    say(
        "The largest components"
        + (f", averaged over {' and '.join(f'{dim}s' for dim in averaged)}:" if averaged else ":")
    )
    say_table(table.sort_values("value", key=abs, ascending=False), most=15)
    if "worst" in result:
        say(f"The largest remainder is {float(result['worst']):.1e}.")


@click.command()
@runs_argument
@heads_option
@click.option(
    "--units", is_flag=True, help="Split by unit of the residual stream. The result is large, so give --layers too."
)
@click.option(
    "--norm",
    type=choice(NORMS),
    default="final",
    help="final goes through the final norm. none uses the bare unembedding, as Rocchetti and Ferrara do.",
)
@token_option
@layers_option
@shared.steps_option
@analysis_options
def dla(runs: tuple[str, ...], **options: Any) -> None:
    """Attribute logits to layers, heads or units (DLA)."""
    deliver(partial(ss.dla, take_runs(runs, options)), options, _largest_components)


@click.command()
@runs_argument
@token_option
@layers_option
@shared.steps_option
@click.option(
    "--top", is_flag=True, help="Also compute the log-probability and each layer's top token. This is much slower."
)
@analysis_options
def lens(runs: tuple[str, ...], **options: Any) -> None:
    """Show a token's logit after each layer (the logit lens)."""

    def summarise(result: xr.Dataset) -> None:
        from stepstore.analysis.common.step_bounds import mean_over_grid

        means = mean_over_grid(result[[name for name in ("logit", "logprob") if name in result]])
        say_table(means.reset_coords(drop=True).to_dataframe().dropna().reset_index())

    deliver(partial(ss.logit_lens, take_runs(runs, options)), options, summarise)


@click.command()
@runs_argument
@length_options
@click.option("--mean", is_flag=True, help="Average over all prompts, and give 95% intervals.")
@heads_option
@click.option(
    "--norm",
    type=choice(NORMS),
    help="final goes through the final norm. none uses the bare unembedding, as Rocchetti and Ferrara do. "
    "The default is final, or what a saved dla file used.",
)
@click.option(
    "--sign",
    type=choice(SIGN_RULE_NAMES),
    default="prose",
    help="prose counts an early end token as a failure, and equation does not.",
)
@click.option(
    "--baseline", metavar="RUN", help="Subtract this run's means, such as a base model's from a tuned model's."
)
@analysis_options
def cwa(runs: tuple[str, ...], mean: bool, by: list[str], baseline: str | None, **options: Any) -> None:
    """Find the components that help keep to a target length (CWA).

    CWA is cumulative weighted attribution. A RUN may also be a file that dla --out wrote.
    """
    from stepstore.analysis.results.saved_arrays import is_array_file

    is_partial = options.pop("partial")

    def source(path: str) -> Any:
        return path if is_array_file(path) else ss.open_run(path, partial=is_partial)

    sources = source(runs[0]) if len(runs) == 1 else list(map(source, runs))
    analyse = partial(ss.cwa, sources, by=by if by or mean else None, baseline=baseline and source(baseline))
    deliver(analyse, options, _largest_components)


@click.command()
@runs_argument
@length_options
@click.option(
    "--outliers/--no-outliers",
    default=True,
    help="Whether to keep errors that lie past the whiskers of their box plot.",
)
@analysis_options
def lengths(runs: tuple[str, ...], **options: Any) -> None:
    """Describe how far the texts are from their target lengths."""
    deliver(partial(ss.length_error, take_runs(runs, options)), options, lambda result: say_table(ss.to_table(result)))


COMMANDS = [dla, lens, cwa, lengths]
