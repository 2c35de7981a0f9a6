"""Small SAEs of SAELens and sparsify as sites and edits. They are heavy, so these tests skip where they are absent."""

import numpy as np
import pytest
import tiny
import torch
from helpers import QUIET, record

import stepstore as ss

PLACE = {"site": "resid_post", "layer": 1}


def saelens(kind, width):
    library = pytest.importorskip("sae_lens")
    sae = getattr(library, kind)(getattr(library, f"{kind}Config")(d_in=width, d_sae=200))
    return sae, sae.encode, sae.W_dec, sae


def sparsify(dtype, width):
    library = pytest.importorskip("sparsify")
    sae = library.SparseCoder(width, library.SparseCoderConfig(num_latents=200, k=8), dtype=dtype)

    def dense(x):
        found = sae.encode(x.to(dtype))
        return (torch.nn.functional.one_hot(found.top_indices, 200) * found.top_acts[..., None]).sum(dim=1)

    return sae, dense, sae.W_dec, lambda x: sae(x.to(dtype)).sae_out


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((saelens, kind) for kind in ("StandardSAE", "TopKSAE", "JumpReLUSAE", "GatedSAE")),
        *((sparsify, dtype) for dtype in (torch.float32, torch.bfloat16)),
    ],
)
def test_an_sae_is_a_site_and_an_edit(tmp_path, build, kind):
    model = tiny.build()
    torch.manual_seed(0)
    sae, encode, decoder, rebuild = build(kind, model.config.hidden_size)
    run = record(tmp_path, model).derive("sae", sae.encode, **PLACE)
    stored = run["resid_post"].sel(layer=1).to_numpy()
    is_step = ~np.isnan(stored[..., 0])
    with torch.no_grad():
        expected = encode(torch.tensor(stored[is_step])).float().numpy()
        rebuilt = rebuild(torch.tensor(stored[:, 0])).float().numpy()
    assert 0 < (expected != 0).mean() < 1
    np.testing.assert_allclose(run["sae"].sel(layer=1).to_numpy()[is_step], expected, atol=1e-5)
    found = ss.most_active(run, site="sae", k=1)
    np.testing.assert_allclose(found["value"].fillna(0), expected.max(axis=0), atol=1e-5)

    edits = {
        "pushed": ss.Add(ss.Direction("resid_post", 1, decoder[3]), 5, steps="0"),
        "spliced": ss.Apply(ss.Target("resid_post", 1), rebuild, steps="0"),
    }
    options = {"model": model, "tokenizer": tiny.tokenizer(), "recording": ss.Recording(), "compute": QUIET}
    edited = {name: each["resid_post"][:, 0, 1] for name, each in ss.sweep(run, edits, **options).items()}
    np.testing.assert_allclose(edited["pushed"], stored[:, 0] + 5 * decoder[3].detach().float().numpy(), atol=1e-4)
    np.testing.assert_allclose(edited["spliced"], rebuilt, atol=1e-4)
