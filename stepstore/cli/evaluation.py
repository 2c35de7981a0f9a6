"""The commands that score and compare texts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import stepstore as ss
from stepstore.cli import options as shared
from stepstore.cli.opening import open_selected, take_runs
from stepstore.cli.parsing import INTEGERS
from stepstore.cli.printing import say, say_table
from stepstore.cli.results import check_outputs, deliver, write_figure, write_table

if TYPE_CHECKING:
    import xarray as xr

source_option = click.option(
    "--source", metavar="COLUMN", help="The column of source texts. The default is source, if there is one."
)


@click.command()
@shared.runs_argument
@click.option("--baseline", metavar="RUN", help="Compare with this run by a paired bootstrap.")
@source_option
@click.option(
    "--reference", metavar="COLUMN", help="The column of gold texts. The default is reference, if there is one."
)
@click.option("--target", metavar="COLUMN", help="The column that holds each prompt's requested number of words.")
@shared.text_steps_option
@shared.cut_off_option
@click.option("--judge", metavar="ID_OR_DIR", help="A model such as gpt2, for the metrics perplexity and complete.")
@click.option(
    "--out", metavar="FILE", help="Write a .csv, .parquet, .zarr or .h5 file. Without this, the table is printed."
)
@click.option(
    "--plot", metavar="FILE", help="Plot each metric against the scaling factor, in a .png, .pdf or .svg file."
)
@shared.selection_options
def evaluate(runs: tuple[str, ...], baseline: str | None, plot: str | None, **options: Any) -> None:
    """Score texts: length, ROUGE-L, BLEU, perplexity and failures."""
    base = baseline and open_selected(baseline, options)
    opened = take_runs(runs, options)
    check_outputs(figure=plot)

    def analyse(**settings: Any) -> xr.Dataset:
        result = ss.evaluate(opened if isinstance(opened, list) else [opened], baseline=base, **settings)
        if plot is not None:
            write_figure(ss.plot_sweep(result), plot)
        return result

    deliver(analyse, options, lambda result: say_table(ss.to_table(result).drop(columns=["count", "factor"])))


@click.command()
@click.argument("run")
@click.option("--baseline", required=True, metavar="RUN", help="The run to compare with.")
@click.option("--prompt", type=INTEGERS, help="The prompts to show. The default is the first ten whose texts differ.")
def diff(run: str, baseline: str, prompt: list[int] | None) -> None:
    """Show word by word how texts differ from a baseline's.

    Dropped words are shown as [-old-], and added words as {+new+}.
    """
    table = ss.diff(run, baseline, prompts=prompt)
    for number, row in (table if prompt else table.head(10)).iterrows():
        before = _length(row["words_before"], row["finish_reason_before"])
        after = _length(row["words"], row["finish_reason"])
        say(f"[{number}] {before} -> {after} words\n{ss.word_diff(row['completion_before'], row['completion'])}\n")
    if table.empty:
        say("The texts are the same.")


def _length(words: int, finish_reason: str) -> str:
    return str(words) if finish_reason == "eos" else f"{words} (cut off)"


@click.command()
@shared.runs_argument
@click.option("--out", required=True, metavar="FILE", help="The .xlsx or .csv file to write.")
@click.option("--prompts", default=100, help="How many prompts to sample.")
@source_option
@click.option("--seed", default=0, help="The seed of the sample and the order.")
def rating_sheet(runs: tuple[str, ...], out: str, **options: Any) -> None:
    """Write a blind sheet on which people rate the runs' texts."""
    say(f"Wrote {out} for the raters, and {ss.rating_sheet(runs, out, **options)} to keep from them.")


@click.command()
@click.argument("sheets", nargs=-1, required=True)
@click.option("--key", required=True, metavar="FILE", help="The key that rating-sheet wrote.")
@click.option("--baseline", metavar="NAME", help="Compare the other runs with this one.")
@click.option("--out", metavar="FILE", help="Also write the table to a .csv or .parquet file.")
def ratings(sheets: tuple[str, ...], key: str, baseline: str | None, out: str | None) -> None:
    """Read filled rating sheets, and print the mean ratings."""
    check_outputs(table=out)
    table = ss.read_ratings(sheets, key, baseline=baseline)
    if out is not None:
        write_table(table, out)
    say_table(table)


COMMANDS = [evaluate, diff, rating_sheet, ratings]
