"""Opening the weights that belong to a run, and applying their final norm and soft cap."""

from typing import Any

import numpy as np

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.selection.prompt_places import spellings
from stepstore.store.folders.cache import cache
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import ModelBinding, RunAttributes, WeightsAttributes
from stepstore.store.format.group import Group


def open_weights(run: Group) -> Group:
    """Open the weights beside a run, and check that they are those of its model."""
    try:
        return cache.remembered((run.scope, catalog.WEIGHTS), lambda: _open(run), lambda _: 1 << 18)
    except StepstoreError as error:
        raise run.gone() or error from None


def _open(run: Group) -> Group:
    folder = run.folder.parent / catalog.WEIGHTS
    metadata = records.read_group_metadata(folder)
    if metadata is None and catalog.has_weights(run.folder.parent):
        raise catalog.without_metadata(folder)
    if metadata is None and run.attributes_as(RunAttributes).without_weights:
        raise StepstoreError(
            f"This needs the model's weights, and {run.folder} was exported with --no-weights; export it with them, "
            f"or copy them to {folder}."
        )
    if metadata is None:
        raise DamagedStoreError(f"{folder} is missing; copy it beside the run, or run the same extract command again.")
    weights = Group(folder, metadata)
    require_same_model(run, weights)
    return weights


def require_same_model(run: Group, weights: Group) -> None:
    if weights.attributes_as(ModelBinding).model.difference(run.attributes_as(ModelBinding).model):
        raise StepstoreError(f"{weights.folder} holds another model's weights than {run.folder}; move the run back.")


def normalised(stream: np.ndarray, constants: WeightsAttributes) -> np.ndarray:
    """Normalise (row, unit) values in place, as the final norm does but without its gain and bias."""
    if constants.norm == "layer":
        stream -= stream.mean(axis=1, keepdims=True)
    stream /= np.sqrt(np.square(stream).mean(axis=1, keepdims=True) + constants.norm_eps)
    return stream


def soft_capped(logits: Any, constants: WeightsAttributes) -> Any:
    """Apply the model's soft cap to logits, if it has one."""
    return constants.softcap * np.tanh(logits / constants.softcap) if constants.softcap else logits


def token_spellings(weights: Group) -> list[bytes]:
    """Return the bytes of every token."""

    def read() -> list[bytes]:
        texts = weights.read("token_text")
        return spellings(texts, weights.read("token_bytes") if "token_bytes" in weights.specs else [""] * len(texts))

    return cache.remembered((weights.scope, "spellings"), read, lambda tokens: 50 * len(tokens))


def spelled_out(weights: Group, ids: np.ndarray) -> str:
    """Return the text of some tokens, special ones included. Characters that span tokens are put together again."""
    return b"".join(map(token_spellings(weights).__getitem__, ids)).decode(errors="replace")
