"""The options of a generation job, in four groups: model, decoding, recording and compute."""

import math
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from stepstore.choices import DTYPES, QUANTIZATIONS
from stepstore.errors import StepstoreError, require_choice, require_one_cluster, require_positive
from stepstore.sites import DEFAULT_SITES, resolve_sites

DEFAULT_NEW_TOKENS = 64
MAX_NEW_TOKENS = 131_072


def id_or_absolute_path(name: str | os.PathLike[str]) -> str:
    path = Path(name).expanduser()
    return os.path.abspath(path) if os.fspath(name) and path.is_dir() else os.fspath(name)


@dataclass(frozen=True)
class ModelSpec:
    """Which weights to load, and how."""

    id: str | os.PathLike[str]
    """A Hugging Face model id or a folder."""
    _: KW_ONLY
    revision: str | None = None
    dtype: str | None = None
    """float32, bfloat16 or float16. By default float32 on a CPU, and the checkpoint's own on a GPU."""
    device: str | None = None
    """cpu, cuda, cuda:1, mps (untested), or auto to split the model over all GPUs. By default the first CUDA GPU."""
    quantize: str | None = None
    """4bit or 8bit, through bitsandbytes."""
    adapter: str | os.PathLike[str] | None = None
    """A LoRA adapter's id or folder."""
    trust_remote_code: bool = False
    """Run code that comes with the model. Never read from a store."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", id_or_absolute_path(self.id))
        if self.adapter is not None:
            object.__setattr__(self, "adapter", id_or_absolute_path(self.adapter))
        if self.dtype is not None:
            require_choice("dtype", self.dtype, DTYPES)
        if self.quantize is not None:
            require_choice("quantisation", self.quantize, QUANTIZATIONS)

    @property
    def default_name(self) -> str:
        """The model's name in a store, unless another is chosen. It is the last part of the id."""
        return "-".join(os.path.basename(str(self.id).rstrip("/")).split()).strip("._")


def as_spec(model: str | os.PathLike[str] | ModelSpec) -> ModelSpec:
    return model if isinstance(model, ModelSpec) else ModelSpec(model)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How tokens are chosen. Greedy unless asked otherwise, whatever the checkpoint's generation config says."""

    max_new_tokens: int | None = None
    """The most steps of one generation: 64 by default, or the longest completion of a replay."""
    temperature: float | None = None
    """0 is greedy. By default 1 if `top_k` or `top_p` is given, else 0."""
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    seed: int = 0
    beams: int = 1
    stop: Sequence[str] = ()
    """End a generation at the step that completes one of these strings, which stays in the text."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        require_positive(max_new_tokens=self.max_new_tokens, top_k=self.top_k, beams=self.beams)
        limits = {
            f"--max-new-tokens must be at most {MAX_NEW_TOKENS:,}": (self.max_new_tokens or 0) <= MAX_NEW_TOKENS,
            "--temperature must be 0 or more": 0 <= self.effective_temperature < math.inf,
            "--top-p must be above 0 and at most 1": self.top_p is None or 0 < self.top_p <= 1,
            "--repetition-penalty must be above 0": 0 < self.repetition_penalty < math.inf,
            "--seed must be 0 or more": self.seed >= 0,
            "--stop must not be empty": all(self.stop),
            "--beams must be 1 when sampling": self.beams == 1 or self.effective_temperature == 0,
        }
        for limit, holds in limits.items():
            if not holds:
                raise StepstoreError(f"{limit}; change it or leave it out.")

    @property
    def effective_temperature(self) -> float:
        if self.temperature is None:
            return 0.0 if self.top_k is None and self.top_p is None else 1.0
        return float(self.temperature)


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What is stored besides the small arrays, which always are."""

    sites: Sequence[str] = DEFAULT_SITES
    layers: Sequence[int] | None = None
    """All by default. Negative numbers count back from the last."""
    logits: Literal["full", "none"] | int = "full"
    """A number K keeps the K highest."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "sites", tuple(site.name for site in resolve_sites(self.sites)))
        if self.logits not in ("full", "none") and not (isinstance(self.logits, int) and self.logits > 0):
            raise StepstoreError(f"--logits is {self.logits!r}; give full, none or a positive number.")


TEXT_ONLY = Recording(sites=(), logits="none")


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How the work is carried out. None of it is part of a run's identity, so it may change on resuming."""

    batch_size: int | None = None
    """Prompts generated at once. By default chosen from free memory; lowered when that runs out."""
    workers: int | None = None
    """Start this many local worker processes, each with its own GPU where there are GPUs."""
    scheduler: str | None = None
    """The address of a running Dask scheduler whose workers can reach the model and the store."""
    compile: bool = False
    """Run decode steps through torch.compile, and so as CUDA graphs on a GPU."""
    check_space: bool = True
    """Refuse a job that would not fit the disk if every generation ran to the token limit."""
    progress: bool = True

    def __post_init__(self) -> None:
        require_positive(batch_size=self.batch_size)
        require_one_cluster(self.workers, self.scheduler)
