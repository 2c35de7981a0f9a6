"""Finding the steps at which one unit is most active."""

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError, require_positive
from stepstore.store.reading.run import RunLike, reader_of


def most_active(run: RunLike, *, site: str, layer: int, unit: int, k: int = 10) -> pd.DataFrame:
    """List the steps at which one unit is largest in magnitude. This is not lazy.

    Args:
        run: A run or its path.
        site: The unit's site.
        layer: The unit's layer.
        unit: The unit's number.
        k: How many steps to list.

    Returns:
        A table with each step's value, the token that it chose, and the text up to and including that token.

    Examples:
        >>> found = ss.most_active(run, site="attn_out", layer=1, unit=7, k=3)
        >>> list(found), len(found)
        (['prompt', 'step', 'value', 'token', 'text'], 3)
    """
    require_positive(top=k)
    reader = reader_of(run)
    source, rows = reader.source(*reader.pick_place(site, layer)), reader.rows()
    if not 0 <= unit < source.width:
        raise StepstoreError(f"{site} has no unit {unit}; use 0 to {source.width - 1}.")
    values = source.read(rows, np.array([unit]))[:, 0]
    best = np.argsort(-np.abs(values), kind="stable")[:k]
    rows, chosen = rows[best], reader.narrowed(np.unique(rows.prompt[best]))
    texts, ends = chosen.at(chosen.read("completion"), rows), chosen.at(chosen.read_steps("char_end"), rows)
    return pd.DataFrame(
        {
            "prompt": rows.prompt,
            "step": rows.step,
            "value": values[best],
            "token": reader.weights.read("token_text")[chosen.at(chosen.read_steps("token"), rows)],
            "text": [text[:end] for text, end in zip(texts, ends, strict=True)],
        }
    )
