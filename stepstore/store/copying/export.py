"""Copying a store, or a part of it, to a folder, a URL, a zip file or an HDF5 file."""

from collections.abc import Iterable, Sequence

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.progress import Advance, progress_bar
from stepstore.store.copying.data_card import data_card
from stepstore.store.copying.draft_store import draft_store, require_unused
from stepstore.store.copying.hdf5 import write_hdf5
from stepstore.store.copying.subset import Subset
from stepstore.store.folders.base import Folder
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format import arrays, catalog, records
from stepstore.store.format.group import Group
from stepstore.store.format.layout import PER_PROMPT, PER_STEP
from stepstore.store.reading.run import Run, RunLike, open_run, reader_of
from stepstore.store.writing import run_writer
from stepstore.store.writing.blocks import BlockWriter, WriterPool
from stepstore.store.writing.consolidating import consolidate
from stepstore.store.writing.groups import put_object


def export(
    source: RunLike,
    destination: Location,
    *,
    runs: Sequence[str] | None = None,
    sites: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    logits: bool = True,
    prompts: Iterable[int] | None = None,
    where: Sequence[str] = (),
    partial: bool = False,
    progress: bool = True,
) -> None:
    """Copy a store or a part of it, with the weights and a data card. The copy appears only when it is whole.

    Args:
        source: A store, a model's folder in it, or one run.
        destination: A new folder, `s3://` URL, `.zip` file or `.h5` file.
        runs: The runs to copy, named as `RUN` or `MODEL/RUN`. By default all are copied.
        sites: The sites to copy. The default is all that were recorded.
        layers: The layers to copy. The default is all that were recorded.
        logits: Whether to copy the logits.
        prompts: The numbers of the prompts to copy. The copy counts from 0 again, and keeps the old numbers in the
            column `original_prompt`.
        where: Conditions on the prompts, as for `Run.where`.
        partial: Accept unfinished runs, and copy their committed prompts.
        progress: Whether to show a progress bar.

    Examples:
        >>> ss.export("store", "small.zip", sites=["resid_post"], layers=[1], logits=False, where=["n=5"])
        >>> ss.info("small.zip")[["prompts", "sites", "layers"]]
           prompts         sites layers
        0        8  [resid_post]    [1]
    """
    target = open_folder(destination)
    if str(target).lower().endswith((".zip", ".h5")) and not isinstance(target, LocalFolder):
        raise StepstoreError(f"{target} exists already or is not local; give a new file on this machine.")
    require_unused(target)
    opened = [source] if isinstance(source, Run) else _open_runs(open_folder(source), runs, partial)
    chosen = None if prompts is None else list(prompts)
    narrowed = [(run if chosen is None else run.select(chosen)).where(*where) for run in opened]
    subsets = [Subset.of(reader_of(run), sites, layers, logits) for run in narrowed]
    with progress_bar("Exporting", sum(map(len, narrowed)), show=progress) as advance:
        if isinstance(target, LocalFolder) and target.path.suffix.lower() == ".h5":
            with draft_path(target.path) as path:
                write_hdf5(path, subsets, advance)
            return
        with draft_store(target) as draft:
            for subset in subsets:
                folder = subset.run.group.folder
                _copy_weights(subset.run.weights, draft / folder.parent.name / catalog.WEIGHTS)
                _copy_run(subset, draft / folder.parent.name / folder.name, advance)
            for name in {subset.run.group.folder.parent.name for subset in subsets}:
                consolidate(draft / name)
            draft.put("README.md", [data_card(subsets, draft.bytes_written).encode()])


def _open_runs(top: Folder, names: Sequence[str] | None, partial: bool) -> list[Run]:
    found = {f"{folder.parent.name}/{folder.name}": folder for folder in catalog.find_runs(top)}
    kept: dict[str, Folder] = {}
    for name in found if names is None else names:
        matching = {full: folder for full, folder in found.items() if name in (full, folder.name)}
        if not matching:
            raise StepstoreError(f"{top} has no run {name!r}; use one of: {', '.join(found)}.")
        kept |= matching
    if not kept:
        raise StepstoreError(f"{top} has no runs to export; give a store that has.")
    return [open_run(str(folder), partial=partial) for folder in kept.values()]


def _copy_weights(weights: Group, target: Folder) -> None:
    if target.size(records.METADATA) is not None:
        return
    for name, spec in weights.specs.items():
        target.put(f"{name}/{records.METADATA}", [records.dump(spec.metadata())])
        for index in arrays.grid(spec.shape, spec.object_shape):
            put_object(target, spec, index, weights.whole_object(spec, index))
    records.write_last(target, records.METADATA, weights.metadata)


def _copy_run(subset: Subset, target: Folder, advance: Advance) -> None:
    copy = run_writer.create_run(target, subset.attrs, subset.layout, subset.inputs)
    with WriterPool(threads=4, backlog=8) as pool:
        for number, (start, block) in enumerate(subset.blocks()):
            run, out = block.run, BlockWriter(copy, number, pool)
            for rows, values in block.tiles():
                out.put_rows(values, start + np.searchsorted(run.prompts, rows.prompt), rows.step)
            small = {name: run.read(name) for name in (*PER_STEP, *PER_PROMPT)}
            for index, prompt in enumerate(out.prompts):
                out.end(prompt, {name: values[index] for name, values in small.items()})
            out.commit()
            advance(len(run.prompts))
    records.write_record(target, records.COMPLETE, {"n_steps": subset.run.n_steps.tolist()})
