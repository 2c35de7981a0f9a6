"""Printing text and tables to the terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

import stepstore as ss
from stepstore.text.formatting import format_cell

if TYPE_CHECKING:
    import pandas as pd


def printable(text: str, *, one_line: bool = False) -> str:
    """Replace control characters by their escapes, so that no prompt or completion can command the terminal."""
    controls = r"[\x00-\x1f\x7f-\x9f]" if one_line else r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(controls, lambda match: repr(match[0])[1:-1], text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def say_table(table: pd.DataFrame, *, most: int | None = None) -> None:
    shown = table.iloc[:most].astype(object).map(lambda value: printable(format_cell(value), one_line=True))
    say(shown.to_string(index=False) if len(shown) else "(nothing)")
    if len(shown) < len(table):
        say(f"... and {len(table) - len(shown):,} more rows; --out writes them all.")


def _mean_logprob(run: ss.Run) -> float:
    from stepstore.analysis.text.given_tokens import summed_logprob
    from stepstore.store.reading.run import reader_of

    return float(summed_logprob(reader_of(run)).mean())


def _change_in_words(run: ss.Run, baseline: ss.Run) -> str:
    """Return the change in the mean length of the answers, unless another limit would decide it."""
    from stepstore.analysis.text.cut_off import require_same_limits
    from stepstore.store.reading.run import reader_of

    readers = reader_of(run).table, reader_of(baseline).table
    try:
        require_same_limits(readers)
    except ss.StepstoreError:
        return "other limits"
    after, before = (each.read("answer_words" if each.reasoning else "words").mean() for each in readers)
    return f"{after - before:+.2f}"


def say_lengths(runs: Mapping[str, ss.Run], baseline: ss.Run | None) -> None:
    """Print the mean length of each run's texts, and how they differ from those of a baseline with the same prompts."""
    import pandas as pd

    before = None if baseline is None else baseline.table()
    is_replay = all(run.attrs["settings"]["replay"] for run in runs.values())  # Its texts cannot change.
    rows = []
    for name, run in {**({f"{baseline.name} (before)": baseline} if baseline else {}), **runs}.items():
        table = run.table()
        row = {"run": name, "words": table["words"].mean(), "steps": table["n_steps"].mean()}
        row |= {"answer words": table["answer_words"].mean()} if "answer_step" in run else {}
        row["cut off"] = int((table["finish_reason"] != "eos").sum())
        row["nonfinite"] = int((table["finish_reason"] == "nonfinite").sum())
        if baseline and is_replay:
            row["log-probability"] = _mean_logprob(run)
            if run is not baseline:
                row["its change"] = f"{row['log-probability'] - _mean_logprob(baseline):+.3f}"
        elif baseline is not None and before is not None and run is not baseline:
            # Release 1 stored some texts without their leading space.
            changed = table["completion"].str.lstrip(" ").to_numpy() != before["completion"].str.lstrip(" ").to_numpy()
            row["change in words"] = _change_in_words(run, baseline)
            row["texts changed"] = f"{changed.sum()}/{len(table)}"
        rows.append(row)
    say_table(pd.DataFrame(rows))
