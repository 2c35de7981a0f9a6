"""What a job will write, worked out from the model's sizes alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.extraction.jobs.functions import tried_functions
from stepstore.extraction.jobs.sizes import Estimate, estimate_of
from stepstore.extraction.measuring import Backward
from stepstore.extraction.operations import Operation, edited_layers
from stepstore.extraction.options import DEFAULT_NEW_TOKENS, Decoding
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.recording import Recording, pooled_by
from stepstore.extraction.source import ModelSource
from stepstore.selection.structure import PromptTurns
from stepstore.store.format.attributes import Json, ModelIdentity, ModelOutline, RunOutline, RunSettings, Summation
from stepstore.store.format.dla_terms import attributed_sites
from stepstore.store.format.layout import Prefill, RunLayout, Tile, prompt_depth
from stepstore.store.format.sites import LAYER_EMBED, MLP_OUT, resolve_layers, resolve_sites
from stepstore.store.reading.derived_sites import DerivedSite
from stepstore.store.reading.deriving import require_own_model

_POOLS_A_STEP = 8  # The memory that `MemoryPlan` allows for a value of a step holds this many pooled ones.


@dataclass(frozen=True)
class Condition:
    """One of the runs that a job writes together. These runs differ only in their edits."""

    name: str
    edits: Sequence[Json] = ()
    """The edits as the run's attributes record them."""
    operations: Sequence[Operation] = ()
    """The same edits as the decode loop applies them."""


@dataclass(frozen=True)
class _Turns:
    """The turns of all prompts. Every run of a sweep needs their statistics, so those are worked out once."""

    by_prompt: Mapping[int, PromptTurns]

    @cached_property
    def numbers(self) -> list[int]:
        return sorted({number for turns in self.by_prompt.values() for number in turns.numbers})

    @cached_property
    def mean_count(self) -> float:
        return float(np.mean([len(turns.numbers) for turns in self.by_prompt.values()]))

    def count_recorded(self, depth: int) -> int:
        """Count the turns that have a step, if `depth` positions before step 0 are recorded."""
        return sum(1 + sum(step > -depth for step in turns.borders) for turns in self.by_prompt.values())


class Plan:
    """A job's options, checked against the model and with all defaults filled in. It needs no weights."""

    def __init__(
        self,
        source: ModelSource,
        inputs: Inputs,
        decoding: Decoding,
        recording: Recording,
        backward: Backward | None = None,
    ):
        self._source, self.decoding, self.backward = source, decoding, backward
        self._given = inputs if recording.logprobs else _with_given_tokens(inputs, decoding, recording), recording
        self._n_input = np.array([len(ids) for ids in inputs.ids])
        self.derived: Sequence[DerivedSite] = tried_functions(recording, source)
        # Until the model is loaded, it is taken to sum like most others.
        self._fit(source.outline, Summation(source.outline.dtype, "in_turn"))

    def confirm(self, model: ModelIdentity, summation: Summation) -> None:
        """Put what the loaded model is in place of what its config promised."""
        promised = self.inputs.end_tokens
        self._fit(model, summation)
        if self.inputs.end_tokens != promised:  # They decide where a turn ends.
            vars(self).pop("turns", None)
        for site in self.derived:
            if not self.recording.derive[site.name].any_model:
                require_own_model(site.name, site.function.fn, model.fingerprint, model.id)
            if any(site.base.width(model, layer) != site.function.n_units for layer in site.layers):
                raise StepstoreError(
                    f"{site.base.name} is not as wide as the model's config says; derive {site.name!r} afterwards."
                )

    def _fit(self, model: ModelOutline, summation: Summation) -> None:
        (inputs, recording), decoding = self._given, self.decoding
        has_mlp_steps = MLP_OUT.name in recording.sites and MLP_OUT.name not in pooled_by(recording)
        if model.has_layer_embed and has_mlp_steps:  # Attribution needs this term as well.
            recording = replace(recording, sites=[*recording.sites, LAYER_EMBED.name])
        self.model, self.recording = model, recording
        self.summation = summation if recording.compact else Summation()
        self.inputs = inputs.ended_by(model.end_tokens)
        self.layers = resolve_layers(recording.layers, model.n_layers)
        if inputs.exact and (decoding.beams > 1 or decoding.stop):
            raise StepstoreError(
                "`exact=True` searches for the end of each text by itself; leave out `Decoding.beams` and "
                "`Decoding.stop`."
            )
        if self.inputs.completions is None:
            self.max_steps = decoding.max_new_tokens or DEFAULT_NEW_TOKENS
            self.steps = np.full(len(inputs), self.max_steps)
        else:
            if decoding.effective_temperature or decoding.beams > 1 or decoding.stop:
                raise StepstoreError("A replay chooses no tokens; leave out the sampling, beam and stop options.")
            lengths = np.array([len(completion) for completion in self.inputs.completions])
            self.max_steps = decoding.max_new_tokens or int(lengths.max())
            self.steps = np.minimum(lengths, self.max_steps)
        self._check_context(self._source.limits.context)
        self._check_recording()

    def _check_context(self, context: int | None) -> None:
        needed = self._n_input + self.steps - 1
        if context and needed[worst := needed.argmax()] > context:
            n_input = len(self.inputs.ids[worst])
            raise StepstoreError(
                f"Prompt {worst} is too long: its {n_input:,} tokens and {self.steps[worst]:,} new ones pass the "
                f"model's limit of {context:,}; shorten it, or pass `Decoding(max_new_tokens={context - n_input + 1})`."
            )

    def _check_recording(self) -> None:
        model, logits = self.model, self.recording.logits
        for site in resolve_sites(self.recording.sites):
            if not all(site.width(model, layer) for layer in self.layers):
                raise StepstoreError(f"{site.name} needs {site.needs}; leave that site out.")
        if isinstance(logits, int) and logits > model.vocab:
            raise StepstoreError(
                f"`Recording(logits={logits})` is more than the {model.vocab:,} tokens; use `Recording(logits='full')`."
            )

    def _outline(self, condition: Condition) -> RunOutline:
        return RunOutline(
            self.model, self._settings_without_hashes(), self.summation, edited_layers(condition.operations)
        )

    @cached_property
    def turns(self) -> _Turns:
        """Where the turns of each prompt begin, if the run is pooled by turn."""
        if not self.recording.pool_by:
            return _Turns({})
        inputs, vocabulary = self.inputs, self._source.spellings
        end_marks = [vocabulary[token].decode(errors="replace") for token in inputs.end_tokens]
        by_prompt = {
            prompt: PromptTurns.of([vocabulary[token] for token in ids], given, end_marks, is_chat=inputs.shaping.chat)
            for prompt, (ids, given) in enumerate(zip(inputs.ids, inputs.per_prompt["prompt_text"], strict=True))
        }
        return _Turns(by_prompt)

    def layout(self, condition: Condition, batch_size: int) -> RunLayout:
        """Return the layout of a condition's run."""
        # The tile does not depend on what is recorded. So a run and its intervention are batched alike, and round
        # alike.
        tile = Tile.choose(self.model.width, len(self.inputs), self.max_steps, batch_size)
        if self.backward:
            widest = max(site.array_width(self.model, self.layers) for site in self.backward.sites)
            tile = Tile.of_whole_texts(widest, len(self.inputs), self.max_steps, batch_size)
        prefill = Prefill.choose(
            self.recording.prompt_steps, self.recording.sites, self._n_input, self.model.width, tile.prompts
        )
        return RunLayout.of(self._outline(condition), len(self.inputs), tile, prefill, self.turns.numbers)

    def values_per_step(self, condition: Condition | None = None) -> int:
        """Count what the device holds of one step, however little of that is stored."""
        run, model = self._outline(condition or Condition("")), self.model
        full = RunLayout.of(replace(run, settings=replace(run.settings, compact=False, pool={})), 1, Tile(1, 1))
        n_values = sum(math.prod(spec.shape[2:]) for spec in full.generated_specs() if "step" in spec.dims)
        n_values += sum(len(site.layers) * site.function.n_units + site.n_features for site in self.derived)
        for site in attributed_sites(model) if self.recording.dla else ():
            n_values += sum(site.width(model, layer) for layer in site.layers_among(range(model.n_layers)))
        if self.turns.by_prompt:  # The pools of all a text's turns wait on the device until its block has ended.
            n_pooled = sum(
                math.prod(each.shape[2:]) for each in full.generated_specs() if each.name in run.settings.pool
            )
            n_values += int(n_pooled * self.turns.mean_count / _POOLS_A_STEP)
        return n_values

    def settings(self) -> RunSettings:
        return replace(self._settings_without_hashes(), prompts=self.inputs.digest(), ids=self.inputs.ids_digest())

    def _settings_without_hashes(self) -> RunSettings:
        """Leave out the hashes, which take long for many prompts and decide no array."""
        if self.backward:
            return self.backward.settings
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
            exact=inputs.exact,
            **asdict(inputs.shaping),
            sites=list(self.recording.sites),
            layers=self.layers,
            logits=self.recording.logits,
            compact=self.recording.compact,
            prompt_steps=self.recording.prompt_steps,
            dla=bool(self.recording.dla),
            pool=pooled_by(self.recording),
            pool_by=self.recording.pool_by,
            pool_steps=self.recording.pool_steps,
            derive={site.name: _described(site) for site in self.derived},
            logprobs=bool(self.recording.logprobs),
            prompts="",
        )

    def estimate(self, batch_size: int) -> Estimate:
        layout, depth = self.layout(Condition(""), batch_size), prompt_depth(self.recording.prompt_steps)
        n_pools = self.turns.count_recorded(depth)
        settings, inputs = self._settings_without_hashes(), self.inputs.for_store()
        return estimate_of(self.model, settings, layout, inputs, self.steps, n_pools or len(self.inputs))


def _described(site: DerivedSite) -> Json:
    sizes = {"layers": list(site.layers), "features": site.n_features, "top": site.top}
    return {"site": site.base.name, **sizes, "function": site.fingerprint}


def _with_given_tokens(inputs: Inputs, decoding: Decoding, recording: Recording) -> Inputs:
    """Make a job that can choose no token a replay. Prompts that are only to be read get an empty text."""
    if inputs.completions is not None:
        return inputs
    is_only_read = decoding.max_new_tokens == 1 or (decoding.max_new_tokens is None and recording.prompt_steps)
    if not is_only_read or inputs.exact:
        raise StepstoreError(
            "`Recording(logprobs=False)` can choose no tokens; replay given texts, or only read the prompts with "
            "`Decoding(max_new_tokens=1)`."
        )
    shaping = replace(inputs.shaping, replay="token", replay_end=True)
    return replace(inputs, completions=[[]] * len(inputs), shaping=shaping, labels={})
