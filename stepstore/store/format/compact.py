"""Which layers of the residual stream a compact run stores. Its reader adds up the others from their terms."""

from collections.abc import Collection, Sequence

from stepstore.store.format.sites import ATTN_OUT, EMBED, MLP_OUT, RESID_MID, RESID_POST, Site

TERMS = {RESID_MID: (ATTN_OUT,), RESID_POST: (ATTN_OUT, MLP_OUT)}
"""What is added to the stream that enters a layer, to give each site that is a sum."""
KEPT_ARRAYS = {site: f"kept_{site.name}" for site in TERMS}
"""The arrays that hold such a site at a few layers only. Another name keeps plain Zarr readers from being misled."""
_LAYERS_APART = 6  # A layer of the stream then costs 6 chunks to read on average, and the stream 5% of the run's size.


def summed_layers(
    sites: Collection[Site], layers: Sequence[int], n_layers: int, edited: Collection[int]
) -> dict[Site, list[int]]:
    """Return the layers at which each site is summed and not stored. At `edited` layers an edit changed the stream."""

    def can_sum(site: Site, layer: int) -> bool:
        has_entering = RESID_POST in sites and layer - 1 in layers if layer else EMBED in sites
        return has_entering and layer not in edited and all(term in sites for term in TERMS[site])

    starting_points = {n_layers - 1, *range(n_layers - 1, _LAYERS_APART - 2, -_LAYERS_APART)}
    summed = {
        site: [
            layer for layer in layers if can_sum(site, layer) and (site != RESID_POST or layer not in starting_points)
        ]
        for site in TERMS
        if site in sites
    }
    return {site: found for site, found in summed.items() if found}
