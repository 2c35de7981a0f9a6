"""Finding the steps at which one unit is most active."""

import numpy as np
import pandas as pd

from stepstore.choices import SIGNS
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.messages import either
from stepstore.steps import Steps
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.weights import spelled_out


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
        Before step 0, the text is that of the prompt.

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
    vocabulary, ids = reader.weights.read("token_text"), dict(zip(chosen.prompts, chosen.read_ids(), strict=True))
    generated = zip(chosen.read_steps("token"), chosen.read("completion"), chosen.read_steps("char_end"), strict=True)
    by_prompt, described = dict(zip(chosen.prompts, generated, strict=True)), []
    for prompt, step in zip(rows.prompt, rows.step, strict=True):
        tokens, completion, char_end = by_prompt[prompt]
        so_far = np.concatenate([ids[prompt], tokens])[: len(ids[prompt]) + step + 1]
        text = completion[: char_end[step]] if step >= 0 else spelled_out(reader.weights, so_far)
        described.append((vocabulary[so_far[-1]], text, vocabulary[so_far[-2]]))
    found = pd.DataFrame({"prompt": rows.prompt, "step": rows.step, "value": values[best]})
    return found.join(pd.DataFrame(described, columns=["token", "text", "read_token"]))
