"""Directions in a site's space, and the means of stored activations that give them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import dask
import numpy as np

from stepstore.analysis.common.graphs import once
from stepstore.analysis.probes.samples import row_values
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.columns import matches
from stepstore.errors import StepstoreError
from stepstore.sites import site_named
from stepstore.store.folders.locations import Location
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource, read_in_batches


@dataclass(frozen=True, eq=False)
class Direction:
    site: str
    layer: int
    vector: np.ndarray
    fingerprint: str | None = None
    """Of the model that it belongs to. An edit refuses any other."""

    def __post_init__(self) -> None:
        site_named(self.site)
        object.__setattr__(self, "vector", np.asarray(self.vector, np.float32))
        if self.vector.ndim != 1 or not np.isfinite(self.vector).all():
            raise StepstoreError("A direction must be one vector of finite numbers; check how it was computed.")

    def save(self, path: Location) -> None:
        save_json(path, "direction", asdict(self))

    @classmethod
    def load(cls, path: Location) -> "Direction":
        with loading_json(path, "direction") as fields:
            return cls(**fields)


def difference_of_means(run: RunLike, *, site: str, layer: int, of: Sequence[str], minus: Sequence[str]) -> Direction:
    """Read the mean activation of the steps that meet all conditions `of`, minus that of those that meet `minus`.

    Conditions are on a probe's targets, as in `of=["remaining>=1", "remaining<=3"], minus=["remaining>=12"]`.
    """
    reader = reader_of(run)
    found, layer = reader.pick_place(site, layer)
    source = reader.source(found, layer)
    first, second = dask.compute(*(lazy_mean(source, rows_where(reader, side)) for side in (of, minus)))
    return Direction(site, layer, first - second, reader.model.fingerprint)


def rows_where(run: RunReader, conditions: str | Sequence[str]) -> Rows:
    rows, conditions = run.rows(), [conditions] if isinstance(conditions, str) else conditions
    for condition in conditions:
        rows = rows[matches(condition, partial(row_values, run, rows))]
    if not len(rows):
        raise StepstoreError(f"No step of {run} has {' and '.join(conditions)}; loosen the condition.")
    return rows


def lazy_mean(source: RowSource, rows: Rows) -> object:
    """Return a Dask task that averages a source over some rows, giving one value for each unit."""
    return dask.delayed(_mean)(once(source), once(rows))


def _mean(source: RowSource, rows: Rows) -> np.ndarray:
    sums = [values.sum(axis=0, dtype=np.float64) for _, values in read_in_batches(source, rows)]
    return np.asarray(np.sum(sums, axis=0) / len(rows))
