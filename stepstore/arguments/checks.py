"""The checks that many arguments share: choices, counts, seeds and devices."""

import importlib.util
from collections.abc import Collection

from stepstore.errors import StepstoreError

MOST_OF_ANY_COUNT = 100_000_000
COUNT_LIMITS = {
    **dict.fromkeys(["beams", "folds", "random_sets", "seeds", "workers"], 1024),
    **dict.fromkeys(["components", "epochs", "max_words", "rank"], 10_000),
    **dict.fromkeys(["max_new_tokens", "context"], 131_072),
    **dict.fromkeys(["batch_size", "repeats", "resamples"], 1_000_000),
    "buffer_bytes": 1 << 40,
}
"""The largest value of each count in an option, by the option's name. docs/reference.md lists them."""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise StepstoreError(f"Unknown {what} {value!r}; use one of: {', '.join(map(str, choices))}.")


def require_positive(**options: int | None) -> None:
    """Refuse counts below 1, and above the limit that `COUNT_LIMITS` has for an option of their name."""
    for name, value in options.items():
        most = COUNT_LIMITS.get(name, MOST_OF_ANY_COUNT)
        if value is not None and not 1 <= value <= most:
            shown = f"{value}" if abs(value) < 1e18 else "out of range"
            remedy = "give 1 or more" if value < 1 else f"give at most {most:,}"
            raise StepstoreError(f"`{name}=` is {shown}; {remedy}.")


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**64:
        raise StepstoreError("`seed=` must be 0 or more, and below 2^64; change it or leave it out.")


def require_device(device: str, n_gpus: int, *others: str) -> None:
    """Refuse a device that is not the CPU, one of this machine's GPUs, or one of `others`."""
    known = ["cpu", *["cuda"][:n_gpus], *(f"cuda:{index}" for index in range(n_gpus)), *others]
    if device not in known:
        raise StepstoreError(f"No device {device!r} here; use one of: {', '.join(known)}.")


def require_one_cluster(workers: int | None, scheduler: str | None) -> None:
    require_positive(workers=workers)
    if workers and scheduler:
        raise StepstoreError("Both `Compute.workers` and `Compute.scheduler` are given; keep one.")


def require_model_extra(purpose: str) -> None:
    """Refuse to go on if torch or transformers is not installed. `purpose` names what needs them."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise StepstoreError(
            f"{purpose} needs the 'model' extra; in the stepstore checkout, run: pip install '.[model]'"
        )
