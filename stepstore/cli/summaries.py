"""The summaries that the commands print of what a public function returned."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import stepstore as ss
from stepstore.cli.printing import say, say_table

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def whole_table(result: xr.Dataset) -> None:
    say_table(ss.to_table(result))


def first_pooled_rows(result: xr.Dataset) -> None:
    value = result["value"]
    say(f"The result has the sizes {dict(value.sizes)}. It begins:")
    say_table(ss.to_table(result.isel(prompt=slice(4), unit=slice(3))))


def _flat(result: xr.Dataset) -> pd.DataFrame:
    return result.reset_coords(drop=True).to_dataframe().reset_index()


def largest_components(result: xr.Dataset) -> None:
    import xarray as xr

    from stepstore.analysis.common.step_bounds import by_length, mean_over_grid
    from stepstore.analysis.results.table_forms import COMPONENTS

    averaged = [f"{dim}s" for dim in ("prompt", "step") if dim in result.dims]
    if averaged:
        means = mean_over_grid(result[[name for name in COMPONENTS if name in result]], is_unchanged=True)
        if "remainder" in result and "step" in result.dims:
            divided = by_length(result[["remainder"]])
            means["worst"] = xr.concat([abs(each["remainder"]).max() for _, each in divided], "length").max()
        result = means.assign_attrs(analysis="cwa").compute()
    table = ss.to_table(result).drop(columns="fingerprint", errors="ignore")
    say(f"The largest components, averaged over {' and '.join(averaged)}:" if averaged else "The largest components:")
    say_table(table.sort_values("value", key=abs, ascending=False), most=15)
    if "worst" in result:
        say(f"The largest remainder is {float(result['worst']):.1e}.")


def logits_by_layer(result: xr.Dataset) -> None:
    from stepstore.analysis.common.step_bounds import mean_over_grid

    shown = result[[name for name in ("value", "logit", "logprob") if name in result]]
    say_table(_flat(mean_over_grid(shown, is_unchanged=True)).dropna())


def largest_differences(run: ss.Run, result: xr.Dataset) -> None:
    result = result.drop_vars(["distance", "relative_distance"], errors="ignore").persist()
    if "kl" in result:
        mean, low, high = (float(result[f"mean_kl{end}"]) for end in ("", "_low", "_high"))
        interval = f", with a 95% interval from {low:.4g} to {high:.4g}" if math.isfinite(low) else ""
        say(f"The mean KL divergence is {mean:.4g} nats{interval}. It is largest at these steps:")
        largest = ss.to_table(result[["kl"]]).nlargest(10, "kl")
        tokens = run.tokens(steps=largest[["prompt", "step"]]).filter(["prompt", "step", "token", "text"])
        say_table(largest.merge(tokens.assign(text=tokens["text"].map(repr)) if "text" in tokens else tokens))
    if "cka" in result:
        say(f"{result.attrs['site']} by layer, with 95% intervals:")
        table = _flat(result.drop_dims(["prompt", "step"]).compute()).filter(regex="layer|relative|cka")
        say_table(table.rename(columns=lambda name: name.removeprefix("mean_")))


def where_heads_look(result: xr.Dataset) -> None:
    import xarray as xr

    from stepstore.analysis.common.step_bounds import mean_over_grid

    value = result["value"]
    own = result["n_input"] - 1 + result["step"]
    own = own.chunk({dim: value.chunksizes[dim] for dim in own.dims})  # This keeps the comparisons lazy.
    weights = {}
    for name, place in {"first": 0, "previous": own - 1, "own": own}.items():
        weights[name] = (value * (result["position"] == place)).sum("position", min_count=1)
    weights["highest"] = value.fillna(0).max("position").where(weights["own"].notnull())
    say("Each head's mean weight on the first, the previous and its own position, and its highest weight:")
    say_table(_flat(mean_over_grid(xr.Dataset(weights), is_unchanged=True)), most=40)


def largest_effects(result: xr.Dataset) -> None:
    effects = _flat(result[["effect", "effect_low", "effect_high"]]).dropna(subset="effect")
    verb = "are estimated to change" if result.attrs.get("method") == "estimate" else "change"
    say(f"The mean {result.attrs['metric']} is {float(result['baseline'].mean()):.4g}. These edits {verb} it most:")
    say_table(effects.sort_values("effect", key=abs, ascending=False), most=15)


def largest_influences(result: xr.Dataset) -> None:
    table = ss.to_table(result).drop(columns=["steps", "fingerprint"])
    say(f"The largest changes in {result.attrs['target']} for each unit of factor, with 95% intervals:")
    for _, own in table.groupby("component"):
        say_table(own.dropna(axis=1, how="all").sort_values("value", key=abs, ascending=False).head(8))


def largest_factors(scaling: ss.Scaling) -> None:
    say_table(scaling.table().sort_values("factor", key=lambda factors: (factors - 1).abs(), ascending=False), most=15)


def best_probes(result: xr.Dataset) -> None:
    table = ss.to_table(result)
    metrics = [name for name in ("r2", "accuracy", "balanced_accuracy", "auroc") if name in result]
    main = metrics[0]
    runs = [name for name in ("model", "run") if name in table]
    best = table.loc[table.groupby([*runs, "site"], sort=False)[main].idxmax()]
    attrs = result.attrs
    sampled = f", on {attrs['n_rows']:,} of {attrs['sampled_from']:,} rows" if "sampled_from" in attrs else ""
    say(f"The best layer of each site, from {len(table)} probes of {attrs['target']}{sampled}, with 95% intervals:")
    _say_scores(best, [*runs, "site", "layer"], [*metrics, f"{main}_transfer", "r2_gain", f"{main}_shuffled"])
    say("Without activations:")
    baselines = []
    for name in ("position", "position_token", "token", "baseline"):
        baselines += [f"{main}_{name}", f"{main}_{name}_transfer"]
    _say_scores(best.drop_duplicates(runs or f"{main}_position"), runs, baselines)


def _say_scores(table: pd.DataFrame, keys: list[str], scores: list[str]) -> None:
    """Print those of some scores that a table has, each with its interval."""
    shown = table[keys].copy()
    for name in scores:
        if name in table:
            rows = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            shown[name] = [f"{score:.3f} ({low:.2f} to {high:.2f})" for score, low, high in rows]
    say_table(shown)


def best_units(result: xr.Dataset) -> None:
    table = ss.to_table(result).drop(columns="model")
    say_table(table[table["rank"] <= 10])
    best = table[table["rank"] <= 30]
    runs = [name for name in ("model_name", "run") if name in best]
    means = best.groupby(runs)["r2"].mean().tolist() if runs else [best["r2"].mean()]
    say(f"Mean R² of the top 30: {', '.join(f'{mean:.3f}' for mean in means)}")


def most_active_steps(table: pd.DataFrame, most: int | None) -> None:
    """Print a line about each unit, and below it the unit's steps. Stop at the unit that passes `most` rows."""
    n_shown = 0
    for unit, rows in table.groupby("unit", sort=False):
        if most is not None and n_shown >= most:
            say(f"... and {len(table) - n_shown:,} more rows; --out writes them all.")
            return
        say(f"Unit {unit}: not 0 at {rows['density'].iloc[0]:.1%} of the steps, mean {rows['mean'].iloc[0]:.3f}")
        shown = rows[["prompt", "step", "value"]].assign(
            read=rows["read_token"].map(repr), chose=rows["token"].map(repr), text=rows["text"].str[-70:]
        )
        say_table(shown.dropna(subset="value"))
        say()
        n_shown += len(rows)


def changed_lengths(table: pd.DataFrame) -> None:
    """Print the table of `compare_lengths`."""
    shown = table.drop(columns="texts").reset_index()
    if "changed" in table or "logprob_diff" in table:
        shown.loc[0, "run"] = f"{table.index[0]} (before)"
    if "changed" in table:
        edited = table.iloc[1:]
        changes = edited["words_diff"].map(lambda change: "other limits" if math.isnan(change) else f"{change:+.2f}")
        shown["words_diff"] = ["", *changes]
        shown["changed"] = ["", *(edited["changed"].astype(str) + "/" + edited["texts"].astype(str))]
    if "logprob_diff" in table:
        shown["logprob_diff"] = shown["logprob_diff"].map("{:+.3f}".format, na_action="ignore")
    headings = {"answer_words": "answer words", "cut_off": "cut off", "logprob": "log-probability"}
    headings |= {"logprob_diff": "its change", "words_diff": "change in words", "changed": "texts changed"}
    say_table(shown.rename(columns=headings))


def controlled_lengths(run: ss.Run, n_kept_edits: int, target: str, judge: ss.LoadedModel | None) -> None:
    """Print how `control` made a run, and how well that went."""
    edits = run.attrs["edits"][n_kept_edits:]
    if run.attrs["settings"]["exact"]:
        opening = f", with an opening direction at layer {edits[0]['layer']}" if edits else ""
        say(f"{(~run.table()['missed']).sum():,} of {len(run):,} texts end at their target{opening}.")
    else:
        say("Steered at layer {layer}: push {push:.2f}, lead {lead:.1f}, hold {hold:.2f}.".format(**edits[0]))
    column = f"col_{target.removeprefix('col_')}"  # It is the user's column, even if it is named words.
    means = ss.evaluate(run, target=column, allow_cut_off=True, judge=judge)["mean"].to_series()
    complete = f"{means['complete']:.0%} are complete" if judge else "evaluate --judge gpt2 says how many are complete"
    say(f"{run.path}: length error {means['mae']:.2f} words; {means['finished']:.0%} end in a stop, and {complete}.")
