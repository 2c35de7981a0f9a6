"""How text is counted and compared, and how values are written."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def count_words(text: str) -> int:
    """Count whitespace-separated pieces that have a letter or digit: `The dog .` has 2."""
    return sum(any(char.isalnum() for char in piece) for piece in text.split())


def ends_a_sentence(text: str) -> bool:
    """Whether a sentence stop comes last, but for closing quotes, brackets and spaces."""
    return text.rstrip(" \t\r\n\"')]*\u201d\u2019\u00bb").endswith(tuple(".!?\u3002"))


def word_changes(before: str, after: str) -> Iterator[tuple[str, str]]:
    """Stretches of words, each `kept`, `dropped` or `added`."""
    old, new = before.split(), after.split()
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if j > i:
            yield "kept" if tag == "equal" else "dropped", " ".join(old[i:j])
        if m > k and tag != "equal":
            yield "added", " ".join(new[k:m])


def word_diff(before: str, after: str) -> str:
    """`after`, with the words that it dropped as `[-old-]` and those that it added as `{+new+}`."""
    marks = {"kept": "{}", "dropped": "[-{}-]", "added": "{{+{}+}}"}
    return " ".join(marks[change].format(words) for change, words in word_changes(before, after))


def ranges(numbers: Iterable[int]) -> str:
    """`0-3, 7` for 0, 1, 2, 3 and 7."""
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def format_cell(value: Any) -> str:
    import pandas as pd

    if pd.isna(value):
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def format_edit(edit: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in edit.items() if key != "vector" and value is not None)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
