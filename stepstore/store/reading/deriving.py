"""Checking a user's function of a site, and making a derived site of it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.rows import Rows
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import STORED_SITES, FeatureSite, ModelSizes, Site
from stepstore.store.reading.derived_sites import DerivedSite, derivation_of, is_derived_as
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.row_function import RowFunction

_TRIAL_ROWS = 11
Layers = int | Sequence[int] | None


def derive_site(
    run: RunReader,
    name: str,
    fn: Callable[[Any], Any],
    site: str | None,
    layer: Layers,
    *,
    any_model: bool = False,
) -> DerivedSite:
    """Check the arguments of `Run.derive`, and try the function on a few rows."""
    specs = run.sources.arrays.specs
    taken = {
        *STORED_SITES,
        *run.settings.derive,
        *specs,
        *(dim for spec in specs.values() for dim in spec.dims),
        "none",
    }
    if not isinstance(name, str) or not re.fullmatch(r"[\w .-]+", name) or name in {*taken, "feature"}:
        raise StepstoreError(f"{name!r} cannot name a derived site; give a plain word that no site or array has.")
    site, layer = place_of(name, fn, site, layer)
    if not any_model:
        require_own_model(name, fn, run.model.fingerprint, f"that of {run}")
    base = run.sources.pick_site(site)
    if site == getattr(fn, "site", None):
        require_derivation(run, base, getattr(fn, "derivation", ()))
    layers = run.sources.pick_site_layers(base, layer)
    source, rows = run.sources.of_site(base, layers[0]), _trial_rows(run)
    require_one_width(base, layers, run.model)
    values = source.read(rows)
    function = RowFunction.tried_on(values, fn, name)
    return DerivedSite.of(name, base, layers=layers, function=function, n_features=function(values.copy()).shape[1])


def _knows_its_place(fn: object) -> bool:
    """A direction or a probe knows where it was found."""
    return isinstance(getattr(fn, "site", None), str)


def place_of(name: str, fn: Any, site: str | None, layer: Layers) -> tuple[str, Layers]:
    """Check that a function can be derived, and fill in the site and the layer of a direction or probe."""
    if not callable(fn):
        raise StepstoreError(f"A {type(fn).__name__} cannot be called; give a function, a Direction or a Probe.")
    found: Any = fn
    if _knows_its_place(fn):
        site, layer = site or found.site, found.layer if layer is None else layer
        if getattr(fn, "pool", None) == "max":
            warn(f"The probe of {name!r} was fitted to each unit's maximum over steps, and is applied to single steps.")
    if not site:
        raise StepstoreError(f"{name!r} needs a site to be derived from; pass it as `site=`.")
    return site, layer


def require_own_model(name: str, fn: object, fingerprint: str, model: str) -> None:
    if _knows_its_place(fn) and getattr(fn, "fingerprint", None) not in (None, fingerprint):
        raise StepstoreError(
            f"The {type(fn).__name__.lower()} of {name!r} was found in another model than {model}; compute it "
            "from a run of this model, or pass `any_model=True`."
        )


def dropped_features(run: RunReader, site: FeatureSite) -> np.ndarray:
    """Return for each recorded step how many active features the `top` of a stored site has left out."""
    return run.table.read_steps(site.sparse_arrays[2], run.recorded_steps().bounds).values


def derivation_in(run: RunReader, site: Site) -> list[Json]:
    """Return `derivation_of` a site. If a `top` lies behind it, also say whether that cut anything off in this run."""
    derivation = derivation_of(site)
    stored = site.recorded if isinstance(site, DerivedSite) else site
    if isinstance(stored, FeatureSite) and stored.top:
        derivation[0] |= {"top": stored.top, "is_cut": bool(dropped_features(run, stored).any())}
    return derivation


def require_derivation(run: RunReader, site: Site, wanted: Sequence[Json]) -> None:
    """Refuse a site that has the name of the one that a probe was fitted on, but other features.

    `wanted` is from `derivation_in`. It is empty for a site of the model, and in the probes of earlier releases.
    """
    if not wanted:
        return
    if not is_derived_as(site, wanted):
        raise StepstoreError(
            f"{run} derives {site.name!r} with another function or from another site than the probe was fitted on; "
            "derive it in the same way, or fit anew."
        )
    fitted, found = wanted[0], derivation_in(run, site)[0]
    if fitted.get("top") != found.get("top") and (fitted.get("is_cut") or found.get("is_cut")):
        raise StepstoreError(
            f"The probe was fitted on {_kept(fitted)}, and {site.name!r} of {run} is made of {_kept(found)}; record "
            "both with the same `top=`, or fit anew."
        )


def _kept(stored: Json) -> str:
    return f"each row's {stored['top']:,} largest features" if stored.get("is_cut") else "all features"


def require_one_width(base: Site, layers: Sequence[int], sizes: ModelSizes) -> None:
    if len({base.width(sizes, layer) for layer in layers}) > 1:
        raise StepstoreError(f"{base.name} has another width in each layer; derive from one layer at a time.")


def _trial_rows(run: RunReader) -> Rows:
    if not run.table.n_steps.any():
        raise StepstoreError(f"{run} has no step to derive a site from.")
    return run.narrowed(run.table.prompts[run.table.n_steps > 0][:_TRIAL_ROWS]).rows(slice(_TRIAL_ROWS))[:_TRIAL_ROWS]
