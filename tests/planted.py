"""A run of made-up activations, in which a few units have a known relation to the step or the prompt."""

import numpy as np
from synthetic import write_run

from stepstore.store.format.layout import Tile

# The indices of the planted units.
LINEAR, U_SHAPED, CONSTANT, CLASS = 3, 7, 5, 9


def planted_run(path, seed=0, n_prompts=70, offset=0.0, width=12):
    """Write a run whose layer 1 has the planted units, and whose layer 0 has only noise."""
    random = np.random.default_rng(seed)

    def values(_, prompt, step):
        units = random.normal(size=(len(step), 2, width))
        units[:, 1, LINEAR] += step / 4
        units[:, 1, U_SHAPED] = random.choice([-1, 1], len(step)) * (step + 1) + units[:, 1, U_SHAPED]
        units[:, 1, CLASS] += 6 * (prompt % 2)
        units[:, :, CONSTANT] = 0.1
        return units + offset

    columns = {"kind": np.array(["even", "odd"], object)[np.arange(n_prompts) % 2], "same": np.ones(n_prompts)}
    return write_run(
        path, random.integers(4, 30, n_prompts), values, width=width, layers=2, columns=columns, tile=Tile(9, 7)
    )
