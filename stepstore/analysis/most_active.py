"""Finding the steps at which one unit is most active."""

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError, require_positive
from stepstore.store.reading.run import RunLike, reader_of


def most_active(run: RunLike, *, site: str, layer: int, unit: int, k: int = 10) -> pd.DataFrame:
    """Read one unit, and list the k steps at which it is largest in magnitude, with the text up to each."""
    require_positive(top=k)
    reader = reader_of(run)
    source, rows = reader.source(*reader.pick_place(site, layer)), reader.rows()
    if not 0 <= unit < source.width:
        raise StepstoreError(f"{site} has no unit {unit}; use 0 to {source.width - 1}.")
    values = source.read(rows, np.array([unit]))[:, 0]
    best = np.argsort(-np.abs(values), kind="stable")[:k]
    rows, chosen = rows[best], reader.narrowed(np.unique(rows.prompt[best]))
    texts, ends = chosen.at(chosen.read("completion"), rows), chosen.at(chosen.read("char_end"), rows)
    return pd.DataFrame(
        {
            "prompt": rows.prompt,
            "step": rows.step,
            "value": values[best],
            "token": reader.weights.read("token_text")[chosen.at(chosen.read("token"), rows)],
            "text": [text[:end] for text, end in zip(texts, ends, strict=True)],
        }
    )
