"""Deciding whether a run that exists is the one that a job would write."""

from dataclasses import asdict

import numpy as np

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.extraction.operations import same_edits
from stepstore.extraction.prompts.chat import TODAY
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.messages.wording import either
from stepstore.store.folders.base import Folder
from stepstore.store.format import records
from stepstore.store.format.attributes import CopyAttributes, Json, RunAttributes
from stepstore.store.format.catalog import has_weights
from stepstore.store.format.group import Group, open_group
from stepstore.store.reading.reader import RunReader

_NOT_SHOWN = {
    "model": "model",
    "prompts": "prompts",
    "edits": "edits, or another function or donor in them",
    "ids": "token ids",
    "chat_template": "chat template",
}


def resumable(folder: Folder, wanted: RunAttributes, inputs: Inputs) -> Group | None:
    """Return the run in this folder, or None if there is none. Refuse a run with another model, settings or edits."""
    if folder.size(records.METADATA) is None:
        return None
    run = open_group(folder)
    if run.attributes_as(CopyAttributes).derived:
        raise StepstoreError(f"{folder} is an export whose logits were derived; {_other_name()}.")
    found = run.attributes_as(RunAttributes)
    old, new = (
        {"model": None, **asdict(each.settings), "end_tokens": sorted(each.model.end_tokens), "edits": each.edits}
        for each in (found, wanted)
    )
    new["model"] = found.model.difference(wanted.model)
    if same_edits(found.edits, wanted.edits):
        new["edits"] = old["edits"]
    elif any(map(_is_known_only_by_name, found.edits)):
        raise StepstoreError(
            f"{folder} is of an earlier release, which did not record what its function or donor was; {_other_name()}."
        )
    is_of_release_1 = found.settings.ids is None
    is_outdated = is_of_release_1 and old["prompts"] == new["prompts"] and not _has_same_ids(RunReader(run), inputs)
    if is_of_release_1:
        new = _as_release_1_recorded(new, old, has_other_lengths=is_outdated and bool(found.settings.replay))
    for name in new:
        if old[name] != new[name]:
            change = f"{name} {old[name]!r}, not {new[name]!r}"
            change = f"other {_NOT_SHOWN.get(name, name)}" if name in _NOT_SHOWN or len(change) > 200 else change
            raise StepstoreError(f"{folder} exists with {change}; {_other_name()}, or repeat its settings.")
    if is_outdated or (is_of_release_1 and _lost_leading_spaces(RunReader(run))):
        raise StepstoreError(
            f"{folder} was begun by release 1, with other token ids, end tokens or leading spaces than these prompts "
            f"get now; {_other_name()}."
        )
    return run


def _is_known_only_by_name(edit: Json) -> bool:
    return edit["kind"] in ("apply", "patch") and "function" not in edit and "contents" not in edit.get("source", {})


def _other_name() -> str:
    return either("choose another --run", "give the run another name")


def _as_release_1_recorded(new: Json, old: Json, *, has_other_lengths: bool) -> Json:
    """Leave out of a comparison what release 1 did not record. The ids themselves are compared instead."""
    unknown = ["ids", "chat_template", "reasoning", "end_tokens", *["max_new_tokens"] * has_other_lengths]
    options = {name: value for name, value in new["chat_options"].items() if name != TODAY}
    return new | {name: old[name] for name in unknown} | {"chat_options": options}


def _has_same_ids(run: RunReader, inputs: Inputs) -> bool:
    if set(run.model.end_tokens) != set(inputs.end_tokens):
        return False
    for start in range(0, len(inputs), 4096):
        try:
            stored = run.sources.arrays.group.read("input_ids", slice(start, min(start + 4096, len(inputs))))
        except DamagedStoreError:  # The job writes them again, and then checks them against their checksums.
            continue
        if not all(np.array_equal(row[row >= 0], ids) for row, ids in zip(stored, inputs.ids[start:], strict=False)):
            return False
    if inputs.completions is None or not len(run.table):
        return True
    limit = run.settings.max_new_tokens
    pairs = zip(run.table.prompts.tolist(), run.table.read_steps("token"), strict=True)
    return all(tokens.tolist() == inputs.completions[prompt][:limit] for prompt, tokens in pairs)


def _lost_leading_spaces(run: RunReader) -> bool:
    if run.table.is_whole or not len(run.table) or not has_weights(run.folder.parent):
        return False
    vocabulary, texts = (
        run.weights.read("token_text"),
        zip(run.table.read_steps("token"), run.table.read("completion"), strict=True),
    )
    return any(vocabulary[tokens[0]].startswith(" ") and text[0] != " " for tokens, text in texts if text)
