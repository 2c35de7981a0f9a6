"""The commands that attribute logits and describe lengths, without the model."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

import stepstore as ss
from stepstore.arguments.choices import LENGTH_UNITS, NORMS, SIGN_RULE_NAMES, TOKEN_METRICS
from stepstore.cli import options as shared
from stepstore.cli import summaries
from stepstore.cli.opening import open_unless_result, take_runs
from stepstore.cli.parsing import NAMES, choice, together
from stepstore.cli.results import deliver


def _columns(_: click.Context, __: click.Parameter, values: tuple[list[str], ...]) -> list[str]:
    return [name for names in values for name in names]


heads_option = click.option("--heads", is_flag=True, help="Split attention by head.")
length_options = together(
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
    shared.cut_off_option,
)


@click.command()
@shared.runs_argument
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
@shared.token_option
@shared.layers_option
@shared.steps_option
@shared.analysis_options
def dla(runs: tuple[str, ...], **options: Any) -> None:
    """Attribute logits to layers, heads or units (DLA)."""
    deliver(partial(ss.dla, take_runs(runs, options)), options, summaries.largest_components)


@click.command()
@shared.runs_argument
@click.option("--metric", type=choice(TOKEN_METRICS), help="What to give of the token, as value. The default is logit.")
@shared.token_option
@shared.layers_option
@shared.steps_option
@click.option(
    "--top", is_flag=True, help="Also compute the log-probability and each layer's top token. This is much slower."
)
@shared.analysis_options
def lens(runs: tuple[str, ...], **options: Any) -> None:
    """Show a token's logit after each layer (the logit lens)."""
    deliver(partial(ss.logit_lens, take_runs(runs, options)), options, summaries.logits_by_layer)


@click.command()
@shared.runs_argument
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
@shared.analysis_options
def cwa(runs: tuple[str, ...], mean: bool, by: list[str], baseline: str | None, **options: Any) -> None:
    """Find the components that help keep to a target length (CWA).

    CWA is cumulative weighted attribution. A RUN may also be a file that dla --out wrote.
    """
    open_source = partial(open_unless_result, partial=options.pop("partial"))
    sources = open_source(runs[0]) if len(runs) == 1 else [open_source(path) for path in runs]
    options["by"] = by if by or mean else None
    options["baseline"] = baseline and open_source(baseline)
    deliver(partial(ss.cwa, sources), options, summaries.largest_components)


@click.command()
@shared.runs_argument
@length_options
@click.option(
    "--outliers/--no-outliers",
    default=True,
    help="Whether to keep errors that lie past the whiskers of their box plot.",
)
@shared.analysis_options
def lengths(runs: tuple[str, ...], **options: Any) -> None:
    """Describe how far the texts are from their target lengths."""
    deliver(partial(ss.length_error, take_runs(runs, options)), options, summaries.whole_table)


@click.command()
@click.argument("run")
@click.argument("other")
@click.option("--site", default="resid_post", help="The site whose activations are compared.")
@shared.layers_option
@shared.steps_option
@click.option("--plot", metavar="FILE", help="Draw the result to this .png, .pdf or .svg file.")
@shared.analysis_options
def compare(run: str, other: str, plot: str | None, **options: Any) -> None:
    """Find where two runs on the same token ids differ.

    This gives the KL divergence of OTHER from RUN at each step, and the distance and CKA of their activations by
    layer. One run is usually a replay of the other. --where names the columns of RUN.
    """
    second = ss.open_run(other, partial=options["partial"])
    first = take_runs(run, options)
    summarise = partial(summaries.largest_differences, first)
    deliver(partial(ss.compare, first, second), options, summarise, plot=plot, draw=ss.plot_compare)


COMMANDS = [dla, lens, compare, cwa, lengths]
