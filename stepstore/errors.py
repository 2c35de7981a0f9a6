"""The errors that users are meant to see, and the checks that many options share."""

import importlib.util
from collections.abc import Collection

from stepstore.messages import worded
from stepstore.url_secrets import without_secrets

MOST_OF_ANY_COUNT = 100_000_000
COUNT_LIMITS = {
    **dict.fromkeys(["beams", "folds", "random_sets", "seeds", "workers"], 1024),
    **dict.fromkeys(["components", "epochs", "max_words", "rank"], 10_000),
    **dict.fromkeys(["max_new_tokens", "context"], 131_072),
    **dict.fromkeys(["batch_size", "repeats", "resamples"], 1_000_000),
    "buffer_bytes": 1 << 40,
}
"""The largest value of each count in an option, by the option's name. docs/reference.md lists them."""


class StepstoreError(Exception):
    """A mistake that the user can mend. The message is one line, which gives the cause and then the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))

    def __str__(self) -> str:
        return worded(super().__str__())


class DamagedStoreError(StepstoreError):
    """A stored object is missing, cut short or changed. The message names it."""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise StepstoreError(f"Unknown {what} {value!r}; use one of: {', '.join(map(str, choices))}.")


def require_positive(**options: int | None) -> None:
    """Refuse counts below 1, and above the limit that `COUNT_LIMITS` has for an option of their name."""
    for name, value in options.items():
        flag, most = f"--{name.replace('_', '-')}", COUNT_LIMITS.get(name, MOST_OF_ANY_COUNT)
        if value is not None and not 1 <= value <= most:
            shown = f"{value}" if abs(value) < 1e18 else "out of range"
            remedy = "give 1 or more" if value < 1 else f"give at most {most:,}"
            raise StepstoreError(f"{flag} is {shown}; {remedy}.")


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**64:
        raise StepstoreError("--seed must be 0 or more, and below 2^64; change it or leave it out.")


def require_device(device: str, n_gpus: int, *others: str) -> None:
    """Refuse a device that is not the CPU, one of this machine's GPUs, or one of `others`."""
    known = ["cpu", *["cuda"][:n_gpus], *(f"cuda:{index}" for index in range(n_gpus)), *others]
    if device not in known:
        raise StepstoreError(f"No device {device!r} here; use one of: {', '.join(known)}.")


def require_one_cluster(workers: int | None, scheduler: str | None) -> None:
    require_positive(workers=workers)
    if workers and scheduler:
        raise StepstoreError("Both --workers and --scheduler are given; keep one.")


def require_model_extra(purpose: str) -> None:
    """Refuse to go on if torch or transformers is not installed. `purpose` names what needs them."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise StepstoreError(
            f"{purpose} needs the 'model' extra; in the stepstore checkout, run: pip install '.[model]'"
        )


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, for use inside one of our one-line messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(". ")
