"""Checking the functions of `Recording.derive`, before any model is loaded."""

import re
from collections import Counter
from collections.abc import Sequence

from stepstore.errors import StepstoreError
from stepstore.extraction.recording import Derived, Recording
from stepstore.extraction.source import ModelSource
from stepstore.selection.columns import COLUMN_PREFIX
from stepstore.store.format.array_records import ARRAYS, TURN, layer_dimension
from stepstore.store.format.dla_terms import TERM
from stepstore.store.format.layout import PREFILL
from stepstore.store.format.sites import resolve_layers, site_named
from stepstore.store.reading.derived_sites import DerivedSite
from stepstore.store.reading.deriving import place_of, require_one_width
from stepstore.store.reading.row_function import RowFunction, fixed_rows, linear_layers

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # It becomes the name of a folder.
_TAKEN = (
    *("prompt", "step", "layer", "position", "feature", "prompt_text", "repeat", "n_input", "input_ids"),
    *("none", "dla", PREFILL, TURN, TERM),
)


def tried_functions(recording: Recording, source: ModelSource) -> list[DerivedSite]:
    """Try each function on some made-up rows, and return the sites that they give."""
    sites = [_tried(name, derived, recording, source) for name, derived in recording.derive.items()]
    _require_free_names(sites)
    return sites


def _tried(name: str, derived: Derived, recording: Recording, source: ModelSource) -> DerivedSite:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.lower().startswith(COLUMN_PREFIX):
        raise StepstoreError(f"{name!r} cannot name a stored site; give a short word of letters, digits, _ and -.")
    site, layer = place_of(name, derived.fn, derived.site, derived.layer)
    base, sizes = site_named(site), source.outline
    layers = base.layers_among(resolve_layers(recording.layers if layer is None else layer, sizes.n_layers))
    require_one_width(base, layers, sizes)
    if not (n_units := base.width(sizes, layers[0])):
        raise StepstoreError(f"{base.name} needs {base.needs}; derive {name!r} from another site.")
    rows = fixed_rows(n_units)
    function = RowFunction.tried_on(rows, derived.fn, name, source.device)
    if not linear_layers(derived.fn):  # Torch applies a direction or a probe from its weights.
        function = function.on_tensors_if_alike(rows)
    n_features = function(rows.copy()).shape[1]
    if derived.top and derived.top > n_features:
        raise StepstoreError(f"`top=` is {derived.top:,}, and {name!r} has {n_features:,} features; ask for fewer.")
    top = derived.top and int(derived.top)
    return DerivedSite.of(name, base, layers=layers, function=function, n_features=n_features, top=top)


def _require_free_names(sites: Sequence[DerivedSite]) -> None:
    """Some file systems ignore letter case, so that must not be all that tells two arrays apart."""

    def names_of(site: DerivedSite) -> list[str]:
        of_sparse = (*site.sparse_arrays, f"{site.name}_rank") if site.top else ()
        return [name.lower() for name in (site.name, layer_dimension(site.name), str(site.unit_dim), *of_sparse)]

    ours = {name for record in ARRAYS.values() for name in (record.name, record.unit_dim, record.layer_dim)}
    counts = Counter([*ours, *_TAKEN, *(name for site in sites for name in names_of(site))])
    for site in sites:
        if any(counts[name] > 1 for name in names_of(site)):
            raise StepstoreError(f"{site.name!r} cannot name a stored site, as a run uses that name; give another.")
