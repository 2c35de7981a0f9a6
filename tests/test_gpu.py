"""What only a CUDA device can show."""

import numpy as np
import pytest
import tiny
import torch
from helpers import assert_matches_plain_passes, assert_same_run, record

import stepstore as ss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_capture_equals_the_cpu(tmp_path, family):
    assert_matches_plain_passes(record(tmp_path, tiny.build(family).cuda(), temperature=1.0), tiny.build(family), 1e-3)


def test_cuda_graphs_capture_and_edit(tmp_path, model_folder):
    run = record(tmp_path, ss.ModelSpec(model_folder, device="cuda"))
    edit, options = ss.Scale(ss.Target("attn_out", 1, [3]), 5), {"recording": ss.Recording()}
    compiled = ss.intervene(run, edit, name="graphs", compute=ss.Compute(compile=True), **options)
    assert_same_run(compiled, ss.intervene(run, edit, name="eager", **options), 1e-3)


def test_one_worker_for_each_gpu(tmp_path, model_folder):
    assert_matches_plain_passes(record(tmp_path, model_folder, workers=torch.cuda.device_count()), tiny.build(), 1e-3)


def test_fine_tuning_equals_the_cpu(tmp_path, model_folder):
    pairs = [{"prompt": prompt, "completion": "The dog"} for prompt in tiny.PROMPTS]
    losses = []
    for device in ("cpu", "cuda"):
        folder = ss.finetune(pairs, tmp_path / device, model=ss.ModelSpec(model_folder, device=device))
        losses.append(np.loadtxt(folder / "losses.csv", delimiter=",", skiprows=1))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_mlp_probes_equal_the_cpu(run):
    on_gpu, on_cpu = (ss.probe(run, kind="mlp", layers=[1], device=device)["r2"] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.05)
