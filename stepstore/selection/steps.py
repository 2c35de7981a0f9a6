"""Parsing what users give as `steps`. `selecting.py` finds the rows that it means in a run."""

import json
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.selection.rows import Rows

Steps = int | str | slice | Sequence[int | str | slice] | pd.DataFrame
PARTS = ("reasoning", "answer")
PROMPT_START = -(2**31)  # This step lies before the first position of any prompt.
NEVER = 2**31
_MOST_ENTRIES = 1_000_000


@dataclass(frozen=True)
class StepRange:
    """The steps from `start` to before `stop`. Step 0 is the last prompt position, and step -k lies k before it."""

    start: int = 0
    stop: int = NEVER
    part: str | None = None
    """If it is `reasoning` or `answer`, only that part of each text is meant."""
    column: str | None = None
    """If it is set, only one step of each prompt is meant: the last token of this column's text."""
    skips_first: bool = False
    """Whether the first position of each prompt is left out. Its activations can dwarf all others."""


ALL = StepRange(PROMPT_START)
_NAMED = {
    "all": ALL,
    "prompt": StepRange(PROMPT_START, 1),
    "all-but-first": StepRange(PROMPT_START, skips_first=True),
    "prompt-but-first": StepRange(PROMPT_START, 1, skips_first=True),
    "generated": StepRange(1),
    **{part: StepRange(part=part) for part in PARTS},
}


@dataclass(frozen=True, eq=False)
class StepChoice:
    """A range of steps, and what narrows it down. The fields apply in their order."""

    text: str
    """The choice as one text, for a result's attributes. Parsing that gives the same choice."""
    within: StepRange | None = None
    """The range. It is None if the user named none, so that conditions or rows choose among all steps."""
    numbers: np.ndarray | None = None
    rows: Rows | None = None
    conditions: Sequence[str] = ()
    last: bool = False

    @property
    def is_range(self) -> bool:
        return self.numbers is None and self.rows is None and not self.conditions and not self.last

    @property
    def part(self) -> str | None:
        """`reasoning` or `answer`, if the choice is all of that part."""
        return self.within.part if self.within and self.is_range else None

    def __str__(self) -> str:
        return "in this table" if self.rows is not None else f"{self.text!r:.200}"


def parse_steps(steps: Steps | None) -> StepChoice:
    """Parse any form of `steps` that docs/reference.md lists. None means from step 0 on."""
    given: Any = _from_json(steps) if isinstance(steps, str) and steps.startswith(("[", "{")) else steps
    if isinstance(given, pd.DataFrame):
        return _of_table(given)
    if isinstance(given, pd.Series):
        raise StepstoreError(
            "A Series could give steps for all prompts or one for each; give a list, or a DataFrame with the columns "
            "prompt and step."
        )
    if isinstance(given, range) and given.step == 1:
        given = slice(given.start, given.stop)
    is_list = isinstance(given, list | tuple | set | range) or bool(getattr(given, "ndim", 0))
    if is_list and not 0 < len(given) <= _MOST_ENTRIES:
        raise StepstoreError(f"The list of steps is empty or has over {_MOST_ENTRIES:,} entries; give another.")
    entries = [_as_text(each) for each in (given if is_list else [given])]
    conditions = [each for each in entries if re.match(r"[^@].*[<>=]", each, re.DOTALL)]
    ranges = [_range(each) for each in entries if each != "last" and each not in conditions]
    text = entries[0] if len(entries) == 1 else json.dumps(entries, ensure_ascii=False)
    choice = StepChoice(text, conditions=conditions, last="last" in entries)
    if len(ranges) < 2:
        return replace(choice, within=ranges[0] if ranges else None if conditions else StepRange())
    if any(each != StepRange(each.start, each.start + 1) for each in ranges):
        raise StepstoreError(
            f"The steps {choice} hold several ranges; give one and narrow it with conditions such as step<10, or list "
            "single steps."
        )
    numbers = np.unique([each.start for each in ranges])
    return replace(choice, within=StepRange(int(numbers[0]), int(numbers[-1]) + 1), numbers=numbers)


def steps_label(steps: Steps | None) -> dict[str, str]:
    """Return the attribute with which a result says what steps it was made from. There is none for the default."""
    return {} if steps is None else {"steps": parse_steps(steps).text}


def _from_json(text: str) -> Any:
    try:
        parsed = json.loads(text)
        return pd.DataFrame(parsed) if isinstance(parsed, dict) else parsed
    except (ValueError, RecursionError):
        return text


def _of_table(table: pd.DataFrame) -> StepChoice:
    if not {"prompt", "step"} <= {*table.columns, *table.index.names}:
        raise StepstoreError("A table of steps needs the columns prompt and step; add those, as tokens() has them.")
    # most_active leaves both empty for a unit that is never active.
    pairs = table.reset_index(allow_duplicates=True)[["prompt", "step"]].dropna(how="all").drop_duplicates()
    numbers = pairs.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    if numbers.shape[1] != 2 or not ((numbers % 1 == 0) & (np.abs(numbers) < NEVER)).all():
        raise StepstoreError("The columns prompt and step of a table of steps must hold whole numbers; mend them.")
    prompt, step = numbers.astype(np.int64).T
    return StepChoice(json.dumps({"prompt": prompt.tolist(), "step": step.tolist()}), rows=Rows(prompt, step))


def _as_text(entry: Any) -> str:
    if entry is None:
        return "0:"
    if isinstance(entry, slice) and entry.step in (None, 1):
        return ":".join("" if end is None else _as_text(end) for end in (entry.start, entry.stop))
    if isinstance(entry, str):
        return entry
    try:
        if isinstance(entry, bool | np.bool_):  # A mask would pass for the steps 0 and 1.
            raise TypeError
        return str(operator.index(entry))
    except (TypeError, ValueError):
        raise _unknown(entry) from None


def _range(text: str) -> StepRange:
    if text in _NAMED:
        return _NAMED[text]
    if text.startswith("@") and text[1:].strip():
        return StepRange(PROMPT_START, 1, column=text[1:].strip())
    first, is_range, last = text.partition(":")
    try:
        if is_range:
            stop = min(int(last), NEVER) if last.strip() else NEVER
            start = int(first) if first.strip() else 0 if stop > 0 else PROMPT_START
        else:
            start, stop = int(first), min(int(first) + 1, NEVER)
    except ValueError:
        raise _unknown(text) from None
    if stop <= max(start, PROMPT_START):
        raise _unknown(text)
    return StepRange(max(start, PROMPT_START), stop)


def _unknown(steps: object) -> StepstoreError:
    shown = " ".join(repr(steps).split())[:200]
    return StepstoreError(
        f"{shown} is no range of steps; write it as 3, 1:, 2:5 or -5:, where negative steps lie in the prompt, as "
        "last, all, prompt, all-but-first, prompt-but-first, reasoning, answer or @COLUMN, or as a condition such as "
        "position>=3."
    )
