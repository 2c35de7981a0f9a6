"""Our Blosc frames, against three independent Zarr readers."""

import numpy as np
import pytest
import tensorstore
import tiny
import torch
import zarr
from helpers import record
from numcodecs import Blosc

from stepstore.store.format.arrays import ArraySpec

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def encoded(values):
    """Encode a tensor as one chunk, handing it to the codec in its own precision."""
    spec = ArraySpec("x", ("unit",), tuple(values.shape), "float32", tuple(values.shape))
    return spec, spec.encode_chunk((values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 127, 128, 129, 1000, 300_001])
def test_any_bits_decode_to_the_same_float32(dtype, size):
    random = np.random.default_rng(size)
    noise = torch.from_numpy(random.integers(0, 256, size * dtype.itemsize, dtype=np.uint8)).view(dtype)
    normal = torch.from_numpy(random.normal(size=size)).to(dtype)
    padded = normal.where(torch.arange(size) // 50 % 3 > 0, torch.nan)
    for values in (noise, normal, padded, normal.relu(), -torch.zeros(size, dtype=dtype)):
        spec, chunk = encoded(values)
        decoded, expected = spec.decode_chunk(chunk), values.float().numpy()
        np.testing.assert_array_equal(decoded, expected)
        np.testing.assert_array_equal(np.signbit(decoded[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["dense", "half padding", "sparse"])
def test_chunks_are_about_as_small_as_bloscs_own(dtype, kind):
    values = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    if kind == "half padding":
        values[torch.arange(64) % 8 >= 4] = torch.nan
    values = ((values - 1.5).relu() if kind == "sparse" else values).to(dtype).flatten()
    theirs = Blosc("zstd", 1, Blosc.SHUFFLE, 1 << 20).encode(values.float().numpy())
    assert len(encoded(values)[1]) < (1.25 if kind == "sparse" else 1.02) * len(theirs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zarr_python_tensorstore_and_zarrs_read_a_run_bit_for_bit(tmp_path, dtype):
    # So large a vocabulary takes several chunks, of which the last is not full.
    run = record(tmp_path, tiny.build(vocab_size=20_011).to(dtype), temperature=1.0, max_new_tokens=20)
    for name in ("attn_out", "embed", "logits", "token_logprob"):
        path, ours = f"{run.path}/{name}", run[name].to_numpy()
        read = [zarr.open_array(path)[:], tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()]
        with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "codec_pipeline.strict": True}):
            read.append(zarr.open_array(path)[:])
        for values in read:
            np.testing.assert_array_equal(np.asarray(values).view(np.uint32), ours.view(np.uint32))
        assert np.isfinite(ours).any()
