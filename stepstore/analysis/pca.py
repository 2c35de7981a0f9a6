"""Principal components of a site, fitted in batches by scikit-learn."""

import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import labelled
from stepstore.analysis.common.first_position import note_first_position
from stepstore.analysis.common.graphs import Part, StepGraph
from stepstore.analysis.common.step_grid import GRID, StepAxis
from stepstore.analysis.probes.predictors import Network
from stepstore.arguments.checks import require_positive
from stepstore.errors import StepstoreError
from stepstore.messages.progress import progress_bar
from stepstore.reducing.pooling import Pooling, lazy_by_prompt, pool_label
from stepstore.selection.rows import Rows
from stepstore.selection.steps import Steps, steps_label
from stepstore.store.format.sites import Site
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource, read_in_batches

# IncrementalPCA forgets after each batch whatever lies outside its components. Spare ones keep the first accurate.
_SPARE_COMPONENTS = 128


def pca(
    run: RunLike,
    *,
    site: str,
    layer: int | None = None,
    components: int = 2,
    steps: Steps | None = None,
    pool: str | None = None,
) -> xr.Dataset:
    """Find the principal components of a site. The fit reads it now, in bounded memory, and the projections are lazy.

    Args:
        run: A run or its path.
        site: The site to read.
        layer: The layer to read. It may be left out if the site has only one.
        components: How many components to find.
        steps: As for `probe`.
        pool: As for `probe`.

    Returns:
        The projection `value` by (prompt, step, component), without `step` if the steps are pooled. Also each
        component's `loading` by unit and the fraction of variance `explained`, and each unit's `mean`.

    Examples:
        >>> found = ss.pca(run, site="resid_post", layer=1)
        >>> found["value"].dims, found["loading"].dims
        (('prompt', 'step', 'component'), ('component', 'unit'))
    """
    require_positive(components=components)
    reader = reader_of(run)
    place, pooling = reader.pick_place(site, layer), Pooling.of(reader, steps, pool)
    source, rows = reader.source(*place), pooling.rows()
    if components > (most := min(source.width, len(rows) - 1)):
        raise StepstoreError(
            f"{len(rows)} rows of {source.width} units have at most {max(0, most)} components; ask for fewer, or use "
            "more rows."
        )
    if pool:
        pooling.note_first_position(reader, source)
    else:
        note_first_position(reader, source, rows)
    loading, explained, mean = _fit(pooling.over(source), rows, components)
    project = Network([(loading.T, -mean @ loading.T)])
    result = xr.Dataset(
        {"explained": ("component", explained), "loading": (("component", "unit"), loading), "mean": ("unit", mean)},
        {"component": range(components), "unit": range(source.width)},
    )
    options = {**steps_label(steps), **pool_label(pool)}
    result = labelled(result, reader, "pca", site=site, layer=place[1], n_rows=len(rows), **options)
    if pool:
        return result.assign(value=lazy_by_prompt(pooling, source, project, component=components))
    axis = StepAxis.of(reader, steps)
    value = StepGraph(reader, axis).array(_projected, place, project, trailing=(components,))
    grid = {"prompt": reader.prompts, "step": axis.steps}
    return axis.noted_in(result.assign(value=xr.DataArray(value, grid, (*GRID, "component"))))


def _fit(source: RowSource, rows: Rows, n_components: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from sklearn.decomposition import IncrementalPCA

    model = IncrementalPCA(min(n_components + _SPARE_COMPONENTS, source.width, len(rows)), copy=False)
    with progress_bar("Fitting", len(rows), show=len(rows) * source.width > 1 << 26) as advance:
        for _, values in read_in_batches(source, rows, fewest_rows=2 * model.n_components):
            with np.errstate(invalid="ignore"):
                model.partial_fit(values.astype(float))
            advance(len(values))
    if not model.var_.any():
        raise StepstoreError("These rows are all the same, so they have no components; choose other steps or sites.")
    return model.components_[:n_components], model.explained_variance_ratio_[:n_components], model.mean_


def _projected(part: Part, place: tuple[Site, int], project: Network) -> np.ndarray:
    return np.concatenate([project(values) for _, values in read_in_batches(part.run.source(*place), part.rows)])
