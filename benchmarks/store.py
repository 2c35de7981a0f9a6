"""What a store costs in bytes, files, requests and time, on real activations. See docs/benchmarks.md."""

import argparse
import tempfile
from pathlib import Path

import store_size
import store_speed
from common import MODEL

import stepstore as ss

PARTS = {
    "bytes": store_size.bytes_per_value,
    "sharing": store_size.sharing,
    "many": store_size.many_prompts,
    "ragged": store_size.ragged_lengths,
    "sampled": store_size.sampled_lengths,
    "layer": store_speed.one_layer,
    "codec": store_speed.against_the_codec,
    "opening": store_speed.opening,
    "adding": store_speed.adding,
    "limit": store_speed.token_limit,
    "afar": store_speed.from_afar,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help=f"a run of {MODEL} with the default arrays and a column 'keep'")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](ss.open_run(args.run), Path(folder))
