"""Finding the steps at which one unit is most active."""

from dataclasses import replace

import numpy as np
import pandas as pd

from stepstore.choices import SIGNS
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.messages import either
from stepstore.steps import Steps
from stepstore.store.reading.run import RunLike, reader_of


def most_active(
    run: RunLike, *, site: str, layer: int, unit: int, k: int = 10, sign: str = "both", steps: Steps | None = None
) -> pd.DataFrame:
    """List the steps at which one unit is most active. This is not lazy.

    Args:
        run: A run or its path.
        site: The unit's site.
        layer: The unit's layer.
        unit: The unit's number.
        k: How many steps to list.
        sign: `positive` lists the highest values, `negative` the lowest, and `both` the largest in magnitude.
        steps: As for `probe`.

    Returns:
        A table with each step's value, the `token` that it chose, the text up to and including that token, and the
        `read_token` at whose position the unit was active. That is the token before, or at step 0 the prompt's last.

    Examples:
        >>> found = ss.most_active(run, site="attn_out", layer=1, unit=7, k=3)
        >>> list(found), len(found)
        (['prompt', 'step', 'value', 'token', 'text', 'read_token'], 3)
    """
    require_positive(**{either("top", "k"): k})
    require_choice("sign", sign, SIGNS)
    reader = reader_of(run)
    source, rows = reader.source(*reader.pick_place(site, layer)), reader.rows(steps)
    if not 0 <= unit < source.width:
        raise StepstoreError(f"{site} has no unit {unit}; use 0 to {source.width - 1}.")
    if not len(rows):
        raise StepstoreError(f"No text of {reader} has the steps {steps}; choose others.")
    values = source.read(rows, np.array([unit]))[:, 0]
    best = np.argsort({"both": -np.abs(values), "positive": -values, "negative": values}[sign], kind="stable")[:k]
    rows, chosen = rows[best], reader.narrowed(np.unique(rows.prompt[best]))
    texts, ends = chosen.at(chosen.read("completion"), rows), chosen.at(chosen.read_steps("char_end"), rows)
    tokens, vocabulary = chosen.read_steps("token"), reader.weights.read("token_text")
    last_of_prompt = chosen.read("input_ids")[np.arange(len(chosen)), chosen.read("n_input") - 1]
    before = chosen.at(tokens, replace(rows, step=np.maximum(rows.step - 1, 0)))
    return pd.DataFrame(
        {
            "prompt": rows.prompt,
            "step": rows.step,
            "value": values[best],
            "token": vocabulary[chosen.at(tokens, rows)],
            "text": [text[:end] for text, end in zip(texts, ends, strict=True)],
            "read_token": vocabulary[np.where(rows.step > 0, before, chosen.at(last_of_prompt, rows))],
        }
    )
