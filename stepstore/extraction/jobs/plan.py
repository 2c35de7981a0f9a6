"""What a job will write, worked out from the model's sizes alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.extraction.operations import Operation, edit_layers
from stepstore.extraction.options import DEFAULT_NEW_TOKENS, Decoding, Recording
from stepstore.extraction.prompts.tokenizing import Inputs
from stepstore.sites import resolve_layers, resolve_sites
from stepstore.store.format.attributes import Json, ModelOutline, RunSettings
from stepstore.store.format.layout import PER_PROMPT, PER_STEP, RunLayout, Tile
from stepstore.text import format_bytes

# These are the compressed sizes of real activations, as benchmarks/store.py measures them.
_BYTES_PER_VALUE = {"float32": 3.4, "bfloat16": 1.4, "float16": 1.75}


@dataclass(frozen=True)
class Condition:
    """One of the runs that a job writes together. These runs differ only in their edits."""

    name: str
    edits: Sequence[Json] = ()
    """The edits as the run's attributes record them."""
    operations: Sequence[Operation] = ()
    """The same edits as the decode loop applies them."""


@dataclass(frozen=True)
class Estimate:
    """The size of a run if every generation goes on to the token limit. Those that end sooner cost less."""

    prompts: int
    """The number of generations, repeats included."""
    input_tokens: int
    """The tokens in all prompts together."""
    steps: int
    """The generated tokens in all texts together."""
    bytes: int
    """The run's size on disk, after compression."""
    files: int
    """The number of files in the run."""
    weight_bytes: int
    """The size of the model's weights group. A store has one for each model, and `bytes` does not include it."""

    def __str__(self) -> str:
        return (
            f"{self.prompts:,} prompts with {self.input_tokens:,} input tokens; at the token limit {self.steps:,} "
            f"steps, about {format_bytes(self.bytes)} in {self.files:,} files, "
            f"plus {format_bytes(self.weight_bytes)} of weights."
        )


class Plan:
    """A job's options, checked against the model and with all defaults filled in. It needs no weights."""

    def __init__(
        self, model: ModelOutline, context: int | None, inputs: Inputs, decoding: Decoding, recording: Recording
    ):
        self.model, self.decoding, self.recording = model, decoding, recording
        self.inputs = inputs.closed_by(model.end_tokens)
        self.layers = resolve_layers(recording.layers, model.n_layers)
        if self.inputs.completions is None:
            self.max_steps = decoding.max_new_tokens or DEFAULT_NEW_TOKENS
            self.steps = np.full(len(inputs), self.max_steps)
        else:
            if decoding.effective_temperature or decoding.beams > 1 or decoding.stop:
                raise StepstoreError("--replay chooses no tokens; leave out the sampling, beam and stop options.")
            lengths = np.array([len(completion) for completion in self.inputs.completions])
            self.max_steps = decoding.max_new_tokens or int(lengths.max())
            self.steps = np.minimum(lengths, self.max_steps)
        self._check_context(context)
        self.widths = self._widths()

    def _check_context(self, context: int | None) -> None:
        needed = np.array([len(ids) for ids in self.inputs.ids]) + self.steps - 1
        if context and needed[worst := needed.argmax()] > context:
            n_input = len(self.inputs.ids[worst])
            raise StepstoreError(
                f"Prompt {worst} is too long: its {n_input:,} tokens and {self.steps[worst]:,} new ones pass the "
                f"model's limit of {context:,}; shorten it, or pass --max-new-tokens {context - n_input + 1}."
            )

    def _widths(self) -> dict[str, int]:
        """Return the width of each tiled array that the job records."""
        model, logits = self.model, self.recording.logits
        sites = resolve_sites(self.recording.sites)
        for site in sites:
            if not all(site.width(model, layer) for layer in self.layers):
                raise StepstoreError(
                    f"{site.name} needs a dense MLP, which a mixture of experts lacks; leave that site out."
                )
        if isinstance(logits, int) and logits > model.vocab:
            raise StepstoreError(f"--logits {logits} is more than the {model.vocab:,} tokens; use --logits full.")
        widths = {site.name: site.array_width(model, self.layers) for site in sites}
        if isinstance(logits, int):
            return widths | {"top_token": logits, "top_logit": logits}
        return widths | ({"logits": model.vocab} if logits == "full" else {})

    def layout(self, condition: Condition, batch_size: int) -> RunLayout:
        # The tile does not depend on what is recorded. So a run and its intervention are batched alike, and round
        # alike.
        tile = Tile.choose(self.model.width, len(self.inputs), self.max_steps, batch_size)
        edited = edit_layers(self.recording, condition.operations)
        widths = self.widths | ({"edit": self.model.width} if edited else {})
        return RunLayout(len(self.inputs), self.max_steps, tile, widths, self.layers, edited)

    @property
    def values_per_step(self) -> int:
        return sum(math.prod(spec.shape[2:]) for spec in self.layout(Condition(""), 1).tiled_specs()) + len(PER_STEP)

    def settings(self) -> RunSettings:
        decoding, inputs = self.decoding, self.inputs
        return RunSettings(
            max_new_tokens=self.max_steps,
            temperature=decoding.effective_temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            repetition_penalty=decoding.repetition_penalty,
            seed=decoding.seed,
            beams=decoding.beams,
            stop=list(decoding.stop),
            template=inputs.template,
            chat=inputs.chat,
            replay=inputs.replay,
            replay_end=inputs.replay_end,
            sites=list(self.recording.sites),
            layers=self.layers,
            logits=self.recording.logits,
            prompts=inputs.digest(),
        )

    def estimate(self, batch_size: int) -> Estimate:
        model, layout = self.model, self.layout(Condition(""), batch_size)
        longest = np.maximum.reduceat(self.steps, np.arange(0, len(self.steps), layout.tile.prompts))
        tiles = int(np.ceil(longest / layout.tile.steps).sum())
        small = len(PER_STEP) + len(PER_PROMPT)
        fixed = 2 * (len(self.inputs.per_prompt) + 5) + len(layout.widths) + small + 3
        density = _BYTES_PER_VALUE.get(model.dtype, 4)
        weights = model.width * (model.vocab + sum(model.head_units))
        return Estimate(
            prompts=len(self.inputs),
            input_tokens=sum(map(len, self.inputs.ids)),
            steps=int(self.steps.sum()),
            bytes=int(int(self.steps.sum()) * self.values_per_step * density),
            files=tiles * len(layout.widths) + len(longest) * (small + 1) + fixed,
            weight_bytes=int(weights * density),
        )
