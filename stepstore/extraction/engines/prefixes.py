"""Finding the beginnings that prompts have in common, so that each is read only once."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from stepstore.extraction.generations.generation import Generation

_TOKENS_WORTH_A_PASS = 48


def shared_length(*sequences: list[int]) -> int:
    # The first and the last in sorted order differ soonest.
    first, last = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def branches(
    ids: Mapping[Generation, list[int]], cached: Mapping[Generation, int]
) -> list[tuple[list[Generation], int]]:
    """Sets of generations whose ids agree beyond what they have cached, and how far. None if that would not pay."""
    unread = [generation for generation in ids if cached[generation] < len(ids[generation])]
    by_next_token = defaultdict(list)
    for generation in unread:
        by_next_token[tuple(ids[generation][: cached[generation] + 1])].append(generation)
    found = [(same, shared_length(*(ids[each] for each in same))) for same in by_next_token.values() if len(same) > 1]
    # A short step down the tree can lead to a long shared stretch, so count all that neighbours have in common.
    neighbours = list(itertools.pairwise(sorted(unread, key=ids.__getitem__)))
    saving = sum(max(0, shared_length(ids[a], ids[b]) - cached[b]) for a, b in neighbours)
    has_twins = any(ids[a] == ids[b] for a, b in neighbours)
    return found if has_twins or saving >= _TOKENS_WORTH_A_PASS else []
