"""Comparing two runs on the same token ids, step by step and layer by layer."""

from collections.abc import Mapping, Sequence

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import labelled
from stepstore.analysis.common.evidence import Evidence
from stepstore.analysis.common.first_position import note_first_position
from stepstore.analysis.common.graphs import Part, StepGraph
from stepstore.analysis.common.means import around, ratio_margins
from stepstore.analysis.common.step_bounds import by_length
from stepstore.analysis.common.step_grid import StepGrid
from stepstore.analysis.differences.aligning import AlignedRuns, Beside
from stepstore.analysis.differences.cka import bytes_needed, cka_with_interval
from stepstore.analysis.differences.divergence import Divergence, why_no_divergence
from stepstore.errors import StepstoreError
from stepstore.machine.capacity import usable_cores
from stepstore.messages.notes import warn
from stepstore.reducing.loop import BATCH_BYTES, map_rows
from stepstore.reducing.resources import task_resources
from stepstore.reducing.tasks import lazy_array, once
from stepstore.selection.rows import Selection, TiledRows
from stepstore.selection.steps import Steps, steps_label
from stepstore.store.format.sites import RESID_POST
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of

_ENDS = ("", "_low", "_high")


def compare(
    a: RunLike,
    b: RunLike,
    *,
    site: str = RESID_POST.name,
    layers: Sequence[int] | None = None,
    steps: Steps | None = None,
) -> xr.Dataset:
    """Find where two runs on the same token ids differ, lazily and without a model.

    One run is usually a `replay` of the other, by a base or tuned model, with an adapter, quantised, or under an edit.
    What the two runs cannot both give is left out, with a warning.

    Args:
        a: A run or its path. The result has its numbers of the prompts, and `steps` may name its columns.
        b: The other run. If either is a selection, only the prompts that they share are compared.
        site: The site whose activations are compared.
        layers: The layers to compare. The default is all that both runs recorded. `[]` compares only the predictions.
        steps: As for `dla`.

    Returns:
        `kl` by (prompt, step) is the KL divergence KL(a ‖ b) of the next token in nats, before any temperature.
        `distance` by (prompt, step, layer) is the Euclidean distance of the activations, and `relative_distance` is
        that divided by the mean of their two norms. `mean_kl`, `mean_distance` and `mean_relative_distance` are their
        means over all steps. `cka` by layer is the linear CKA, which is 1 if the activations differ only by a rotation,
        a scale and a shift. The means and `cka` have 95% intervals over prompts, such as from `cka_low` to `cka_high`.

    Examples:
        >>> later = ss.difference_of_means(run, site="resid_post", layer=1, of=["step>=8"], minus=["step<4"])
        >>> edited = ss.replay(run, name="edited", edits=ss.Add(later))
        >>> result = ss.compare(run, edited)
        >>> (result["mean_distance"] > 0.001).values[:2].tolist(), result["kl"].dims
        ([False, True], ('prompt', 'step'))
    """
    runs = AlignedRuns.of(reader_of(a), reader_of(b))
    left_out: list[str] = []
    sources: dict[int, Beside] = {}
    try:
        sources = {} if layers is not None and not np.size(layers) else site_sources(runs, site, layers)
    except StepstoreError as error:
        if layers is not None or site != RESID_POST.name:
            raise
        left_out.append(f"The activations are not compared. {error}")
    if no_divergence := why_no_divergence(runs.a, runs.b):
        left_out.append(no_divergence)
    if no_divergence and not sources:
        raise StepstoreError(" ".join(left_out))
    for note in left_out:
        warn(note)

    grid = StepGrid.of(runs.a, steps)
    if (first_step := grid.selection.span.start) < 0:
        runs.b.select(slice(first_step, None))  # This refuses prompt positions that only the first run has.
    graph, result = StepGraph(runs.a, grid), xr.Dataset(coords=grid.coords)
    if not no_divergence:
        result["kl"] = graph.array(_divergence, Divergence.of(runs))
    if sources and all(source.first.width == source.second.width for source in sources.values()):
        both = graph.array(_distances, sources, layers=list(sources), trailing={"measure": 2})
        result["distance"], result["relative_distance"] = both[..., 0], both[..., 1]
    elif sources:
        warn(f"{site} has another width in {runs.a} than in {runs.b}, so there is no distance.")
    result = result.assign(_means(result, runs.a) | _cka(runs.a, sources, grid.selection))
    return labelled(result, runs.a, "compare", other=runs.b.full_name, site=site, **steps_label(steps))


def site_sources(runs: AlignedRuns, site: str, layers: Sequence[int] | None) -> dict[int, Beside]:
    """Return for each layer the source of both runs' activations. None means the layers that both recorded."""
    a, b = runs.a.sources, runs.b.sources
    if runs.a.model.n_layers != runs.b.model.n_layers:
        raise StepstoreError(f"The models of {a} and {b} differ in depth; compare only their predictions.")
    in_a, in_b = (each.pick_site_layers(each.pick_site(site), layers) for each in (a, b))
    if not (shared := [layer for layer in in_a if layer in in_b]):
        raise StepstoreError(f"{a} and {b} recorded other layers; replay one with the other's `Recording.layers`.")
    return {layer: Beside(a.pick(site, layer), runs.renumbered(b.pick(site, layer))) for layer in shared}


def distances(source: Beside, rows: TiledRows) -> np.ndarray:
    """Return for each row the distance of the two vectors, and that divided by the mean of their norms."""

    def measure(_: slice, values: np.ndarray) -> np.ndarray:
        x, y = source.split(values)
        distance, size = np.linalg.norm(x - y, axis=1), (np.linalg.norm(x, axis=1) + np.linalg.norm(y, axis=1)) / 2
        return np.stack([distance, distance / np.where(size > 0, size, 1)], axis=1)

    return map_rows(measure, source, rows)


def _distances(part: Part, sources: Mapping[int, Beside], layer: int) -> np.ndarray:
    return distances(sources[layer], part.rows)


def _divergence(part: Part, divergence: Divergence) -> np.ndarray:
    with task_resources(usable_cores(), 8 * BATCH_BYTES):
        return divergence.at(part.rows)


def _with_ends(name: str, values: xr.DataArray) -> dict[str, xr.DataArray]:
    return {name + end: values.isel(end=at) for at, end in enumerate(_ENDS)}


def _means(result: xr.Dataset, run: RunReader) -> dict[str, xr.DataArray]:
    """Return the lazy mean of each variable over all its steps, with the ends of its interval."""
    means: dict[str, xr.DataArray] = {}
    for name in map(str, result.data_vars):
        positions, pieces = zip(*by_length(result[[name]]), strict=True)
        sums = da.concatenate([piece[name].sum("step", dtype=float).data for piece in pieces])
        counts = da.concatenate([piece[name].count("step").data for piece in pieces])
        shared = once((run, np.concatenate(positions)))
        mean = lazy_array(_mean_with_interval, sums, counts, shared, shape=(3, *sums.shape[1:]))
        means |= _with_ends(f"mean_{name}", xr.DataArray(mean, dims=("end", *result[name].dims[2:])))
    return means


def _mean_with_interval(sums: np.ndarray, counts: np.ndarray, shared: tuple[RunReader, np.ndarray]) -> np.ndarray:
    """`sums` and `counts` are by prompt and any layer. `shared` has the run, and the positions of those prompts."""
    run, positions = shared
    evidence, out = Evidence(run.table), np.full((3, sums[0].size), np.nan)
    for column, (own_sums, own_counts) in enumerate(zip(np.atleast_2d(sums.T), np.atleast_2d(counts.T), strict=True)):
        if (has_steps := own_counts > 0).any():
            units = evidence.units(positions[has_steps])
            parts, totals = np.bincount(units, own_sums[has_steps]), np.bincount(units, own_counts[has_steps])
            mean = parts.sum() / totals.sum()
            out[:, column] = mean, *around(mean, ratio_margins(parts, totals)).clip(0)
    return out.reshape(3, *sums.shape[1:])


def _cka(run: RunReader, sources: Mapping[int, Beside], selection: Selection) -> dict[str, xr.DataArray]:
    if not sources:
        return {}
    rows = run.sources.tiling.ordered(selection.rows())
    note_first_position(run.table, list(sources.values())[len(sources) // 2], rows)
    with_steps = np.flatnonzero(selection.has_steps)
    units = Evidence(run.table).units(with_steps)[np.searchsorted(run.table.prompts[with_steps], rows.prompt)]
    shared = once((rows, units, len(sources)))
    by_layer = da.stack([lazy_array(_cka_of_layer, once(source), shared, shape=(3,)) for source in sources.values()])
    return _with_ends("cka", xr.DataArray(by_layer, {"layer": list(sources)}, ("layer", "end")))


def _cka_of_layer(source: Beside, shared: tuple[TiledRows, np.ndarray, int]) -> np.ndarray:
    rows, units, n_layers = shared
    with task_resources(n_layers, bytes_needed(source)):
        return cka_with_interval(source, rows, units)
