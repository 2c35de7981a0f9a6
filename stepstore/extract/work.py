"""What runs beside the model, in this process or on a worker."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from stepstore.errors import StepstoreError
from stepstore.extract.decode import Decoder, Loop
from stepstore.extract.generation import Generation
from stepstore.extract.model import Model
from stepstore.extract.shares import Share
from stepstore.extract.tap import Watch
from stepstore.progress import Advance
from stepstore.store import records
from stepstore.store.arrays import Json
from stepstore.store.blocks import BlockWriter, WriterPool, block_prompts
from stepstore.store.folders import Folder
from stepstore.store.layout import SITES, is_tiled
from stepstore.store.weights import write_weights


def describe(model: Model, capacity: int, step_bytes: int) -> tuple[Json, str, int]:
    """The model's identity, its device, and the batch size that suits it there."""
    return model.identity, model.device.type, model.fitting_batch(capacity, step_bytes)


def store_weights(model: Model, model_folder: Folder) -> None:
    with model.generating():
        write_weights(model_folder, model.weights())


def generate_share(
    model: Model, share: Share, advance: Advance = lambda _: None, check_claims: Callable[[], object] = lambda: None
) -> None:
    first = share.runs[0]
    if first.attrs["model"]["fingerprint"] != model.identity["fingerprint"]:
        raise StepstoreError(
            f"A worker's weights are not those of {first.folder}; give all the same model and --dtype."
        )
    loop = _loop(share)
    threads = min(16, torch.get_num_threads()) + 1  # one may be waiting for the disk
    arrays = sum(map(is_tiled, first.specs.values())) + 1
    with WriterPool(threads, backlog=max(threads, arrays * -(-loop.batch_size // loop.block_size))) as pool:

        def after_step(finished: list[Generation]) -> None:
            advance(len(finished))
            check_claims()

        Decoder(model, loop, after_step).run(_generations(share, pool))


def _loop(share: Share) -> Loop:
    first = share.runs[0]
    widths = {name: run.specs[name].shape[-1] for run in share.runs for name in (*SITES, "edit") if name in run.specs}
    edit_layers = first.read("edit_layer").tolist() if "edit" in widths else []
    settings, block_size = first.attrs["settings"], first.specs["n_steps"].chunks[0]
    # Slots that no generation can fill would still take memory, and time in a compiled step.
    batch_size = min(share.batch_size, len(share.blocks) * block_size * len(share.runs) * share.decoding.beams)
    return Loop(
        decoding=share.decoding,
        max_steps=settings["max_new_tokens"],
        longest_prompt=first.specs["input_ids"].shape[1],
        batch_size=batch_size,
        block_size=min(batch_size, block_size),
        watch=Watch(widths, settings["layers"], edit_layers),
        logits=settings["logits"],
        operations=[operation for operations in share.operations for operation in operations],
        compile=share.compile,
    )


def _generations(share: Share, pool: WriterPool) -> Iterator[Generation]:
    first = share.runs[0]
    for block in share.blocks:
        prompts = block_prompts(first, block)
        bare = [
            Generation(prompt, ids[ids >= 0].tolist(), int(repeat), forced=share.completions.get(prompt))
            for prompt, ids, repeat in zip(
                prompts, first.read("input_ids", prompts), first.read("repeat", prompts), strict=True
            )
        ]
        by_run = [
            [replace(g, operations=operations, writer=writer, tokens=[], char_end=[]) for g in bare]
            for run, operations in zip(share.runs, share.operations, strict=True)
            if run.folder.size(records.commit_key(block)) is None
            for writer in [BlockWriter(run, block, pool)]
        ]
        # A prompt's conditions go side by side and share its prefill, unless that would keep many tiles open.
        groups = by_run if any(map(is_tiled, first.specs.values())) else zip(*by_run, strict=True)
        for group in groups:
            yield from group
