"""What an edit acts on, and how to get that from a ranking or from CWA."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.results.array_files import is_array_file, open_arrays
from stepstore.analysis.results.tidy import to_table
from stepstore.choices import PICKS
from stepstore.columns import as_numbers
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.sites import ATTN_OUT, HEAD_OUT, MLP_OUT, site_named
from stepstore.store.folders.locations import Location
from stepstore.tables import read_table

_SITE_OF_COMPONENT = {"attn": ATTN_OUT, "mlp": MLP_OUT}
Result = xr.Dataset | pd.DataFrame | Location
"""A result of an analysis, its table, or a file that holds either."""


@dataclass(frozen=True)
class Target:
    """A site in one layer: all of it, some of its units, or some heads of `head_out`."""

    site: str
    layer: int = 0
    units: Sequence[int] | None = None
    heads: Sequence[int] | None = None
    fingerprint: str | None = None
    """Of the model that it was found in. An edit refuses any other."""

    def __post_init__(self) -> None:
        site = site_named(self.site)
        if self.heads is not None and (not site.has_heads or self.units is not None):
            raise StepstoreError(
                "Heads are edited at the site head_out, and not together with units; change the target."
            )


def _as_table(result: Result, columns: list[str]) -> pd.DataFrame:
    if isinstance(result, str | os.PathLike):
        if not is_array_file(result):
            table = read_table(result, [columns], remedy="give a file that the analysis wrote with --out")
            return pd.DataFrame(table.records).rename(columns=str.lower).replace("", None)
        result = open_arrays(result)
    frame = result if isinstance(result, pd.DataFrame) else to_table(result)
    if absent := [column for column in columns if column not in frame]:
        raise StepstoreError(f"The result has no {absent[0]!r}; give the result of the right analysis.")
    return frame


def _of_one_run(table: pd.DataFrame) -> pd.DataFrame:
    if any(table[column].nunique() > 1 for column in ("model", "run") if column in table):
        raise StepstoreError("The result is of several runs; give that of one.")
    return table


def _whole_numbers(column: pd.Series) -> np.ndarray:
    numbers = as_numbers(column.to_numpy(), str(column.name))
    if (numbers % 1).any():
        raise StepstoreError(f"Column {column.name!r} must hold whole numbers; give the file as it was written.")
    return numbers.astype(int)


def _pick(ordered: pd.DataFrame, k: int, pick: str, seed: int) -> pd.DataFrame:
    require_choice("pick", pick, PICKS)
    require_positive(top=k)
    if k > len(ordered):
        raise StepstoreError(f"{k} are asked for, and the result has {len(ordered)}; ask for fewer.")
    if pick != "random":
        return ordered.head(k) if pick == "top" else ordered.tail(k)
    # A control should not contain what it controls for.
    rest = ordered.iloc[k:] if len(ordered) >= 2 * k else ordered
    return rest.iloc[np.random.default_rng(seed).choice(len(rest), k, replace=False)]


def _ordered_units(ranking: Result) -> pd.DataFrame:
    table = _of_one_run(_as_table(ranking, ["site", "layer", "unit", "rank"]))
    table = table.assign(**{name: _whole_numbers(table[name]) for name in ("layer", "unit", "rank")})
    return table.sort_values("rank", kind="stable")


def top_units(
    ranking: Result, k: int, *, pick: str = "top", site: str | None = None, layer: int | None = None, seed: int = 0
) -> list[Target]:
    """The k best units of a ranking, or of one site and layer in it, as one target for each layer.

    `smallest` and `random` pick the controls.
    """
    table = _ordered_units(ranking)
    for name, wanted in (("site", site), ("layer", layer)):
        if wanted is not None and wanted not in (known := table[name].unique().tolist()):
            raise StepstoreError(
                f"The ranking is of {name} {', '.join(map(str, sorted(known)))}, not {wanted}; rank that {name}."
            )
        table = table if wanted is None else table[table[name] == wanted]
    chosen = _pick(table, k, pick, seed)
    fingerprint = chosen["model"].iloc[0] if "model" in chosen else None
    return [
        Target(
            str(part["site"].iloc[0]).strip(),
            int(part["layer"].iloc[0]),
            tuple(part["unit"].tolist()),
            None,
            fingerprint,
        )
        for _, part in chosen.groupby(["site", "layer"])
    ]


def overlap(first: Result, second: Result, k: int) -> float:
    """The share of the k best units that two rankings have in common."""
    a, b = ({(t.site, t.layer, u) for t in top_units(ranking, k) for u in t.units or ()} for ranking in (first, second))
    return len(a & b) / k


def top_components(cwa: Result, k: int, *, pick: str = "top", seed: int = 0) -> list[Target]:
    """The k components of highest mean CWA: heads if the result has them, else attention and MLP layers.

    `smallest` picks the most negative.
    """
    table = _of_one_run(_as_table(cwa, ["component", "layer", "value"]))
    keys = ["component", "layer", *(["head"] if "head" in table else [])]
    table = table[table["component"].isin(["attn"] if "head" in table else list(_SITE_OF_COMPONENT))]
    fingerprint = table["fingerprint"].iloc[0] if "fingerprint" in table else None
    table = table.assign(
        value=as_numbers(table["value"].to_numpy(), "value"), **{key: _whole_numbers(table[key]) for key in keys[1:]}
    )
    means = table.groupby(keys)[["value"]].mean().sort_values("value", ascending=False, kind="stable").reset_index()
    chosen = _pick(means, k, pick, seed).to_dict("records")
    if "head" in table:
        return [Target(HEAD_OUT.name, row["layer"], heads=(row["head"],), fingerprint=fingerprint) for row in chosen]
    return [Target(_SITE_OF_COMPONENT[row["component"]].name, row["layer"], fingerprint=fingerprint) for row in chosen]
