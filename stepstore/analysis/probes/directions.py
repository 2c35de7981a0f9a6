"""Directions in a site's space, and the means of stored activations that give them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import dask
import numpy as np

from stepstore.analysis.common.graphs import BATCH_BYTES, once
from stepstore.analysis.probes.samples import row_values
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.columns import matches
from stepstore.errors import StepstoreError, require_choice
from stepstore.store.folders.locations import Location
from stepstore.store.format.group import Group
from stepstore.store.format.layout import SITES
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows, read_rows
from stepstore.store.reading.run import RunLike, reader_of


@dataclass(frozen=True, eq=False)
class Direction:
    site: str
    layer: int
    vector: np.ndarray
    fingerprint: str | None = None
    """Of the model that it belongs to. An edit refuses any other."""

    def __post_init__(self) -> None:
        require_choice("site", self.site, SITES)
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
    layer = reader.pick_place(site, layer)
    first, second = dask.compute(*(lazy_mean(reader, site, layer, rows_where(reader, c)) for c in (of, minus)))
    return Direction(site, layer, first - second, reader.model["fingerprint"])


def rows_where(run: RunReader, conditions: str | Sequence[str]) -> Rows:
    rows, conditions = run.rows(), [conditions] if isinstance(conditions, str) else conditions
    for condition in conditions:
        rows = rows[matches(condition, partial(row_values, run, rows))]
    if not len(rows):
        raise StepstoreError(f"No step of {run} has {' and '.join(conditions)}; loosen the condition.")
    return rows


def lazy_mean(run: RunReader, site: str, layer: int, rows: Rows) -> object:
    index, width = run.layer_index(site, layer), run.site_width(site, layer)
    return dask.delayed(_mean)(once(run.group), site, index, once(rows))[:width]


def _mean(group: Group, site: str, index: int | None, rows: Rows) -> np.ndarray:
    batches = rows.batches(BATCH_BYTES // (4 * group.specs[site].shape[-1]))
    sums = [read_rows(group, site, rows[batch], index).sum(axis=0, dtype=np.float64) for batch in batches]
    return np.asarray(np.sum(sums, axis=0) / len(rows))
