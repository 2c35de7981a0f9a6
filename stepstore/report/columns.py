"""A run's columns as the page shows and searches them."""

import numpy as np
import pandas as pd

from stepstore.selection.columns import BUILT_IN_PREFIX, Column
from stepstore.selection.rows import Selection
from stepstore.selection.structure import STRUCTURE_COLUMNS
from stepstore.selection.values import as_cells, holds_quantities
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader

_LONGEST_LABEL = 300
COUNTS = ("words", "n_steps", "n_input", "repeat", "answer_words", "answer_step", "missed")
"""The built-in columns that hold numbers or flags."""


def step_columns(run: RunReader) -> dict[str, Column]:
    """Return the labels of steps, and the turns, roles and sentences, by the names that the page gives them."""
    table = run.table
    columns = {name: Column(name, is_users=True, is_by_step=True) for name in table.step_labels}
    for name in () if run.lacks_weights else STRUCTURE_COLUMNS:
        is_taken = name in columns or table.own_column(name)
        columns[BUILT_IN_PREFIX + name if is_taken else name] = Column(name, is_users=False, is_by_step=True)
    return columns


def quantity_columns(run: RunReader) -> list[str]:
    """Name the columns whose cells the search compares as numbers, so that 1 equals 1.0, and true equals yes."""
    counts = [name for name in run.table.built_in_columns if name in COUNTS]
    own = [name for name, values in run.table.read_own_columns().items() if holds_quantities(values)]
    return [*counts, *own, *(name for name, column in step_columns(run).items() if _is_numeric(run, column))]


def _is_numeric(run: RunReader, column: Column) -> bool:
    return run.table.step_labels[column.name].dtype.kind in "biuf" if column.is_users else column.name != "role"


def step_labels(run: RunReader, selection: Selection) -> dict[int, Json]:
    """Give each prompt's columns of steps. A column is a list of (step, text), for each step at which it changes."""
    rows = selection.rows()
    labels: dict[int, Json] = {prompt: {} for prompt in run.table.prompts.tolist()}
    for name, column in step_columns(run).items() if len(rows) else ():
        values = run.table.step_values(column, rows)
        codes = pd.factorize(values)[0]
        changes = np.flatnonzero(np.append(True, (np.diff(codes) != 0) | (np.diff(rows.prompt) != 0)))
        places = zip(rows.prompt[changes].tolist(), rows.step[changes].tolist(), strict=True)
        for (prompt, step), cell in zip(places, as_cells(values[changes]), strict=True):
            labels[prompt].setdefault(name, []).append((step, cell[:_LONGEST_LABEL]))
    return labels
