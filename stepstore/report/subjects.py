"""The runs of a report: their targets, their settings, and which of them can be compared."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepstore.analyze.metrics import default_column
from stepstore.errors import StepstoreError
from stepstore.report.sections import shortened
from stepstore.store.columns import as_numbers
from stepstore.store.run import Run, RunReader
from stepstore.text import format_edit, format_settings, ranges

_USUAL_TARGETS = ("n", "keep", "target")
_RECORDING = ("sites", "layers", "logits")


@dataclass(frozen=True, eq=False)
class Subject:
    reader: RunReader
    target: str | None
    """The column of requested lengths in words."""

    @property
    def is_edited(self) -> bool:
        return bool(self.reader.group.attrs["edits"])

    @property
    def has_dla(self) -> bool:
        return "mlp_out" in self.reader.sites and ("attn_out" in self.reader.sites or self.has_heads)

    @property
    def has_heads(self) -> bool:
        # An edit of the attention term lies between the heads and the stream.
        sites, edited = self.reader.sites, {edit["site"] for edit in self.reader.group.attrs["edits"]}
        return "head_out" in sites and ("attn_out" in sites or "attn_out" not in edited)

    def shuffled(self) -> np.ndarray:
        """The order in which prompts are sampled. It is the same for runs with the same prompts."""
        return np.random.default_rng(0).permutation(self.reader.prompts)

    def sample(self, count: int) -> Run:
        return Run(self.reader.narrowed(np.sort(self.shuffled()[:count])))


def with_targets(readers: Sequence[RunReader], target: str | None) -> list[Subject]:
    if target is None:
        return [Subject(run, next(filter(None, (_numeric(run, n) for n in _USUAL_TARGETS)), None)) for run in readers]
    subjects = [Subject(run, _numeric(run, target)) for run in readers]
    if not any(subject.target for subject in subjects):
        as_numbers(readers[0].column(target), target)  # says what is wrong with it
        raise StepstoreError(f"{target!r} is no column of the prompts; name one of theirs as --target.")
    return subjects


def _numeric(run: RunReader, name: str) -> str | None:
    column = default_column(run, None, name)
    is_numeric = column is not None and np.isfinite(pd.to_numeric(run.column(column), errors="coerce")).all()
    return column if is_numeric else None


def comparable(subjects: Sequence[Subject]) -> list[list[Subject]]:
    """Runs that differ only in their edits, with the unedited ones first."""
    groups: dict[object, list[Subject]] = {}
    for subject in sorted(subjects, key=lambda subject: subject.is_edited):
        run = subject.reader
        settings = json.dumps({key: value for key, value in run.settings.items() if key not in _RECORDING})
        groups.setdefault((run.group.folder.parent.name, settings, run.prompts.tobytes()), []).append(subject)
    return [group for group in groups.values() if len(group) > 1 and group[-1].is_edited]


def facts(subject: Subject) -> dict[str, str]:
    run = subject.reader
    model = ", ".join(str(run.model[key]) for key in ("id", "dtype", "quantize", "adapter") if run.model[key])
    recorded = f"{', '.join(run.sites)} of layers {ranges(run.layers)}" if run.sites else "no activations"
    return {
        "model": shortened(f"{model}; fingerprint {run.model['fingerprint'][:12]}", 400),
        "settings": shortened(format_settings(run.settings), 800),
        "recorded": f"{recorded}; logits: {run.settings['logits']}",
        "edits": shortened("\n".join(map(format_edit, run.group.attrs["edits"])), 800) or "none",
    }
