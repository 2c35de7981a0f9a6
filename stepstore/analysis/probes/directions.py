"""Directions in the space of a site's activations, and finding one as a difference of means."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import dask
import numpy as np

from stepstore.analysis.common.first_position import note_first_position
from stepstore.analysis.probes.read_tokens import first_step_that_differs, hashes_of_read_tokens, have_read_the_same
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.errors import StepstoreError
from stepstore.reducing.pooling import Pooling
from stepstore.reducing.totals import lazy_mean
from stepstore.selection.rows import Rows
from stepstore.selection.selecting import require_rows
from stepstore.selection.steps import Steps
from stepstore.selection.values import as_list, column_in
from stepstore.store.folders.locations import Location
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import edited_site
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.row_function import LinearLayers, linear_layers, plain_array
from stepstore.store.reading.run import RunLike, reader_of

_IN_PROMPT = re.compile(r"\s*(run_)?step\s*(<\s*0\s*$|[<>=!]+\s*-)")
_LONGEST_STEPS = 200
_MOST_ROUNDING, _FLOAT32_ROUNDING = 0.1, 1e-3
"""How far the means of the same rows can lie apart, as a share of their size, in any precision and in float32."""


@dataclass(frozen=True, eq=False)
class Direction:
    """A vector in the space of one site and layer, for the edits `Add` and `Project`.

    Get one from `difference_of_means` or `Probe.direction`, or make your own.

    Examples:
        >>> ss.Direction("resid_post", 1, [0.0, 0.6, 0.8]).save("direction.json")
        >>> ss.Direction.load("direction.json").vector
        array([0. , 0.6, 0.8], dtype=float32)
    """

    site: str
    """The name of the site."""
    layer: int
    """The layer, counted from 0."""
    vector: np.ndarray
    """One number for each unit. It may be given as a torch tensor."""
    fingerprint: str | None = None
    """The fingerprint of the model that it was found in. If it is set, an edit refuses any other model."""
    origin: Json | None = field(default=None, compare=False)
    """How it was found, such as its `method` and `run`. A run that is edited with it records this."""

    def __post_init__(self) -> None:
        edited_site(self.site)
        object.__setattr__(self, "vector", np.array(plain_array(self.vector), np.float32))
        if self.origin is not None:  # It goes into a run's attributes, so it must be JSON.
            object.__setattr__(self, "origin", json.loads(json.dumps(dict(self.origin), default=str)))
        if self.vector.ndim != 1 or not np.isfinite(self.vector).all():
            raise StepstoreError("A direction must be one vector of finite numbers; check how it was computed.")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return how far (row, unit) activations reach along the direction, as a function for `Run.derive`.

        The vector is scaled to length 1 for this.
        """
        require_width("direction", len(self.vector), values)
        require_length(self.vector)
        return np.asarray(values @ _as_layers(self)[0][0])

    def save(self, path: Location) -> None:
        """Write the direction to the JSON file `path`."""
        save_json(path, "direction", asdict(self))

    @classmethod
    def load(cls, path: Location) -> "Direction":
        """Read a direction from the JSON file `path`."""
        with loading_json(path, "direction") as fields:
            origin = (fields.pop("origin", None) or {}) | {"file": Path(path).name}
            return cls(**fields, origin=origin)


@linear_layers.register
def _as_layers(direction: Direction) -> LinearLayers:
    length = np.linalg.norm(direction.vector.astype(float)) or 1.0
    return [((direction.vector / length)[:, None], np.zeros(1))]


def require_length(vector: np.ndarray) -> None:
    if not vector.any():
        raise StepstoreError("The direction is all zeros, so nothing lies along it; give another.")


def require_width(what: str, width: int, values: np.ndarray) -> None:
    if values.shape[-1] != width:
        raise StepstoreError(
            f"The {what} has {width} units, and the site has {values.shape[-1]}; use it on its own site."
        )


def difference_of_means(
    run: RunLike,
    *,
    site: str,
    layer: int,
    of: Sequence[str],
    minus: Sequence[str],
    steps: Steps | None = None,
    pool: str | None = None,
    pool_by: str | None = None,
) -> Direction:
    """Find the direction from one set of steps to another. This is not lazy.

    Args:
        run: A run or its path.
        site: The site whose activations are averaged.
        layer: The layer of that site.
        of: Conditions that select the first set of steps. They can name any target of `probe`.
        minus: Conditions that select the second set.
        steps: The steps that both sets are selected from, as for `probe`. If a condition names a negative step,
            `role` or `turn`, the default is `all`.
        pool: As for `probe`. The steps of each set are pooled first, so that long texts count no more than others.
        pool_by: As for `probe`.

    Returns:
        The mean activation of the first set minus that of the second. Sets that have read the same tokens are refused.

    Examples:
        >>> later = ss.difference_of_means(run, site="resid_post", layer=1, of=["step>=8"], minus=["step<4"])
        >>> later.vector.shape == run["resid_post"].shape[-1:]
        True
    """
    reader = reader_of(run)
    found, layer = reader.sources.pick_place(edited_site(site).name, layer)
    source = reader.sources.of_site(found, layer)
    if steps is None and any(_IN_PROMPT.match(str(condition)) for condition in (*as_list(of), *as_list(minus))):
        steps = "all"
    named = {"of": as_list(of), "minus": as_list(minus)}
    about = [column_in(condition) for conditions in named.values() for condition in conditions]
    poolings = [
        Pooling.of(reader, steps, pool, pool_by, where=each, about=about, sites=[found]) for each in named.values()
    ]
    for pooling in poolings:
        require_rows(reader, pooling.selection, steps)
    sides = [each.rows_read() for each in poolings]
    first, second = dask.compute(*(lazy_mean(each.over(source), each.rows()) for each in poolings))
    _require_a_difference(reader, sides, first, second)
    for side in sides:
        note_first_position(reader.table, source, side)
    options = {name: textwrap.shorten(text, _LONGEST_STEPS) for name, text in poolings[0].labels.items()}
    origin = {"method": "difference_of_means", "run": reader.full_name, **named, **options}
    return Direction(site, layer, first - second, reader.model.fingerprint, origin)


def _require_a_difference(run: RunReader, sides: Sequence[Rows], first: np.ndarray, second: np.ndarray) -> None:
    """Refuse two means that differ only by rounding."""
    difference, size = np.linalg.norm(first - second), np.linalg.norm(first)
    if difference > _MOST_ROUNDING * size:
        return
    hashes = hashes_of_read_tokens(run.table)
    is_exact = run.model.dtype == "float32" and not run.model.quantize
    if have_read_the_same(run.table, hashes, *sides) and (not is_exact or difference <= _FLOAT32_ROUNDING * size):
        step = first_step_that_differs(run.table, hashes, *sides)
        remedy = "no later step reads a difference either, so choose other conditions"
        if step is not None:
            remedy = f"step {step} is the first to read a difference, so give the steps '{step}' or '{step}:'"
        raise StepstoreError(f"Both sides have read the same tokens, so their means differ only by rounding; {remedy}.")
    if difference <= np.finfo(np.float32).eps * size:
        raise StepstoreError("Both sides have the same mean at this site; choose other conditions, steps or layers.")
