"""Opening the weights that belong to a run."""

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import ModelBinding
from stepstore.store.format.group import Group


def open_weights(run: Group) -> Group:
    """Open the weights beside a run, and check that they are those of its model."""
    folder = run.folder.parent / catalog.WEIGHTS
    metadata = records.read_group_metadata(folder)
    if metadata is None:
        raise DamagedStoreError(f"{folder} is missing; copy it beside the run, or run the same extract command again.")
    weights = Group(folder, metadata)
    if weights.attributes_as(ModelBinding).model.fingerprint != run.attributes_as(ModelBinding).model.fingerprint:
        raise StepstoreError(f"{folder} holds another model's weights than {run.folder}; move the run back.")
    return weights
