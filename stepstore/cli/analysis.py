"""The commands that analyse stored runs without the model."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

import stepstore as ss
from stepstore.choices import LENGTH_UNITS, NORMS, PROBE_KIND_NAMES, SIGN_RULE_NAMES, SPLITS, UNIT_SCORER_NAMES
from stepstore.cli import options as shared
from stepstore.cli.options import INTEGERS, NAMES, choice
from stepstore.cli.printing import say, say_table
from stepstore.cli.results import analysis_options, deliver, take_runs
from stepstore.errors import StepstoreError

if TYPE_CHECKING:
    import xarray as xr


def _token(_: click.Context, __: click.Parameter, value: str | None) -> int | str | None:
    return int(value[3:]) if value and value.startswith("id:") and value[3:].isdecimal() else value


def _columns(_: click.Context, __: click.Parameter, values: tuple[list[str], ...]) -> list[str]:
    return [name for names in values for name in names]


runs_argument = click.argument("runs", nargs=-1, required=True, metavar="RUN...")
layers_option = click.option("--layers", type=INTEGERS, help="By default all that were recorded.")
heads_option = click.option("--heads", is_flag=True, help="Split attention by head.")
token_option = click.option(
    "--token", default="chosen", callback=_token, help="chosen, end, id:N, or one token's text."
)
site_option = click.option("--site", required=True, help="Such as attn_out or resid_post.")
length_options = shared.together(
    click.option("--target", required=True, metavar="COLUMN", help="The requested length."),
    click.option("--by", type=NAMES, multiple=True, callback=_columns, help="Group by these columns."),
    click.option("--unit", type=choice(LENGTH_UNITS), default="words", help="Of length."),
)
sample_options = shared.together(
    click.option("--target", default="step", help="step, remaining, words, position, or a column."),
    click.option("--split", type=choice(SPLITS), default="prompt", help="What is held out; the paper splits rows."),
    click.option("--steps", help="A range of steps, such as 1:"),
    click.option("--max-rows", type=int, help="Use a random sample of this many steps."),
    click.option("--seed", default=0, help="Of the split."),
    click.option("--device", default="cpu", help="Where MLP probes are trained."),
)


def _largest_components(result: xr.Dataset) -> None:
    from stepstore.analysis.results.tidy import COMPONENTS

    averaged = [dim for dim in ("prompt", "step") if dim in result.dims]
    if averaged:
        means = result[[name for name in COMPONENTS if name in result]].mean(averaged)
        worst = {"worst": abs(result["remainder"]).max()} if "remainder" in result and "step" in averaged else {}
        result = means.assign(worst).assign_attrs(analysis="cwa").compute()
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
@click.option("--units", is_flag=True, help="Split by unit of the stream; large, so give --layers.")
@click.option("--norm", type=choice(NORMS), default="final", help="none is the paper's bare unembedding.")
@token_option
@click.option("--minus", callback=_token, help="Attribute the difference from this token's logit.")
@layers_option
@analysis_options
def dla(runs: tuple[str, ...], **options: Any) -> None:
    """Direct logit attribution, by layer, head or unit."""
    deliver(partial(ss.dla, take_runs(runs, options)), options, _largest_components)


@click.command()
@runs_argument
@token_option
@layers_option
@click.option("--top", is_flag=True, help="Add the log-probability and each layer's top token (slower).")
@analysis_options
def lens(runs: tuple[str, ...], **options: Any) -> None:
    """The logit lens: a token's logit after each layer."""

    def summarise(result: xr.Dataset) -> None:
        means = result[[name for name in ("logit", "logprob") if name in result]].mean(["prompt", "step"])
        say_table(means.reset_coords(drop=True).to_dataframe().dropna().reset_index())

    deliver(partial(ss.logit_lens, take_runs(runs, options)), options, summarise)


@click.command()
@runs_argument
@length_options
@click.option("--mean", is_flag=True, help="Average over all prompts, with intervals.")
@heads_option
@click.option("--norm", type=choice(NORMS), help="final by default; none is the paper's.")
@click.option("--sign", type=choice(SIGN_RULE_NAMES), default="prose", help="prose counts an early end as a failure.")
@click.option("--baseline", metavar="RUN", help="Subtract this run's means, as in tuned minus base.")
@analysis_options
def cwa(runs: tuple[str, ...], mean: bool, by: list[str], baseline: str | None, **options: Any) -> None:
    """Cumulative weighted attribution. A RUN may also be a file from dla --out."""
    from stepstore.analysis.results.array_files import is_array_file

    is_partial = options.pop("partial")

    def source(path: str) -> Any:
        return path if is_array_file(path) else ss.open_run(path, partial=is_partial)

    sources = source(runs[0]) if len(runs) == 1 else list(map(source, runs))
    analyse = partial(ss.cwa, sources, by=by if by or mean else None, baseline=baseline and source(baseline))
    deliver(analyse, options, _largest_components)


@click.command()
@runs_argument
@length_options
@click.option("--outliers/--no-outliers", default=True, help="Keep what lies past a group's box-plot whiskers.")
@analysis_options
def lengths(runs: tuple[str, ...], **options: Any) -> None:
    """Statistics of the generated length minus a target, and its MAE."""
    deliver(partial(ss.length_error, take_runs(runs, options)), options, lambda result: say_table(ss.to_table(result)))


def _best_probes(result: xr.Dataset) -> None:
    table, metric = ss.to_table(result), "r2" if "r2" in result else "accuracy"
    say(f"The best layer of each site, from {len(table)} probes of {result.attrs['target']}:")
    keys = [name for name in ("model", "run", "site") if name in table]
    say_table(table.loc[table.groupby(keys, sort=False)[metric].idxmax()])


@click.command()
@runs_argument
@click.option(
    "--kind", type=choice(PROBE_KIND_NAMES), default="ridge", help="mlp is the paper's probe; logistic is for classes."
)
@click.option("--sites", type=NAMES, help="By default the paper's four.")
@layers_option
@sample_options
@click.option("--holdout", type=float, help="The held-out share: 0.1 for mlp, else 0.2.")
@click.option("--alpha", type=float, help="Ridge's penalty; by default chosen on the training rows.")
@click.option("--seeds", default=5, help="MLPs for each site and layer.")
@click.option("--save", metavar="FILE", help="Keep the fitted probe of one site and layer, as JSON.")
@analysis_options
def probe(runs: tuple[str, ...], save: str | None, **options: Any) -> None:
    """Predict a target from each site and layer, beside two baselines."""
    opened = take_runs(runs, options)
    if save is not None:
        if len(runs) > 1 or len(options["sites"] or ()) != 1 or len(options["layers"] or ()) != 1:
            raise StepstoreError("--save keeps one probe; give one run, one of --sites and one of --layers.")
        fitting = {
            k: v for k, v in options.items() if k not in ("sites", "layers", "seeds", "out", "workers", "scheduler")
        }
        ss.fit_probe(opened, site=options["sites"][0], layer=options["layers"][0], **fitting).save(save)
    deliver(partial(ss.probe, opened), options, _best_probes)


@click.command()
@runs_argument
@site_option
@click.option("--layer", type=INTEGERS, help="One or more; by default all.")
@click.option(
    "--kind", type=choice(UNIT_SCORER_NAMES), default="binned", help="mlp is the paper's probe, and far slower."
)
@sample_options
@click.option("--seeds", default=1, help="MLPs for each unit.")
@analysis_options
def units(runs: tuple[str, ...], **options: Any) -> None:
    """Rank single units by how well each predicts a target."""

    def summarise(result: xr.Dataset) -> None:
        table = ss.to_table(result).drop(columns="model")
        say_table(table[table["rank"] <= 10])
        by_run = [name for name in ("model_name", "run") if name in table]
        best = table[table["rank"] <= 30]
        say(f"Mean R² of the top 30: {', '.join(f'{v:.3f}' for v in best.groupby(by_run or 'site')['r2'].mean())}")

    deliver(partial(ss.units, take_runs(runs, options)), options, summarise)


@click.command()
@click.argument("run")
@site_option
@click.option("--layer", default=0)
@click.option("--unit", type=int, required=True)
@click.option("--top", "k", default=10, help="How many steps to list.")
@shared.selection_options
def active(run: str, **options: Any) -> None:
    """List the steps and texts at which a unit is most active."""
    table = ss.most_active(take_runs(run, options), **options)
    say_table(table.assign(token=table["token"].map(repr), text=table["text"].str[-70:]))


@click.command()
@click.argument("run")
@site_option
@click.option("--layer", default=0)
@click.option("--of", multiple=True, required=True, help="A condition on steps, as in 'remaining<=3'. May be repeated.")
@click.option("--minus", multiple=True, required=True, help="The same, for the steps whose mean is subtracted.")
@click.option("--out", required=True, metavar="FILE", help="A JSON file, for intervene --add or --project.")
@shared.selection_options
def direction(run: str, out: str, **options: Any) -> None:
    """Save a difference of mean activations as a direction."""
    from stepstore.cli.dask_progress import computing

    with computing():
        ss.difference_of_means(take_runs(run, options), **options).save(out)
    say(f"Wrote {out}")


COMMANDS = [dla, lens, cwa, lengths, probe, units, active, direction]
