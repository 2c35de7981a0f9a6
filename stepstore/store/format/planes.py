"""Compressing float32 chunks into ordinary Blosc frames, several times faster than Blosc does.

Blosc's shuffle turns a chunk into four byte planes, and its split mode stores each plane as a zstd stream of its own.
In activations the planes differ widely: the low bytes are noise or all zero, and the byte with sign and exponent has
few values but no repeats worth searching for. So each plane gets only the work that pays, and any Blosc reader decodes
the result.
"""

import struct
import sys
import threading
from functools import lru_cache

import numpy as np

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Bytes = bytes | np.ndarray
BFLOAT16_BITS = np.dtype(np.uint16)
"""NumPy has no bfloat16, so such values are passed around as 16-bit integers with the same bits."""
CHUNK_SIZES = range(128, 1 << 27)
"""The numbers of values that `blosc_frame` can take. Blosc's decoder refuses split planes outside this range."""

_SHUFFLED_SPLIT_ZSTD = 0x01 | 4 << 5
_HEADER = struct.Struct("<BBBBiiii")
_SAMPLE_BYTES = 1024
# ZSTD_c_literalCompressionMode has no name in Python. Without it, a sparse match search switches Huffman coding off.
_LITERAL_MODE, _HUFFMAN, _RAW = 1002, 1, 2


class _Compressors(threading.local):
    """One thread's zstd compressors. They look for a match only every 32 bytes, which still finds a tile's padding."""

    def __init__(self) -> None:
        parameter = zstd.CompressionParameter
        options: dict[int, int] = {
            parameter.strategy: zstd.Strategy.fast,
            parameter.target_length: 32,
            parameter.window_log: 17,
            parameter.hash_log: 6,
            parameter.min_match: 7,
        }
        self.for_noise = zstd.ZstdCompressor(options=options | {_LITERAL_MODE: _RAW})
        self.for_skewed = zstd.ZstdCompressor(options=options | {_LITERAL_MODE: _HUFFMAN})


_compressors = _Compressors()


def blosc_frame(values: np.ndarray) -> list[Bytes]:
    """Encode float32, float16 or `BFLOAT16_BITS` values as the parts of a frame that decodes to float32."""
    if values.dtype == BFLOAT16_BITS:  # A bfloat16 is the upper half of a float32.
        streams = [_zero_stream(values.size)] * 2 + _streams(values)
    else:
        streams = _streams(values.astype(np.float32, copy=False))
    parts = [part for stream in streams for part in (len(stream).to_bytes(4, "little"), stream)]
    plain_size, frame_size = 4 * values.size, _HEADER.size + sum(map(len, parts))
    # The header has two version numbers, the flags, the bytes in a value, the plain size, the size of Blosc's one
    # internal block, the frame's size, and the offset of the data.
    header = _HEADER.pack(2, 1, _SHUFFLED_SPLIT_ZSTD, 4, plain_size, plain_size, frame_size, _HEADER.size)
    return [header, *parts]


def _streams(values: np.ndarray) -> list[Bytes]:
    bits = values.reshape(-1).view(f"u{values.itemsize}")
    # Shifting and narrowing is vectorised, and several times faster than copying every fourth byte.
    return [_compress((bits >> 8 * byte if byte else bits).astype(np.uint8)) for byte in range(values.itemsize)]


def _compress(plane: np.ndarray) -> Bytes:
    is_skewed = np.bincount(plane[:_SAMPLE_BYTES]).max() > _SAMPLE_BYTES // 32
    compressor = _compressors.for_skewed if is_skewed else _compressors.for_noise
    stream = compressor.compress(plane.data, compressor.FLUSH_FRAME)
    # Blosc reads a stream of exactly the plane's length as uncompressed bytes.
    return stream if len(stream) < len(plane) else plane


@lru_cache(maxsize=64)
def _zero_stream(size: int) -> Bytes:
    return _compress(np.zeros(size, np.uint8))
