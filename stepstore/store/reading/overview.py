"""What a store holds, from its metadata alone."""

import pandas as pd

from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format import catalog
from stepstore.store.format.group import open_group
from stepstore.store.reading.reader import RunReader

_COLUMNS = ["model", "run", "prompts", "committed", "steps", "sites", "layers", "logits", "edits", "path"]


def info(path: Location) -> pd.DataFrame:
    """One row for each run of a store, model or run, finished or not."""
    rows = []
    for folder in catalog.find_runs(open_folder(path)):
        run = RunReader(open_group(folder))
        counts = len(run.committed), len(run.prompts), int(run.n_steps.sum())
        recorded = [site.name for site in run.sites], run.settings.layers, run.settings.logits
        rows.append((folder.parent.name, folder.name, *counts, *recorded, len(run.edits), str(folder)))
    return pd.DataFrame(rows, columns=_COLUMNS)
