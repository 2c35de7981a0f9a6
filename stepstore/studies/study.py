"""The base class of a study: the options that all studies have, and what each must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import pandas as pd

from stepstore.arguments.checks import require_choice, require_positive, require_seed
from stepstore.arguments.choices import STUDY_SIZES
from stepstore.extraction.options import Compute, ModelSpec, as_spec
from stepstore.selection.values import as_list
from stepstore.store.folders.locations import Location
from stepstore.studies.jobs import StudyJob, cost_of

_COUNTS = ("limit", "max_words", "random_sets", "repeats")


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    """The base class of a study. A subclass lists its `jobs`, and its `run` carries them out in a `Workspace`."""

    size: str = "small"
    """`small`, `medium` or `paper`. Each study decides what these mean."""
    max_new_tokens: int | None = None
    """The token limit. The default is 64, or more if the study asks for long texts."""
    seed: int = 0
    """The seed of the sampling, and of any training."""
    device: str | None = None
    """The device for every model of the study, as in `ModelSpec`."""
    dtype: str | None = None
    """The precision for every model, as in `ModelSpec`."""
    quantize: str | None = None
    """The quantisation for every model, as in `ModelSpec`."""
    trust_remote_code: bool = False
    """Whether to run code that comes with a model."""
    parts: Sequence[str] = ()
    """Which of `part_names` to run and to report, by default all. A later call on the same folder may name more."""
    part_names: ClassVar[Sequence[str]] = ()
    """The parts that this study has."""

    def __post_init__(self) -> None:
        require_choice("size", self.size, STUDY_SIZES)
        require_positive(max_new_tokens=self.max_new_tokens)
        require_seed(self.seed)
        # What is too few is for each study to say.
        counts = {name: getattr(self, name, None) for name in _COUNTS}
        require_positive(**{name: count for name, count in counts.items() if isinstance(count, int) and count > 0})
        if self.part_names:
            object.__setattr__(self, "parts", tuple(map(str.lower, as_list(self.parts or self.part_names))))
            for part in self.parts:
                require_choice("part", part, self.part_names)

    @abstractmethod
    def jobs(self) -> list[StudyJob]:
        """List everything that the study will generate.

        Returns:
            One job for each run or sweep.
        """

    def cost(self) -> pd.DataFrame:
        """Work out what the study costs if every generation runs to the token limit. This loads no weights.

        Returns:
            A table with the texts, tokens and bytes of each job.
        """
        return cost_of(self.jobs())

    @abstractmethod
    def run(self, out: Location, *, compute: Compute = Compute()) -> Path:
        """Carry out the study, or what is left of it.

        Args:
            out: The study's folder.
            compute: The batch size, workers and other options that change nothing but rounding.

        Returns:
            The path of its report.
        """

    def model_spec(self, model: Location | ModelSpec) -> ModelSpec:
        """Apply the study's device, precision and quantisation to a model.

        Args:
            model: A Hub id, a folder or a `ModelSpec`.

        Returns:
            The spec for a `StudyModel`.
        """
        given = {name: getattr(self, name) for name in ("device", "dtype", "quantize", "trust_remote_code")}
        return replace(as_spec(model), **{name: value for name, value in given.items() if value})
