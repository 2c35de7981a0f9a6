"""Formatting values for people to read."""

from collections.abc import Iterable, Mapping
from typing import Any


def ranges(numbers: Iterable[int]) -> str:
    """Write whole numbers compactly, such as `0-3, 7` for 0, 1, 2, 3 and 7."""
    stretches: list[list[int]] = []
    for number in sorted(set(numbers)):
        if stretches and stretches[-1][1] == number - 1:
            stretches[-1][1] = number
        else:
            stretches.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in stretches)


def format_cell(value: Any) -> str:
    """Write a value for a table, with three decimals for a float and nothing for a missing value."""
    import pandas as pd

    if pd.isna(value):
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def format_edit(edit: Mapping[str, Any]) -> str:
    """Write a run's record of an edit as one line. A vector shows its first numbers, which tell it from others."""
    shown = {key: value for key, value in edit.items() if key not in ("rows", "digest", "identity")}
    if vector := shown.pop("vector", None):
        shown["vector"] = f"[{', '.join(f'{each:.3g}' for each in vector[:3])}{', …' if vector[3:] else ''}]"
    return ", ".join(f"{key}={value}" for key, value in shown.items() if value is not None)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
