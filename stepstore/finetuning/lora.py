"""The training loop of a LoRA adapter."""

import inspect
import math
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peft
import torch
from torch import Tensor

from stepstore.analysis.results.outputs import write_table
from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.engines.runner import find_end_tokens
from stepstore.extraction.model import loading
from stepstore.extraction.model.devices import bucket, chosen_attention_backends, upload
from stepstore.extraction.options import ModelSpec
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.messages.progress import progress_bar
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.local import LocalFolder

_PASS_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 4096}
_NO_LOSS = -100
Pair = tuple[list[int], list[int]]
"""The token ids of a prompt and of its completion."""


class Trainer:
    """Trains one adapter. Each step depends only on the saved state, so a resumed training equals an unbroken one."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Any,
        inputs: Inputs,
        *,
        epochs: int,
        batch_size: int,
        learning_rate: float,
        rank: int,
        seed: int,
    ) -> None:
        module = loading.load_module(spec)
        completions = inputs.ended_by(find_end_tokens(module, tokenizer)).completions or ()
        self._pairs: list[Pair] = [(ids.tolist(), done) for ids, done in zip(inputs.ids, completions, strict=True)]
        orders = [np.random.default_rng([seed, epoch]).permutation(len(inputs)) for epoch in range(epochs)]
        self._batches = [order[i : i + batch_size] for order in orders for i in range(0, len(order), batch_size)]
        self._peak_rate, self._seed, self._device = learning_rate, seed, module.device
        self._can_skip_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        if self._device.type == "cuda":
            # This method has different names in the releases of transformers that we support.
            enable = getattr(module, "activation_checkpointing_enable", module.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self._model = peft.get_peft_model(module, config).train()
        self._weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.AdamW(self._weights, weight_decay=0.0)
        self._losses: list[float] = []

    def train(self, folder: Path, checkpoint: Path, checkpoint_steps: int, progress: bool) -> None:
        if checkpoint.exists():
            self._restore(checkpoint)
        total, done = len(self._batches), len(self._losses)
        with progress_bar("Fine-tuning", total, done=done, show=progress) as advance, torch.random.fork_rng():
            for step in range(done, total):
                self._losses.append(self._step(step))
                if len(self._losses) % checkpoint_steps == 0:
                    self._save_checkpoint(checkpoint)
                    self._save_losses(folder)
                advance(1)
        self._save_adapter(folder)
        checkpoint.unlink(missing_ok=True)

    def _step(self, step: int) -> float:
        torch.manual_seed((self._seed << 32) + step)  # This seeds the model's own dropout.
        pairs, total = [self._pairs[index] for index in self._batches[step]], len(self._batches)
        warm_up, n_tokens = math.ceil(total / 10), sum(len(completion) for _, completion in pairs)
        rate_factor = min((step + 1) / warm_up, (total - step) / (total - warm_up + 1))
        self._optimiser.param_groups[0]["lr"] = self._peak_rate * rate_factor
        self._optimiser.zero_grad()
        losses = []
        try:
            # The backward pass needs these backends too, since with activation checkpointing it runs attention again.
            with chosen_attention_backends():
                for one_pass in self._passes(pairs):
                    pass_loss = self._summed_loss(one_pass) / n_tokens
                    pass_loss.backward()
                    losses.append(pass_loss.detach())
        except (RuntimeError, MemoryError) as error:
            if loading.is_out_of_memory(error):
                raise StepstoreError(
                    "Out of memory; pass `ModelSpec(quantize='4bit')` or `ModelSpec(device='auto')`."
                ) from error
            raise
        norm = torch.nn.utils.clip_grad_norm_(self._weights, 1.0).to(losses[0].device)
        gradient_norm, *pass_losses = torch.stack([norm, *losses]).tolist()
        if not math.isfinite(gradient_norm):
            raise StepstoreError(
                f"Step {step + 1} overflowed; lower `Training.learning_rate`, or use `ModelSpec(dtype='bfloat16')`."
            )
        self._optimiser.step()
        return float(sum(pass_losses))

    def _passes(self, pairs: list[Pair]) -> Iterator[list[Pair]]:
        """Divide a batch into forward passes. Each has pairs of similar length, and few enough to bound its memory."""
        left = sorted(pairs, key=lambda pair: -sum(map(len, pair)))
        while left:
            count = max(1, _PASS_TOKENS[self._device.type] // self._padded_width(sum(map(len, left[0]))))
            yield left[:count]
            left = left[count:]

    def _padded_width(self, length: int) -> int:
        """Round a length up on a GPU, which is faster with few shapes. On a CPU the padding would only cost time."""
        return length if self._device.type == "cpu" else bucket(length)

    def _summed_loss(self, pairs: list[Pair]) -> Tensor:
        # With padding on the left, all completions end together, so only the last positions need logits.
        texts, completions = [prompt + completion[:-1] for prompt, completion in pairs], [pair[1] for pair in pairs]
        ids = upload(_left_padded(texts, -1, self._padded_width(max(map(len, texts)))), self._device)
        labels = _left_padded(completions, _NO_LOSS, max(map(len, completions)))
        mask, kept = (ids >= 0).long(), labels.shape[1]
        logits = self._model(
            input_ids=ids.clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=False,
            **({"logits_to_keep": kept} if self._can_skip_logits else {}),
        ).logits[:, -kept:]
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), upload(labels.ravel(), logits.device), ignore_index=_NO_LOSS, reduction="sum"
        )

    def _save_checkpoint(self, checkpoint: Path) -> None:
        state = {"weights": self._weights, "optimiser": self._optimiser.state_dict(), "losses": self._losses}
        with draft_path(checkpoint) as draft:
            torch.save(state, draft)

    def _save_losses(self, folder: Path) -> None:
        steps = range(1, len(self._losses) + 1)
        write_table([pd.DataFrame({"step": steps, "loss": self._losses})], folder / "losses.csv")

    def _restore(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            for weight, saved in zip(self._weights, state["weights"], strict=True):
                weight.data.copy_(saved.data)
            self._optimiser.load_state_dict(state["optimiser"])
            self._losses = state["losses"]
        except (RuntimeError, OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
            raise StepstoreError(f"{path} is damaged ({first_line(error)}); remove it to train anew.") from error

    def _save_adapter(self, folder: Path) -> None:
        self._save_losses(folder)
        with tempfile.TemporaryDirectory() as scratch:
            self._model.save_pretrained(scratch, save_embedding_layers=False)
            # The config is written last, since peft loads nothing without it.
            for name in ("adapter_model.safetensors", "adapter_config.json"):
                LocalFolder(folder).put(name, Path(scratch, name).read_bytes(), durably=True)


def _left_padded(rows: list[list[int]], padding: int, width: int) -> np.ndarray:
    return np.array([[padding] * (width - len(row)) + row for row in rows], np.int64)
