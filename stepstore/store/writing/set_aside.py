"""Keeping what a repair takes out of a run, under the same keys in a hidden folder, until it has been made again."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.store.folders.base import Folder
from stepstore.store.folders.cache import new_scope
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format import records
from stepstore.store.format.bands import band_prompts, objects_by_band
from stepstore.store.format.group import Group

_PIECE_BYTES = 16 << 20


def set_aside(run: Group, bands: Collection[int]) -> None:
    """Move some bands and the completion mark out of a run, so that the next job for it writes them again."""
    folder, aside, present = run.folder, run.folder / records.SET_ASIDE, objects_by_band(run, run.folder)
    discard_replaced(run)
    # A job clears a band that has no commit. So the commit goes last, and an interrupted repair loses nothing.
    for band in bands:
        _move(folder, aside, sorted(present[band], key=lambda key: not key.startswith("n_steps/")))
        _move(folder, aside, [records.commit_key(band)])
    _move(folder, aside, [records.COMPLETE])


def discard_replaced(run: Group) -> None:
    """Delete what was set aside of the bands that are committed again. Texts that came out differently are kept."""
    aside = run.folder / records.SET_ASIDE
    if not aside.walk():
        return
    kept = run.folder / f"n_steps/.earlier-{new_scope()[:8]}"
    for band, objects in objects_by_band(run, aside).items():
        commit = run.find_commit(band)
        if commit is None or None in map_requests(run.folder, run.folder.size, commit["objects"]):
            continue
        keys = [*objects, records.commit_key(band)]
        if _has_other_texts(run, aside, band):
            _move(aside, kept, keys)
            prompts = band_prompts(run, band)
            warn(f"Prompts {prompts[0]} to {prompts[-1]} now have other texts; their earlier data stays in {kept}.")
        else:
            list(map_requests(aside, aside.delete, keys))
    if not objects_by_band(run, aside):
        run.folder.delete(records.SET_ASIDE)


def _has_other_texts(run: Group, aside: Folder, band: int) -> bool:
    earlier, prompts = run.moved_to(aside), band_prompts(run, band)
    for name, *steps in (("completion",), ("token", slice(run.specs["token"].chunks[1]))):
        with suppress(StepstoreError):  # The damage may have been to this very array.
            return not np.array_equal(earlier.read(name, prompts, *steps), run.read(name, prompts, *steps))
    return False


def _move(source: Folder, target: Folder, keys: list[str]) -> None:
    """Move those of some objects that exist. At any moment each is whole in at least one of the two folders."""
    for key in keys:
        if (size := source.size(key)) is None:
            continue
        if isinstance(source, LocalFolder) and isinstance(target, LocalFolder):
            (target.path / key).parent.mkdir(parents=True, exist_ok=True)
            (source.path / key).replace(target.path / key)
            continue
        upload = target.upload(key, size)
        try:
            for start in range(0, size, _PIECE_BYTES):
                upload.append([source.get(key, (start, min(size, start + _PIECE_BYTES))) or b""])
            upload.finish()
        finally:
            upload.discard()
        source.delete(key)
    target.sync(keys)
    source.sync(keys)
