"""What both studies are told and what they offer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from stepstore.choices import STUDY_SIZES
from stepstore.errors import require_choice, require_positive
from stepstore.extraction.options import Compute, ModelSpec, as_spec
from stepstore.store.folders.locations import Location
from stepstore.studies.jobs import StudyJob, cost_of


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    size: str = "small"
    """`small`, `medium` or `paper`; docs/studies.md lists what each runs."""
    max_new_tokens: int | None = None
    """64 by default, or four for each word of the largest N if that is more."""
    seed: int = 0
    device: str | None = None
    """This and the next three apply to every model of the study, as in `ModelSpec`."""
    dtype: str | None = None
    quantize: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("size", self.size, STUDY_SIZES)
        require_positive(max_new_tokens=self.max_new_tokens)

    @abstractmethod
    def jobs(self) -> list[StudyJob]:
        """List everything that the study will generate."""

    def cost(self) -> pd.DataFrame:
        """Each job's tokens and bytes, if every generation runs to the limit. Loads no weights."""
        return cost_of(self.jobs())

    @abstractmethod
    def run(self, out: Location, *, compute: Compute = Compute()) -> Path:
        """Do what is not yet done in the folder `out`, and return the path of its report."""

    def model_spec(self, model: Location | ModelSpec) -> ModelSpec:
        given = {name: getattr(self, name) for name in ("device", "dtype", "quantize", "trust_remote_code")}
        return replace(as_spec(model), **{name: value for name, value in given.items() if value})
