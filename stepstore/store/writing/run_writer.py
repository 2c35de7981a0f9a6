"""Creating a run, restoring its inputs when it is resumed, and marking it complete."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.format import records
from stepstore.store.format.arrays import ArraySpec, checksum, grid
from stepstore.store.format.attributes import Json
from stepstore.store.format.blocks import read_progress
from stepstore.store.format.group import Group, open_group
from stepstore.store.format.layout import CHUNK_BYTES, RunLayout
from stepstore.store.writing.groups import ArrayContents, create_group, encode_from, put_object

CLAIM = "n_steps/.claim"


@dataclass(frozen=True)
class RunInputs:
    """The arrays of a run that are known before generation starts."""

    per_prompt: Mapping[str, np.ndarray]
    """The arrays `prompt_text`, `n_input` and `repeat`, and the user's columns."""
    input_ids: Callable[[slice], np.ndarray]
    """Returns the token ids of some prompts, padded with -1 to the length of the run's longest prompt."""


def _vector(name: str, dim: str, values: np.ndarray, chunk: int) -> tuple[ArraySpec, ArrayContents]:
    data_type = "string" if values.dtype == object else values.dtype.name
    return ArraySpec(name, (dim,), values.shape, data_type, (min(chunk, len(values)),)), values


def fixed_contents(layout: RunLayout, inputs: RunInputs) -> list[tuple[ArraySpec, ArrayContents]]:
    """Return the specs and values of the arrays that are written when a run is created."""
    n_prompts, positions = layout.n_prompts, int(inputs.per_prompt["n_input"].max())
    rows = max(1, min(n_prompts, CHUNK_BYTES // (4 * positions)))
    ids = ArraySpec("input_ids", ("prompt", "position"), (n_prompts, positions), "int32", (rows, positions))
    coordinates = {
        "prompt": range(n_prompts),
        "step": range(layout.max_steps),
        "layer": layout.layers,
        "edit_layer": layout.edit_layers,
    }
    return [
        *(_vector(dim, dim, np.array(values, np.int64), len(values)) for dim, values in coordinates.items() if values),
        *(_vector(name, "prompt", values, 8192) for name, values in inputs.per_prompt.items()),
        (ids, inputs.input_ids),
    ]


def create_run(folder: Folder, attrs: Json, layout: RunLayout, inputs: RunInputs) -> Group:
    """Write a new run's inputs and metadata. It has no committed block yet."""
    if folder.walk(records.COMMITS):
        raise DamagedStoreError(f"{folder} has committed blocks but no {records.METADATA}; restore it or move the run.")
    by_block = [(spec, None) for spec in (*layout.tiled_specs(), *layout.small_specs())]
    create_group(folder, "run", attrs, [*fixed_contents(layout, inputs), *by_block])
    return open_group(folder)


def restore_inputs(run: Group, layout: RunLayout, inputs: RunInputs) -> None:
    """Rewrite damaged objects of the arrays from `fixed_contents`. Raise if their checksums would change."""
    for planned, source in fixed_contents(layout, inputs):
        spec = run.specs[planned.name]
        for index in grid(spec.shape, spec.object_shape):
            try:
                run.whole_object(spec, index)
            except DamagedStoreError:
                chunks = encode_from(source, spec, index)
                if list(map(checksum, chunks)) != run.fixed_objects[spec.key(index)]["crc32c"]:
                    raise
                run.folder.sync(put_object(run.folder, spec, index, chunks))


def finish_run(run: Group) -> None:
    """Write the completion mark. It repeats every prompt's number of steps, so readers need not open the commits."""
    n_steps, committed = read_progress(run)
    if not committed.all():
        raise StepstoreError(f"{run.folder} lacks {(~committed).sum()} prompts; run the same command again.")
    if run.folder.size(records.COMPLETE) is None:
        records.write_record(run.folder, records.COMPLETE, {"n_steps": n_steps.tolist()})
