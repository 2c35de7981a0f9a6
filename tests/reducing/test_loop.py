"""Maps and reducers give NumPy's answer, however their rows are divided into batches and tasks."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest

from stepstore.reducing import loop, tasks
from stepstore.reducing.extremes import Rule, Strongest
from stepstore.reducing.totals import Totals
from stepstore.selection.rows import Rows, TiledRows


@dataclass(frozen=True)
class InMemory:
    values: np.ndarray
    """By prompt, step and unit. Negative steps count from the end."""

    @property
    def width(self):
        return self.values.shape[2]

    def read(self, rows, units=None):
        return self.values[rows.prompt, rows.step]


@pytest.fixture(params=range(4))
def case(request, monkeypatch):
    """A source, some of its rows in tiles of uneven sizes, and their values. Batches and tasks are small."""
    random = np.random.default_rng(request.param)
    monkeypatch.setattr(loop, "BATCH_BYTES", int(random.integers(1, 2000)))
    monkeypatch.setattr(tasks, "FEWEST_TASK_VALUES", 1)
    monkeypatch.setattr(tasks, "usable_cores", lambda: 1 + request.param)
    monkeypatch.setattr(Strongest, "fewest_rows", 1)
    # The means differ between prompts, so that a merge with wrong weights shows.
    source = InMemory((random.normal(size=(30, 12, 5)) + random.normal(size=(30, 1, 5))).astype(np.float32))
    prompt, step = np.nonzero(random.random((30, 12)) < 0.7)
    rows = TiledRows(prompt, step - 4, np.sort(random.integers(0, 40, len(prompt))))
    return source, rows, source.read(rows)


def test_a_map_sees_each_row_once_with_its_place(case):
    source, rows, values = case
    found = loop.map_rows(lambda places, batch: batch.sum(axis=1) + rows.step[places], source, rows)
    np.testing.assert_allclose(found, values.sum(axis=1) + rows.step, atol=1e-5)


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_totals_equal_those_of_pandas(case, how):
    source, rows, values = case
    found = tasks.reduce_lazily(partial(Totals, how, rows.prompt % 7, 7, 5), source, rows).compute()
    np.testing.assert_allclose(found, pd.DataFrame(values).groupby(rows.prompt % 7).agg(how), atol=1e-4)


@pytest.mark.parametrize("one_of_each_text", [False, True])
def test_the_strongest_values_are_those_of_a_full_sort(case, one_of_each_text):
    source, rows, values = case
    rule = Rule(6, "negative", -np.inf, one_of_each_text)
    found = tasks.reduce_lazily(partial(Strongest, rule, rows, 5), source, rows).compute()
    for unit in range(5):
        table = pd.DataFrame({"prompt": rows.prompt, "step": rows.step, "value": values[:, unit]}).sort_values("value")
        expected = (table.drop_duplicates("prompt") if one_of_each_text else table).head(6)
        best = Rows.of_keys(found.row[found.column == unit])
        assert [best.prompt.tolist(), best.step.tolist()] == expected[["prompt", "step"]].to_numpy().T.tolist()
