"""Copying a run, or a model's weights, into a folder. A copy that was interrupted goes on where it stopped."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from stepstore.messages.progress import Advance
from stepstore.store.copying.subset import Subset
from stepstore.store.folders.base import Folder
from stepstore.store.format import records
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.bands import band_prompts, block_prompts, missing_bands, written_chunks
from stepstore.store.format.group import Group, open_group
from stepstore.store.format.layout import is_pooled, is_tiled, own_name
from stepstore.store.format.private_paths import without_paths
from stepstore.store.writing import run_writer
from stepstore.store.writing.bands import BandWriter
from stepstore.store.writing.groups import create_group
from stepstore.store.writing.labels import write_labels
from stepstore.store.writing.pool import WriterPool


def copy_weights(weights: Group, target: Folder) -> None:
    if target.size(records.METADATA) is None:
        contents = [(replace(spec, separator="."), partial(weights.read, name)) for name, spec in weights.specs.items()]
        create_group(target, "weights", without_paths(weights.attrs), contents)


def copy_run(subset: Subset, target: Folder, advance: Advance) -> None:
    if target.size(records.METADATA) is None:
        run_writer.create_run(target, subset.attrs, subset.layout, subset.inputs)
    copy = open_group(target)
    missing = missing_bands(copy)
    advance(subset.layout.n_prompts - sum(len(band_prompts(copy, band)) for band in missing))
    with WriterPool(threads=4, backlog=8) as pool:
        for band in missing:
            _copy_band(subset, copy, BandWriter(copy, band, pool))
            advance(len(band_prompts(copy, band)))
    run_writer.finish_run(copy)
    # An earlier attempt may have copied labels that have changed since. The export's own claim covers the run.
    copy.read_mark()
    write_labels(copy, {**dict.fromkeys(copy.labels), **subset.labels}, lambda: None, is_listed=False)


def _copy_band(subset: Subset, copy: Group, out: BandWriter) -> None:
    group, of_band = subset.run.sources.arrays.group, subset.narrowed(out.prompts)
    recoded = []
    for spec in filter(is_tiled, copy.specs.values()):
        original = group.specs.get(spec.name) if group else None
        is_alike = original and (original.chunks, original.shape[1]) == (spec.chunks, spec.shape[1])
        if group and original and is_alike and subset.run.table.is_whole:
            indices = written_chunks(copy, spec, out.prompts, of_band.run.table.n_steps)
            out.put_sealed(spec, _same_chunks(subset, group, original, indices))
        else:
            recoded.append(spec)
    for spec in filter(is_pooled, copy.specs.values()):
        indices = written_chunks(copy, spec, out.prompts, of_band.run.table.n_steps)
        out.put_sealed(spec, _pooled_chunks(subset, spec, indices))
    endings = of_band.endings()
    for block in out.blocks:
        prompts = block_prompts(copy, block)
        of_block = subset.narrowed(prompts)
        for rows, values in of_block.tiles(recoded):
            out.put_rows(values, prompts.start + np.searchsorted(of_block.run.table.prompts, rows.prompt), rows.step)
        out.end_block(block, endings[prompts.start - out.prompts.start : prompts.stop - out.prompts.start])


def _pooled_chunks(subset: Subset, spec: ArraySpec, indices: Iterator[Index]) -> Iterator[tuple[Index, bytes]]:
    return ((index, spec.encode_chunk(subset.pooled_chunk(spec, index))) for index in indices)


def _same_chunks(
    subset: Subset, group: Group, original: ArraySpec, indices: Iterator[Index]
) -> Iterator[tuple[Index, bytes]]:
    """Yield the chunks that have these indices in the copy, without decoding them."""
    if layers := subset.layout.layers_of(own_name(original)):
        places = [group.layers_of(original.dims[2]).index(layer) for layer in layers]
        in_copy = {(*index[:2], places[index[2]], *index[3:]): index for index in indices}
    else:
        in_copy = {index: index for index in indices}
    for index, sealed in group.sealed_chunks(original, in_copy):
        yield in_copy[index], sealed
