"""Length control: calibrate a controller on a stored run, then steer new texts toward their own targets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from stepstore.analysis.results.json_files import check_json_path
from stepstore.columns import COLUMN_PREFIX, as_numbers, find_column
from stepstore.errors import StepstoreError, require_positive
from stepstore.extraction.jobs.plan import Plan
from stepstore.extraction.options import TEXT_ONLY, Compute, Decoding, Recording
from stepstore.extraction.prompts.tokenizing import Inputs
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.intervention.controller import Controller, Steer
from stepstore.intervention.sweeps import decoding_of, inputs_for, model_folder, model_source, write_conditions
from stepstore.store.folders.locations import Location
from stepstore.store.format import catalog, records
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, reader_of
from stepstore.tables import TableLike

_HELD_OUT_PROMPTS = 48


def calibrate(
    run: RunLike,
    targets: Iterable[float],
    *,
    held_out: int = _HELD_OUT_PROMPTS,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    compute: Compute = Compute(),
) -> Controller:
    """Learn a direction from a run's `resid_post`, and choose its layer and gains on `held_out` of its prompts.

    `targets` are lengths in words like those that will be asked for. This takes minutes, in this process.
    """
    require_positive(held_out=held_out)
    reader, wanted = reader_of(run), _checked(np.array(list(targets), float))
    return _calibrate(reader, model_source(reader, model, tokenizer), wanted, decoding_of(run), held_out, seed, compute)


def _checked(targets: np.ndarray) -> np.ndarray:
    if not len(targets) or not (np.isfinite(targets) & (targets >= 1)).all():
        raise StepstoreError("Every target must be a number of words, 1 or more; correct the targets.")
    return targets


def _calibrate(
    run: RunReader,
    source: ModelSource,
    targets: np.ndarray,
    decoding: Decoding,
    held_out: int,
    seed: int,
    compute: Compute,
) -> Controller:
    from stepstore.extraction.jobs.job import check_same_model
    from stepstore.intervention import calibration

    learning, bench = calibration.split_prompts(run, held_out, seed)
    check_same_model(source.model.identity, run.model)
    return calibration.search(source.model, learning, bench, targets, decoding, compute.batch_size, compute.progress)


def control(
    run: RunLike,
    prompts: TableLike,
    *,
    target: str,
    name: str,
    controller: Controller | None = None,
    save: Location | None = None,
    template: str | None = None,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    store: Location | None = None,
    decoding: Decoding | None = None,
    recording: Recording = TEXT_ONLY,
    compute: Compute = Compute(),
) -> Run:
    """Generate for new prompts, steering each text toward the number of words in its column `target`.

    No text is cut and no token forced. Without `controller`, one is calibrated on `run` first, and written to
    `save` if that is given. The other options are those of `sweep`.
    """
    reader = reader_of(run)
    source = model_source(reader, model, tokenizer)
    inputs = inputs_for(reader, source, prompts, template)
    targets, decoding = _targets(inputs, target), decoding or decoding_of(run)
    if (decoding.max_new_tokens or np.inf) <= targets.max():
        raise StepstoreError(
            f"{targets.max():g} words do not fit {decoding.max_new_tokens} tokens; raise --max-new-tokens."
        )
    if controller is None:  # whatever can be refused is, before minutes are spent
        folder = model_folder(reader, store)
        catalog.check_store(folder.parent)
        catalog.check_name("run", name)
        Plan(reader.model, source.limits.context, inputs, decoding, recording)
        if save is not None:
            check_json_path(save)
        if (folder / name).size(records.COMPLETE) is not None:
            raise StepstoreError(f"{folder / name} exists; choose another --run, or give its saved --controller.")
        controller = _calibrate(reader, source, targets, replace(decoding, beams=1), _HELD_OUT_PROMPTS, 0, compute)
    if save is not None:
        controller.save(save)
    steer = Steer(controller.direction, controller, targets, target)
    return write_conditions(reader, source, inputs, {name: steer}, store, decoding, recording, compute)[name]


def _targets(inputs: Inputs, column: str) -> np.ndarray:
    names = [name.removeprefix(COLUMN_PREFIX) for name in inputs.per_prompt if name.startswith(COLUMN_PREFIX)]
    return _checked(
        as_numbers(inputs.per_prompt[COLUMN_PREFIX + find_column(column, names, "The prompt table")], column)
    )
