"""One timed extraction by one tool, for extract.py. It also runs in the peers' environment, without stepstore."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from common import FOUR_SITES, peak_megabytes

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def plain_model(job):
    if not job.random_8b:
        return transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, device_map=job.device)
    with torch.device(job.device):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generation_options(job):
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0} if job.repeats > 1 else {"do_sample": False}
    return {"max_new_tokens": job.steps, **sampling}


def in_batches(job, tokenizer, capture):
    """Sort by length, pad, and save each batch's valid rows. `capture` gives (prompt, step, ...) tensors."""

    def run(prompts, folder):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts for _ in range(job.repeats)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        order, tokens = sorted(range(len(ids)), key=lambda i: -len(ids[i])), [None] * len(ids)
        for start in range(0, len(ids), job.batch):
            members = order[start : start + job.batch]
            batch = tokenizer.pad({"input_ids": [ids[i] for i in members]}, padding_side="left", return_tensors="pt")
            with torch.inference_mode():
                arrays = capture(batch["input_ids"].to(job.device), batch["attention_mask"].to(job.device))
                is_end = arrays["token"] == tokenizer.eos_token_id
                valid = is_end.cumsum(1) - is_end.long() == 0
                for member, chosen, kept in zip(members, arrays["token"], valid, strict=True):
                    tokens[member] = chosen[kept].tolist()
                if len(arrays) > 1:
                    torch.save({name: arrays.pop(name)[valid].cpu() for name in list(arrays)}, folder / f"{start}.pt")
        return tokens

    return run


def by_step_and_layer(per_layer):
    return torch.stack([torch.stack(steps, 1) for steps in per_layer], 2)


def bare_generate(job, tokenizer):
    model = plain_model(job)

    def capture(ids, mask):
        return {"token": model.generate(ids, attention_mask=mask, **generation_options(job))[:, ids.shape[1] :]}

    return in_batches(job, tokenizer, capture)


def hooked_generate(job, tokenizer):
    model, seen = plain_model(job), defaultdict(list)
    for index, block in enumerate(model.model.layers):
        for site, part in (("attn_out", block.self_attn.o_proj), ("mlp_out", block.mlp), ("resid_post", block)):
            part.register_forward_hook(lambda _, __, y, key=(site, index): seen[key].append(y[:, -1].clone()))
        block.post_attention_layernorm.register_forward_pre_hook(
            lambda _, x, key=("resid_mid", index): seen[key].append(x[0][:, -1].clone())
        )

    def capture(ids, mask):
        options = {"output_logits": True, "return_dict_in_generate": True, **generation_options(job)}
        out, layers = model.generate(ids, attention_mask=mask, **options), range(len(model.model.layers))
        arrays = {site: by_step_and_layer(seen.pop((site, layer)) for layer in layers) for site in FOUR_SITES}
        return {**arrays, "logits": torch.stack(out.logits, 1), "token": out.sequences[:, ids.shape[1] :]}

    return in_batches(job, tokenizer, capture)


def nnsight_cache(job, tokenizer):
    from nnsight import TransformersModel

    model = TransformersModel(job.model, task="text-generation", dtype=torch.float32, device=job.device, dispatch=True)
    blocks = list(model.model.layers)
    sources = {
        "attn_out": [b.self_attn.o_proj for b in blocks],
        "mlp_out": [b.mlp for b in blocks],
        "resid_post": blocks,
    }
    norms, watched = [b.post_attention_layernorm for b in blocks], [m for each in sources.values() for m in each]

    def capture(ids, mask):
        in_place = {"device": None, "detach": False}
        with model.generate(input_ids=ids, attention_mask=mask, **generation_options(job)) as tracer:
            outputs = tracer.cache(modules=[*watched, model.lm_head], **in_place)
            inputs = tracer.cache(modules=norms, include_inputs=True, include_output=False, **in_place)
            sequences = tracer.result.save()
        values = {site: [outputs[module.path].output for module in modules] for site, modules in sources.items()}
        values["resid_mid"] = [inputs[module.path].input for module in norms]
        arrays = {site: by_step_and_layer([x[:, -1] for x in steps] for steps in each) for site, each in values.items()}
        logits = torch.stack([x[:, -1] for x in outputs[model.lm_head.path].output], 1)
        return {**arrays, "logits": logits, "token": sequences[:, ids.shape[1] :]}

    return in_batches(job, tokenizer, capture)


def transformer_lens(job, tokenizer):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(job.model, device=job.device, dtype=torch.float32).eval()
    names = {site: [f"blocks.{layer}.hook_{site}" for layer in range(model.cfg.n_layers)] for site in FOUR_SITES}

    def capture(ids, mask):
        seen = defaultdict(list)

        def keep_last(values, hook):
            seen[hook.name].append(values[:, -1].clone())

        hooks = [(name, keep_last) for each in names.values() for name in each]
        options = {key: value for key, value in generation_options(job).items() if key != "top_k"}
        with model.hooks(fwd_hooks=hooks):
            out = model.generate(ids, attention_mask=mask, output_logits=True, verbose=False, **options)
        stored = {site: [model.hook_dict[name].name for name in each] for site, each in names.items()}
        arrays = {site: by_step_and_layer(seen.pop(name) for name in each) for site, each in stored.items()}
        return {**arrays, "logits": torch.stack(out.logits, 1), "token": out.sequences[:, ids.shape[1] :]}

    return in_batches(job, tokenizer, capture)


def with_stepstore(job, tokenizer, *, record=True, compiled=False):
    import stepstore as ss

    spec = ss.ModelSpec(job.model, dtype="float32", device=job.device)
    model = ss.load_model(plain_model(job), tokenizer) if job.random_8b else ss.load_model(spec)
    options = {
        "decoding": ss.Decoding(max_new_tokens=job.steps, temperature=float(job.repeats > 1)),
        "recording": ss.Recording(sites=FOUR_SITES) if record else ss.Recording(sites=(), logits="none"),
        "compute": ss.Compute(batch_size=job.batch, compile=compiled, progress=False),
    }

    def run(prompts, folder):
        stored = ss.extract(prompts, folder, model=model, repeats=job.repeats, **options)
        return [tokens[tokens >= 0].tolist() for tokens in stored["token"].to_numpy()]

    return run


CONTENDERS = {
    "stepstore": with_stepstore,
    "stepstore, no capture": lambda *args: with_stepstore(*args, record=False),
    "stepstore --compile": lambda *args: with_stepstore(*args, compiled=True),
    "generate()": bare_generate,
    "generate() with hooks": hooked_generate,
    "nnsight": nnsight_cache,
    "TransformerLens": transformer_lens,
}

if __name__ == "__main__":
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    lines = Path(job.prompts).read_text("utf-8").splitlines()
    prompts = [json.loads(lines[index % len(lines)])["prompt"] for index in range(job.count or len(lines))]
    started = time.perf_counter()
    extraction = CONTENDERS[job.contender](job, transformers.AutoTokenizer.from_pretrained(job.model))
    with tempfile.TemporaryDirectory() as scratch:
        loaded = time.perf_counter()
        generated = extraction(prompts, Path(scratch))
        seconds = time.perf_counter() - loaded
    print(json.dumps({"tokens": generated, "seconds": seconds, "load": loaded - started, "peak": peak_megabytes()}))
