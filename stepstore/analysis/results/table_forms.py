"""What the table of each analysis shows. An analysis without an entry gets a column for each of its variables."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import xarray as xr

from stepstore.analysis.common.step_grid import BOUNDS

COMPONENTS = {
    "embed": ("unit",),
    "attn": ("layer", "head", "unit"),
    "attn_bias": ("layer",),
    "mlp": ("layer", "unit"),
    "layer_embed": ("layer",),
    "edit": ("layer",),
    "bias": (),
    "softcap": (),
    "remainder": (),
}
"""The variables of a DLA or CWA result in the order of their table, and the dimensions that may split each."""
KEPT_BY_STEP = ("token", "token_logprob", "end_prob", "char_end")
KEPT_BY_PROMPT = ("n_steps", "prompt_text", "completion", "finish_reason", "repeat", "n_input", "words")
KEPT_IF_PRESENT = ("missed", "answer_step", "answer_words")
_OF_THE_RUN = (*KEPT_BY_STEP, *KEPT_BY_PROMPT, *KEPT_IF_PRESENT, "prompt_group")
"""The arrays of a run that come along with its DLA, so that `cwa` can do without the run."""


@dataclass(frozen=True, kw_only=True)
class TableForm:
    """How the result of one analysis becomes a table."""

    values: Sequence[str] = ()
    """The variables to show. If the user has dropped any of them, all that are left are shown."""
    components: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Variables that are shown below each other as `value`, `low` and `high`, with their name in `component`."""
    beside: Sequence[str] = ()
    """Coordinates that are shown after the values."""
    keys: Sequence[str] = ()
    """The columns that come just before the values. The rows are sorted by the columns before these."""
    ranked_by: Sequence[str] = ()
    """What the rows are sorted by after that."""
    hidden: Collection[str] = ()
    """Variables and coordinates that only come along with the result, and label none of its values."""
    summaries: tuple[str, ...] = ()
    """The beginnings of the names of variables that sum up the others. They are shown once the others are dropped."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    exists: Callable[[xr.Dataset], xr.DataArray] | None = None
    """Tells which cells have a row, apart from those that hold NaN."""

    def hides(self, name: str) -> bool:
        return name in self.hidden or name in ("fingerprint", "n_units", *BOUNDS)


def _is_attended(weights: xr.Dataset) -> xr.DataArray:
    """A step does not attend to the positions after its own."""
    if not {"position", "n_input", "step"} <= set(weights.coords):
        return xr.DataArray(True)
    return weights["position"] < weights["n_input"] + weights["step"]


_ATTRIBUTION = TableForm(components=COMPONENTS, keys=("component", "layer", "head", "unit"))
FORMS = {
    "dla": replace(_ATTRIBUTION, hidden=_OF_THE_RUN),
    "cwa": replace(_ATTRIBUTION, beside=("count", "cut_off", "fingerprint")),
    "influence": replace(_ATTRIBUTION, beside=("steps", "fingerprint")),
    "attention": TableForm(values=["value"], hidden=["n_input"], exists=_is_attended),
    "compare": TableForm(summaries=("mean_", "cka")),
    "pca": TableForm(values=["value"]),
    "probe": TableForm(hidden=("held_out", "fold")),
    "scan": TableForm(values=("value", "baseline")),
    "units": TableForm(
        values=("r2", "rank", "rank_low", "rank_high", "r2_low", "r2_high"),
        beside=("site", "fingerprint"),
        keys=("site", "layer", "unit"),
        ranked_by=["rank"],
        renamed={"model": "model_name", "fingerprint": "model"},
    ),
}
