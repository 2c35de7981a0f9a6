"""Listing what a store holds, without reading any activations."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.selection.columns import fold, missing_column
from stepstore.selection.values import as_list, matches
from stepstore.store.folders.base import Folder
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import Json
from stepstore.store.format.layout import own_name
from stepstore.store.reading.joined import JOINER, JoinedReader, runs_among
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, open_run_in, reader_of, run_if_joined
from stepstore.text.formatting import format_edit

_COMPARED = ("model", "run", "prompts", "committed", "steps", "logits", "edits", "created", "parent", "note")
_COLUMNS = [
    *("model", "run", "prompts", "committed", "steps", "sites", "layers", "logits", "edits", "path", "description"),
    *("created", "parent", "note", "labels"),
]
# A minus counts as a sign only after an x, as in the names of a sweep. In `gpt-2` it does not.
_NUMBER = re.compile(r"((?<=x)-?\d+(?:\.\d+)?|\d+(?:\.\d+)?)")
_ON_TIME = re.compile(r"(\s*created\s*[<>=!]+\s*)(\d[-\d]*(?:[T ][:\d]+)?)[.\d]*(?:Z|\+00:00)?\s*", re.IGNORECASE)


def info(path: RunLike, *, where: str | Sequence[str] = (), note: str | None = None) -> pd.DataFrame:
    """List the runs at a path, finished or not. This reads only metadata.

    Args:
        path: A store, a model's folder in it, or one run.
        where: Conditions on the table's columns, such as `"parent=main"` or `"created>=2026-07-01"`.
        note: List only the runs whose note contains this text, in any letter case.

    Returns:
        A table with one row for each run, with `x2` before `x10`. `committed` counts the prompts that are done, and
        `edits` the edited places. `created` is in UTC. `parent` is the run that it was made from, as `MODEL/RUN` if
        that is of another model. `description` has the model, settings, edits and arrays as text to print.

    Examples:
        >>> ss.info("store")[["model", "run", "prompts", "committed", "logits"]]
                           model   run  prompts  committed logits
        0  SmolLM2-135M-Instruct  main       16         16   full
    """
    if isinstance(path := run_if_joined(path, partial=True), Run):
        runs = [path._reader]
    else:
        runs = list(map(RunReader.open, catalog.find_runs(catalog.locate(path))))
    runs.sort(key=lambda run: (_naturally(run.model_name), _naturally(run.name)))
    parents = _Parents(runs)
    table = pd.DataFrame([_row(run, parents.of(run)) for run in runs], columns=_COLUMNS)
    kept = np.array([(note or "").casefold() in text.casefold() for text in table["note"]], bool)
    for condition in as_list(where):
        kept &= _meeting(table, condition)
    return table[kept].reset_index(drop=True)


def _naturally(name: str) -> list[Any]:
    """Return a key that sorts the numbers in names by their size."""
    return [float(piece) if place % 2 else piece.casefold() for place, piece in enumerate(_NUMBER.split(name))]


def _meeting(table: pd.DataFrame, condition: str) -> np.ndarray:
    """Test a condition. A time is compared only as finely as it was typed, so that a date means its whole day."""
    if typed := _ON_TIME.fullmatch(str(condition)):
        time = typed[2].upper().replace("T", " ")
        condition, table = typed[1] + time, table.assign(created=[each[: len(time)] for each in table["created"]])
    return matches(condition, lambda name: _column(table, name))


def _column(table: pd.DataFrame, name: str) -> np.ndarray:
    if fold(name) not in _COMPARED:
        raise missing_column(name, _COMPARED, "The list of runs")
    cells = table[fold(name)]
    return np.asarray(cells.to_numpy() if cells.dtype.kind in "iu" else cells.astype(str).to_numpy(object))


class _Parents:
    """Finds what the run that another was made from is called today."""

    def __init__(self, runs: Sequence[RunReader]) -> None:
        self._opened = {(run.full_name, run.groups[0].identity) for run in runs}
        self._listings: dict[str, dict[str, Json]] = {}

    def of(self, run: RunReader) -> str:
        provenance = run.attributes.provenance
        name, identity = provenance.parent or "", provenance.parent_identity
        if identity and (name, identity) not in self._opened:
            listed = self._listing(run.folder.parent.parent)
            alike = [path for path, attrs in listed.items() if attrs.get("identity") == identity]
            if alike and name not in alike:
                name = alike[0]
            elif _created(listed.get(name, {})) > (provenance.created or ""):  # A later run has taken its name.
                name += " (removed)"
        return name.removeprefix(f"{run.model_name}/")

    def _listing(self, store: Folder) -> dict[str, Json]:
        """Return the attributes of each run that a store's metadata lists."""
        if store.location not in self._listings:
            self._listings[store.location] = {}
            with suppress(StepstoreError, OSError, *records.MALFORMED):
                nodes = (records.read_outline(store) or records.Outline()).nodes
                groups = (path for path in nodes if path.count("/") == 1)
                self._listings[store.location] = {path: json.loads(bytes(nodes[path]))["attributes"] for path in groups}
        return self._listings[store.location]


def open_parent(run: RunReader) -> RunReader | None:
    """Open the run that a stored one was made from, if it is still beside it."""
    name, model = _Parents(()).of(run), run.folder.parent
    with suppress(StepstoreError):
        for part in name.split(JOINER):
            catalog.check_name("run", part)
        parts = [reader_of(open_run_in(each, False)) for each in runs_among(name, model.__truediv__) or [model / name]]
        return JoinedReader(parts) if parts[1:] else parts[0]
    return None


def _created(attrs: Json) -> str:
    provenance = attrs.get("provenance")
    return str(provenance.get("created") or "") if isinstance(provenance, dict) else ""


def _row(run: RunReader, parent: str) -> dict[str, Any]:
    provenance = run.attributes.provenance
    sites = [*(site.name for site in run.sources.sites), *run.settings.derive]
    if run.settings.dla:
        sites.append("dla")
    row = {
        "model": run.model_name,
        "run": run.name,
        "prompts": run.table.n_planned,
        "committed": len(run.table),
        "steps": int(run.table.n_steps.sum()),
        "sites": sites,
        "layers": run.settings.layers,
        "logits": run.settings.logits,
        "edits": len(run.edits),
        "path": str(run),
        "created": (provenance.created or "")[: len("2026-07-01T12:00:00")].replace("T", " "),
        "parent": parent,
        "note": provenance.note or "",
        "labels": list(run.table.labels),
    }
    return row | {"description": _description(run, row)}


def _description(run: RunReader, row: Mapping[str, Any]) -> str:
    lines = [f"Model: {run.model.describe()}", f"Settings: {run.settings.describe()}"]
    facts = {"Created": row["created"] and f"{row['created']} UTC", "Made from": row["parent"], "Note": row["note"]}
    lines += [f"{name}: {text}" for name, text in (facts | {"Labels": ", ".join(row["labels"])}).items() if text]
    if gradient := run.settings.gradient:
        lines.append(f"Effects on: {format_edit({name: value or None for name, value in gradient.items()})}")
    lines += [
        f"Pooled: {name}, {how} of each {run.settings.pool_by or 'text'}" for name, how in run.settings.pool.items()
    ]
    for name, site in run.settings.feature_sites.items():
        kept = f", of which the {site.top:,} largest are kept" if site.top else ""
        lines.append(f"Derived: {name}, {site.n_features:,} features of {site.base.name}{kept}")
    lines += [f"Edit: {format_edit(edit)}" for edit in run.edits]
    lines.append("Arrays:")
    arrays = run.sources.arrays
    ours = [*arrays.specs.values(), *arrays.prefill_specs.values()]
    for spec in (*ours, *(spec for spec, _ in run.column_arrays())):
        if spec.dims != (own_name(spec),):  # Coordinates are left out.
            sizes = dict(zip(spec.dims, spec.shape, strict=True)) | {"prompt": len(run.table)}
            shape = ", ".join(f"{dim}: {size}" for dim, size in sizes.items())
            lines.append(
                f"  {spec.name:<14} ({shape}){', derived' if spec in ours and arrays.is_derived(spec) else ''}"
            )
    return "\n".join(lines)
