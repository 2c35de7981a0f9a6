"""Which layers of the residual stream a compact run stores. Its reader adds up the others from their terms."""

from stepstore.store.format.attributes import RunOutline
from stepstore.store.format.sites import ATTN_OUT, EMBED, MLP_OUT, RESID_MID, RESID_POST, Site

TERMS = {RESID_MID: (ATTN_OUT,), RESID_POST: (ATTN_OUT, MLP_OUT)}
"""What is added to the stream that enters a layer, to give each site that is a sum."""
KEPT_ARRAYS = {site: f"kept_{site.name}" for site in TERMS}
"""The arrays that hold such a site at a few layers only. Another name keeps plain Zarr readers from being misled."""
_LAYERS_APART = 6  # A layer of the stream then costs 6 chunks to read on average, and the stream 5% of the run's size.


def summed_layers(site: Site, run: RunOutline) -> list[int]:
    """Return the layers at which a site is summed and not stored."""
    sites, layers = run.settings.sites, run.settings.layers
    last = run.model.n_layers - 1
    if not (run.settings.compact and run.summation.order and site in TERMS):
        return []
    if any(needed.name not in sites for needed in (site, *TERMS[site])):
        return []

    def has_entering_stream(layer: int) -> bool:
        if layer == 0:
            return EMBED.name in sites
        return RESID_POST.name in sites and layer - 1 in layers

    stored = set(run.edited_layers)
    if site == RESID_POST:  # The sums start from these layers.
        stored |= {last, *range(last, _LAYERS_APART - 2, -_LAYERS_APART)}
    return [layer for layer in layers if layer not in stored and has_entering_stream(layer)]


def kept_layers(site: Site, run: RunOutline) -> list[int]:
    """Return the layers of a site's array among `KEPT_ARRAYS`."""
    settings = run.settings
    last = run.model.n_layers - 1
    summed = summed_layers(site, run)
    kept = [layer for layer in settings.layers if layer not in summed] if summed else []
    is_last_recorded = site.name in settings.sites and last in settings.layers
    if site == RESID_POST and settings.logits == "full" and not is_last_recorded:  # The logits come from this layer.
        kept.append(last)
    return kept
