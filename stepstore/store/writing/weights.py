"""Writing a model's weights group, which holds what attribution needs in order to work without the model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.format import catalog, records
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.attributes import ModelBinding, ModelIdentity, WeightsAttributes
from stepstore.store.format.group import Group, open_group
from stepstore.store.format.layout import CHUNK_BYTES
from stepstore.store.writing.claims import claim
from stepstore.store.writing.groups import (
    ArrayContents,
    create_group,
    damaged_objects,
    write_metadata,
    writing_fixed_object,
)

CLAIM, _REWRITE = "unembed/.claim", "unembed/.rewrite"
_ARRAYS = {
    "unembed": (("vocab", "unit"), "float32"),
    "unembed_bias": (("vocab",), "float32"),
    "token_text": (("vocab",), "string"),
    "token_bytes": (("vocab",), "string"),
    "norm_gain": (("unit",), "float32"),
    "norm_bias": (("unit",), "float32"),
    "out_proj": (("layer", "head_unit", "unit"), "float32"),
    "out_bias": (("layer", "unit"), "float32"),
    "out_norm_gain": (("layer", "unit"), "float32"),
    "stream_scale": (("layer",), "float32"),
    "n_heads": (("layer",), "int32"),
    "head_width": (("layer",), "int32"),
    "layer": (("layer",), "int64"),
}


@dataclass(frozen=True)
class Weights:
    """The contents of a weights group, before it is written."""

    attributes: WeightsAttributes
    sizes: Mapping[str, int]
    """The length of each dimension."""
    sources: Mapping[str, ArrayContents]


def _spec(name: str, sizes: Mapping[str, int]) -> ArraySpec:
    dims, data_type = _ARRAYS[name]
    shape = tuple(sizes[dim] for dim in dims)
    if name == "unembed":
        rows = max(1, min(shape[0], CHUNK_BYTES // (4 * shape[1])))
        per_shard = min(16, -(-shape[0] // rows))
        return ArraySpec(name, dims, shape, data_type, (rows, shape[1]), (per_shard * rows, shape[1]))
    return ArraySpec(name, dims, shape, data_type, (1, *shape[1:]) if name == "out_proj" else shape)


def check_binding(model_folder: Folder, model: ModelIdentity) -> None:
    """Refuse a model whose weights differ from those of the runs that are already stored under this name."""
    # Each run was checked against the weights when it was written, so the first group that opens speaks for all.
    for member in (model_folder / name for name in (catalog.WEIGHTS, *model_folder.children())):
        try:
            if records.kind_of(member) not in ("run", "weights"):
                continue
            bound = open_group(member).attributes_as(ModelBinding).model
        except DamagedStoreError:
            continue
        if difference := bound.difference(model):
            raise StepstoreError(
                f"{model_folder} is bound to {difference}; give these weights their own `model_name=`."
            )
        return


def ask_for_rewriting(folder: Folder) -> None:
    """Leave a note for the next job that has the model, which then writes the damaged part of these weights again."""
    folder.put(_REWRITE, b"", durably=True)


def are_wanted(model_folder: Folder) -> bool:
    """Tell whether a job should call `write_weights`, since they are absent or a repair has asked for that."""
    return not catalog.has_weights(model_folder) or (model_folder / catalog.WEIGHTS).size(_REWRITE) is not None


def write_weights(model_folder: Folder, weights: Weights) -> None:
    """Write the group, or what is damaged of it. If two jobs start together, one writes it and the other waits."""
    folder = model_folder / catalog.WEIGHTS
    with claim(folder, CLAIM, wait=True):
        check_binding(model_folder, weights.attributes.model)
        if not are_wanted(model_folder):
            return
        try:
            group = open_group(folder, is_expected=True)
        except DamagedStoreError:
            _create(folder, weights)
        else:
            if group.attrs["format_version"] == records.FORMAT_VERSION:
                _rewrite_damaged(group, weights.sources)
            else:
                _convert(group, weights)
        if folder.size(_REWRITE) is not None:
            folder.delete(_REWRITE)


def _create(folder: Folder, weights: Weights) -> None:
    contents = [(_spec(name, weights.sizes), source) for name, source in weights.sources.items()]
    create_group(folder, "weights", asdict(weights.attributes), contents)


def _convert(old: Group, weights: Weights) -> None:
    """Write the whole group anew, in today's format. The old objects have other keys, and stay until that is done."""
    _create(old.folder, weights)
    for key in old.fixed_objects.keys() - open_group(old.folder).fixed_objects.keys():
        old.folder.delete(key)


def _rewrite_damaged(group: Group, sources: Mapping[str, ArrayContents]) -> None:
    listing = dict(group.fixed_objects)
    for spec in group.specs.values():
        for index, _ in damaged_objects(group, spec):
            with writing_fixed_object(group.folder, spec, index, sources[spec.name]) as entry:
                listing[spec.key(index)] = entry
            group.folder.sync([spec.key(index)])
    if listing != group.fixed_objects:  # Another release of Blosc may compress the same values to other bytes.
        attrs = group.attrs | {"objects": listing}
        write_metadata(group.folder, group.metadata | {"attributes": attrs}, list(group.specs.values()))
