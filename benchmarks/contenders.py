"""One timed extraction by one tool, for extract.py and gpu.py.

Each tool is imported on use, so this also runs in an environment that has only nnsight or TransformerLens.
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from common import FOUR_SITES, peak_megabytes


def plain_model(job):
    return transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype, device_map=job.device)


def generation_options(job):
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0} if job.repeats > 1 else {"do_sample": False}
    return {"max_new_tokens": job.steps, **sampling}


def encode(tokenizer, prompts):
    if not tokenizer.chat_template:
        return tokenizer(prompts)["input_ids"]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def in_batches(job, tokenizer, capture):
    """Return an extraction that sorts prompts by length, pads them, and saves each batch's steps up to the end token.

    `capture(ids, mask)` generates for one batch, and returns (prompt, step, ...) tensors by name.
    """

    def run(prompts, folder):
        ids = encode(tokenizer, [prompt for prompt in prompts for _ in range(job.repeats)])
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


def hooked_generate(job, tokenizer, model=None, layers=None):
    """Return an extraction that hooks four sites of `layers`. By default it records all layers, and the logits too."""
    model, has_logits = model or plain_model(job), layers is None
    layers, seen = layers or range(len(model.model.layers)), defaultdict(list)

    def attach(index):
        layer = model.model.layers[index]
        for site, part in (("attn_out", layer.self_attn.o_proj), ("mlp_out", layer.mlp), ("resid_post", layer)):
            yield part.register_forward_hook(lambda _, __, y, site=site: seen[site, index].append(y[:, -1].clone()))
        yield layer.post_attention_layernorm.register_forward_pre_hook(
            lambda _, x: seen["resid_mid", index].append(x[0][:, -1].clone())
        )

    def capture(ids, mask):
        options = {"output_logits": has_logits, "return_dict_in_generate": True, **generation_options(job)}
        with ExitStack() as hooks:
            for handle in (handle for index in layers for handle in attach(index)):
                hooks.enter_context(handle)
            out = model.generate(ids, attention_mask=mask, **options)
        arrays = {site: by_step_and_layer(seen.pop((site, layer)) for layer in layers) for site in FOUR_SITES}
        arrays |= {"logits": torch.stack(out.logits, 1)} if has_logits else {}
        return {**arrays, "token": out.sequences[:, ids.shape[1] :]}

    return in_batches(job, tokenizer, capture)


def nnsight_cache(job, tokenizer):
    from nnsight import TransformersModel

    dtype = getattr(torch, job.dtype)
    model = TransformersModel(job.model, task="text-generation", dtype=dtype, device=job.device, dispatch=True)
    layer_modules = list(model.model.layers)
    sources = {
        "attn_out": [b.self_attn.o_proj for b in layer_modules],
        "mlp_out": [b.mlp for b in layer_modules],
        "resid_post": layer_modules,
    }
    norms, watched = [b.post_attention_layernorm for b in layer_modules], [m for each in sources.values() for m in each]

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

    model = TransformerBridge.boot_transformers(job.model, device=job.device, dtype=getattr(torch, job.dtype)).eval()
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

    model = ss.load_model(ss.ModelSpec(job.model, dtype=job.dtype, device=job.device))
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
