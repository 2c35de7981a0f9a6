"""Listing what a store holds, without reading any activations."""

import pandas as pd

from stepstore.store.folders.locations import Location
from stepstore.store.format import catalog
from stepstore.store.reading.reader import RunReader
from stepstore.text.formatting import format_edit

_COLUMNS = ["model", "run", "prompts", "committed", "steps", "sites", "layers", "logits", "edits", "path"]


def info(path: Location) -> pd.DataFrame:
    """List the runs at a path, finished or not. This reads only metadata.

    Args:
        path: A store, a model's folder in it, or one run.

    Returns:
        A table with one row for each run. `committed` counts the prompts that are done, and `edits` the edited places.
        `description` has the model, settings, edits and arrays as text to print.

    Examples:
        >>> ss.info("store")[["model", "run", "prompts", "committed", "logits"]]
                           model   run  prompts  committed logits
        0  SmolLM2-135M-Instruct  main       16         16   full
    """
    rows = []
    for folder in catalog.find_runs(catalog.locate(path)):
        run = RunReader.open(folder)
        counts = run.table.n_planned, len(run.table), int(run.table.n_steps.sum())
        recorded = [site.name for site in run.sources.sites], run.settings.layers, run.settings.logits
        rows.append(
            (folder.parent.name, folder.name, *counts, *recorded, len(run.edits), str(folder), _description(run))
        )
    return pd.DataFrame(rows, columns=[*_COLUMNS, "description"])


def _description(run: RunReader) -> str:
    lines = [f"Model: {run.model.describe()}", f"Settings: {run.settings.describe()}"]
    lines += [f"Edit: {format_edit(edit)}" for edit in run.edits]
    lines.append("Arrays:")
    arrays = run.sources.arrays
    for name, spec in (*arrays.specs.items(), *arrays.prefill_specs.items()):
        if spec.dims != (name,):  # Coordinates are left out.
            sizes = dict(zip(spec.dims, spec.shape, strict=True)) | {"prompt": len(run.table)}
            shape = ", ".join(f"{dim}: {size}" for dim, size in sizes.items())
            lines.append(f"  {spec.name:<14} ({shape}){', derived' if arrays.is_derived(spec) else ''}")
    return "\n".join(lines)
