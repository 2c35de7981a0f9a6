"""TransformerLens's DLA by head for one text, as JSON (step, layer, head), for analyze.py."""

import json
import sys

import torch
from transformer_lens.model_bridge import TransformerBridge

ids, tokens = json.loads(sys.argv[2])
model = TransformerBridge.boot_transformers(sys.argv[1], device="cpu", dtype=torch.float32).eval()
model.enable_compatibility_mode(center_unembed=False, disable_warnings=True)
with torch.inference_mode():
    _, cache = model.run_with_cache(torch.tensor([ids + tokens[:-1]]))
    heads = cache.stack_head_results(apply_ln=True)[:, 0, -len(tokens) :]
    attribution = torch.einsum("hsu,us->sh", heads, model.W_U[:, tokens])
print(json.dumps(attribution.reshape(len(tokens), model.cfg.n_layers, -1).tolist()))
