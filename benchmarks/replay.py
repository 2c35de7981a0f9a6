"""The peak memory of replaying one long text on a toy model, beside a plain forward pass. See docs/benchmarks.md."""

import json
import sys
import tempfile

from common import in_new_process, peak_megabytes, row


def measure(way, length):
    import torch
    from shapes import number_tokenizer, random_llama

    import stepstore as ss

    module, ids = random_llama("toy").float(), [1 + index % 200 for index in range(length)]
    model = ss.load_model(module, number_tokenizer(module.config.vocab_size))
    with tempfile.TemporaryDirectory() as store, torch.inference_mode():
        if way == "plain":
            module(torch.tensor([ids]))
        else:
            ss.extract([{"prompt": "1 2", "ids": ids}], store, model=model, replay="ids")
    return round(peak_megabytes())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        row("Tokens", "Replay (peak MB)", "Plain pass")
        for length in (800, 8_000, 32_000):
            row(length, *(in_new_process(sys.executable, __file__, way, length) for way in ("replay", "plain")))
