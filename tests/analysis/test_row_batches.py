"""Batches of rows for training, as a DataLoader gives them."""

import numpy as np
import pytest
import torch

import stepstore as ss

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module", params=[0, 2], ids="{} workers".format)
def epoch(request, run):
    """The prompt, step and values of every row of one epoch, in the order in which they came."""
    loaded = list(torch.utils.data.DataLoader(row_batches(run), batch_size=None, num_workers=request.param))
    return [torch.cat([batch[key] for batch in loaded]).numpy() for key in ("prompt", "step", "values")]


def row_batches(run):
    return ss.RowBatches(run, site="mlp_out", layer=1, batch_size=16, buffer_bytes=8000)


def test_every_row_comes_once(run, epoch):
    prompt, step, values = epoch
    assert len(set(zip(prompt, step, strict=True))) == len(prompt) == run["n_steps"].sum()
    np.testing.assert_array_equal(values, run["mlp_out"].to_numpy()[prompt, step, 1])


def test_the_rows_are_shuffled(epoch):
    _, step, _ = epoch
    assert (np.diff(step) != 1).mean() > 0.7


def test_another_epoch_has_another_order(run, epoch):
    batches, (_, _, values) = row_batches(run), epoch
    batches.set_epoch(1)
    assert not np.array_equal(next(iter(batches))["values"], values[:16])


def test_steps_that_no_text_has_are_refused(run):
    with pytest.raises(ss.StepstoreError, match="has the steps 'step>999'"):
        ss.RowBatches(run, site="mlp_out", layer=1, steps="step>999")
