"""Warnings about a job: options that can have no effect, and runs that did not turn out as they were meant to."""

from typing import Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.extraction.options import Decoding
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.prompts.vocabulary import special_tokens
from stepstore.extraction.recording import Recording, pooled_by
from stepstore.messages.notes import warn
from stepstore.selection.steps import NEVER, PROMPT_START
from stepstore.selection.text_spans import text_bounds
from stepstore.store.format.attributes import Json
from stepstore.store.format.layout import prompt_depth
from stepstore.store.format.sites import FeatureSite, resolve_sites
from stepstore.store.reading.deriving import dropped_features
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.table import RunTable


def note_idle_options(inputs: Inputs, decoding: Decoding, recording: Recording, tokenizer: Any) -> None:
    is_greedy, is_replay = not decoding.effective_temperature, inputs.completions is not None
    has_layers = any(site.has_layers for site in resolve_sites(recording.sites)) or recording.derive
    idle = {
        "`Decoding.top_k` has no effect at a temperature of 0.": is_greedy and decoding.top_k,
        "`Decoding.top_p` has no effect at a temperature of 0.": is_greedy and decoding.top_p,
        "`Decoding.seed` has no effect, since nothing is sampled; give a `Decoding.temperature`.": is_greedy
        and decoding.seed
        and not inputs.exact,
        "`Decoding.repetition_penalty` has no effect in a replay.": is_replay and decoding.repetition_penalty != 1,
        "`Recording.layers` has no effect, since no site with layers is among `Recording.sites`.": recording.layers
        is not None
        and not has_layers,
    }
    if n_cut := sum(len(ids) > (decoding.max_new_tokens or len(ids)) for ids in inputs.completions or ()):
        warn(f"`Decoding.max_new_tokens` cuts off {n_cut:,} of the replayed texts.")
    for message, applies in idle.items():
        if applies:
            warn(message)
    for token in special_tokens(tokenizer).values():
        if any(token in stop and token != stop for stop in decoding.stop):
            raise StepstoreError(
                f"`Decoding.stop` cannot find {token} among other text, as texts lack it; give it alone."
            )


def note_first_position_in_pools(inputs: Inputs, recording: Recording) -> None:
    """An analysis of a full run measures whether that position dominates. Once it is pooled, nothing can tell."""
    is_by_default = (
        not recording.pool_steps and not recording.pool_by and {"mean", "max"} & {*pooled_by(recording).values()}
    )
    if is_by_default and 1 < min(map(len, inputs.ids)) <= prompt_depth(recording.prompt_steps) + 1:
        warn(
            "The pooled rows include each prompt's first position, whose activations can dwarf all others; to leave it "
            "out, pass `Recording(pool_steps='all-but-first')`."
        )


def note_outcome(reader: RunReader) -> None:
    run = reader.table
    if run.settings.exact and (n_missed := np.count_nonzero(run.read("missed"))):
        warn(
            f"For {n_missed:,} of the {len(run):,} prompts of {run}, no whole sentence was found that ends at the "
            "target; the column missed marks them. Another `Decoding.seed` or a higher `Decoding.max_new_tokens` may "
            "help."
        )
    if run.reasoning:
        unanswered = (run.read("answer_step") == run.n_steps) & np.isin(run.read("finish_reason"), ["length", "stop"])
        if unanswered.mean() > 0.5:
            warn(
                f"{unanswered.sum():,} of the {len(run):,} texts of {run} were cut off while still reasoning or just "
                "after, and so have no answer; raise `Decoding.max_new_tokens`, or check `Decoding.stop`."
            )
    for site in run.settings.feature_sites.values():
        if site.top:
            _note_dropped(reader, site)
    if idle := [edit for edit in reader.edits if not _touches_a_step(edit, run)]:
        edit = idle[0]
        lacked = f"any {edit['part']}" if "part" in edit else f"a step {_nearest_step(edit)}"
        warn(
            f"The {edit['kind']} edit of {edit['site']} touched no position in {run}, where no text has {lacked}; "
            "choose other `steps=`, such as `steps='0:'`."
        )


def _note_dropped(run: RunReader, site: FeatureSite) -> None:
    dropped = dropped_features(run, site)
    if n_cut := np.count_nonzero(dropped):
        needed = int(site.top + dropped.max())
        warn(
            f"`top={site.top}` cuts off active features of {site.name!r} at {n_cut:,} of the {len(dropped):,} steps of "
            f"{run} ({n_cut / len(dropped):.1%}); keeping all of them takes `top={needed}`."
        )


def _nearest_step(edit: Json) -> int:
    """Return the step of an edit's range that is closest to step 0. A text that has any of them has that one."""
    start = PROMPT_START if edit["start"] is None else edit["start"]
    return int(np.clip(0, start, (NEVER if edit["stop"] is None else edit["stop"]) - 1))


def _touches_a_step(edit: Json, run: RunTable) -> bool:
    if "part" in edit:
        return bool(np.less(*text_bounds(run, edit["part"])).any())
    if (step := _nearest_step(edit)) < 0:
        return bool(step > -run.read("n_input").max())
    # A text that turned non-finite was edited at one step more than it has.
    return step < run.n_steps.max() or "nonfinite" in run.read("finish_reason")
