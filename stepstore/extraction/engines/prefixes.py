"""Finding the prefixes that prompts have in common, so that each is prefilled only once."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from stepstore.extraction.generations.generation import Generation

_TOKENS_WORTH_A_PASS = 48


def shared_length(*sequences: list[int]) -> int:
    """Return the length of the prefix that all the sequences have in common."""
    # In sorted order, no two sequences differ sooner than the first and the last.
    first, last = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def branches(
    ids: Mapping[Generation, list[int]], cached: Mapping[Generation, int]
) -> list[tuple[list[Generation], int]]:
    """Find sets of generations whose ids agree beyond what they have cached, each with its common prefix's length.

    Return no sets if prefilling the common tokens only once would not be worth an extra forward pass.
    """
    unread = [generation for generation in ids if cached[generation] < len(ids[generation])]
    by_next_token = defaultdict(list)
    for generation in unread:
        by_next_token[tuple(ids[generation][: cached[generation] + 1])].append(generation)
    found = [(same, shared_length(*(ids[each] for each in same))) for same in by_next_token.values() if len(same) > 1]
    # A short common prefix can lead on to a long one, so the saving counts all that sorted neighbours have in common.
    neighbours = list(itertools.pairwise(sorted(unread, key=ids.__getitem__)))
    saving = sum(max(0, shared_length(ids[a], ids[b]) - cached[b]) for a, b in neighbours)
    has_twins = any(ids[a] == ids[b] for a, b in neighbours)
    return found if has_twins or saving >= _TOKENS_WORTH_A_PASS else []
