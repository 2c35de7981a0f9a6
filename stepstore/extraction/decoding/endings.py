"""The search of one text for a whole sentence that ends at its target word. `exact.py` runs the model for it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepstore.extraction.generations.generation import Ending, Generation
from stepstore.text.words import words_in_last_sentence

SHORTEST_SENTENCE = 4
"""A last sentence needs this many words. Otherwise the number of a list item, or "They.", would pass for one."""
_SPARE_TOKENS = 4
"""An ending may take this many tokens more than the first draft did. That drops drafts which glue words together."""
# These are log-probabilities. No rarer token is drawn, and a last word goes on only with a likely token.
_RAREST_TOKEN, _RAREST_IN_LAST_WORD, _RAREST_STOP = -8.0, -1.5, -6.0
_SURELY_WHOLE, _PROBABLY_WHOLE, _PLAIN_STOP = math.log(0.15), math.log(0.05), math.log(0.3)
_RAREST_BREAK = math.log(0.03)
_CHECKED_A_ROUND = 8


class Round(NamedTuple):
    """One attempt at an ending."""

    back: int
    """How many of the last words are written anew. The round that writes the first draft has 0."""
    width: int
    """How many drafts advance together."""
    enough: float = _SURELY_WHOLE
    """A search skips the round if it has a finalist whose `whole_logprob` is above this."""


FIRST_DRAFT = Round(0, 1)
# The rounds grow in cost. The last two are only for the few texts that would otherwise miss their target.
# Settling sooner for a less sure ending would save few tokens, and would leave more sentences incomplete.
ROUNDS = (
    Round(3, 8),
    Round(6, 8),
    Round(10, 8),
    Round(16, 10),
    Round(8, 24, _PROBABLY_WHOLE),
    Round(24, 16, _PROBABLY_WHOLE),
)


@dataclass(eq=False)
class Draft:
    """One way in which a text might go on."""

    text: Generation
    drawn_logprob: float = 0.0
    """The log-probability that its round draws it."""
    priority: float = 0.0
    """`drawn_logprob` plus Gumbel noise. Keeping the drafts of highest priority samples without replacement."""


@dataclass(eq=False)
class Finalist:
    """A text that ends in a stop at exactly the target."""

    text: Generation
    stop_logprob: float
    whole_logprob: float | None = None
    """How likely the model finds that stop if it reads the text without the prompt."""

    def note_reading(self, stop_logprob: float, break_logprob: float) -> None:
        """A stop after which the paragraph cannot end belongs to a word, as in "Mr." and "3.5"."""
        self.whole_logprob = stop_logprob if break_logprob > _RAREST_BREAK else -math.inf


@dataclass(frozen=True)
class Outlook:
    """What the model says about the next token of a draft."""

    stop: int
    """The likeliest token that ends a sentence."""
    stop_logprob: float
    tokens: list[int]
    """The likeliest of the tokens that are allowed."""
    logprobs: np.ndarray


@dataclass(eq=False)
class EndingSearch:
    """What has been found for one generation so far."""

    root: Generation
    ending: Ending
    random: np.random.Generator
    starts: dict[int, Generation] = field(default_factory=dict)
    """The first draft as it was some words before the target, by that number of words."""
    finalists: dict[tuple[int, ...], Finalist] = field(default_factory=dict)
    near_miss: tuple[int, float, list[int]] | None = None
    """The best sentence end before the target: its number of words, its log-probability and its tokens."""

    def words_left(self, text: Generation) -> int:
        return self.root.target_words - text.words_before(len(text.tokens))

    def is_near_target(self, text: Generation) -> bool:
        """Tell whether too few words are left for another sentence. The blank line after reasoning comes before any."""
        has_begun = not text.answer_start or bool(text.answer.strip())
        return has_begun and self.words_left(text) < SHORTEST_SENTENCE

    def mark_start(self, draft: Draft) -> None:
        left = self.words_left(draft.text)
        for back, *_ in (FIRST_DRAFT, *ROUNDS):
            if left >= back or back not in self.starts:
                self.starts[back] = draft.text

    def try_stop(self, draft: Draft, outlook: Outlook) -> None:
        """If a draft can end here, keep it as a finalist or a near miss."""
        text, left = draft.text, self.words_left(draft.text)
        if outlook.stop_logprob < (_PLAIN_STOP if left else _RAREST_STOP):
            return
        target = self.root.target_words
        if words_in_last_sentence(text.answer) < min(SHORTEST_SENTENCE, target):
            return
        if (closed := self._extended(text, outlook.stop, outlook.stop_logprob)) is None:
            return
        if left:
            self.near_miss = max(self.near_miss or (0, 0.0, []), (target - left, closed.logprob, closed.tokens))
        else:
            self.finalists.setdefault(tuple(closed.tokens), Finalist(closed, outlook.stop_logprob))

    def follow(self, draft: Draft, token: int, logprob: float) -> Draft | None:
        """Continue the first draft, whose tokens the run's own decoding chooses."""
        if logprob < _RAREST_TOKEN and self.words_left(draft.text) < SHORTEST_SENTENCE:
            return None  # The model saw no way on but a stop, which is ruled out here.
        text = self._extended(draft.text, token, logprob)
        return None if text is None else Draft(text)

    def draw(self, drafts: Sequence[tuple[Draft, Outlook]], width: int) -> Iterator[tuple[Draft, Draft]]:
        """Take one step of stochastic beam search (Kool et al., 2019). Yield each new draft after its parent."""
        most_tokens, candidates = self._most_tokens(), []
        for draft, outlook in drafts:
            rarest = _RAREST_TOKEN if self.words_left(draft.text) else _RAREST_IN_LAST_WORD
            if len(draft.text.tokens) >= most_tokens or not (n_likely := np.count_nonzero(outlook.logprobs > rarest)):
                continue
            likely = outlook.logprobs[:n_likely].astype(float)
            drawn = draft.drawn_logprob + likely - np.logaddexp.reduce(likely)
            noisy = drawn + self.random.gumbel(size=len(outlook.tokens))[:n_likely]
            # This shifts the noise so that the best child inherits its parent's priority.
            priorities = -np.log(np.exp(-noisy) - np.exp(-noisy).min() + np.exp(-draft.priority))
            candidates += [(priorities[k], drawn[k], draft, outlook, k) for k in range(n_likely)]
        for priority, logprob, draft, outlook, k in sorted(candidates, key=lambda candidate: -candidate[0]):
            if width and (text := self._extended(draft.text, outlook.tokens[k], float(outlook.logprobs[k]))):
                width -= 1
                yield draft, Draft(text, logprob, priority)

    def _most_tokens(self) -> int:
        first = self.starts[0]
        return len(first.tokens) + 2 * self.words_left(first) + _SPARE_TOKENS

    def _extended(self, text: Generation, token: int, logprob: float) -> Generation | None:
        """Return a copy with one more token, unless that passes the target or leaves no room for the end token."""
        child = text.fork()
        child.accept(token, self.ending)
        child.logprob += logprob
        return None if child.finish_reason or self.words_left(child) < 0 or not math.isfinite(logprob) else child

    def unchecked(self) -> list[Finalist]:
        """Return the most promising finalists that the model has not yet read without the prompt."""
        waiting = [each for each in self.finalists.values() if each.whole_logprob is None]
        return sorted(waiting, key=lambda each: -each.text.logprob - each.stop_logprob)[:_CHECKED_A_ROUND]

    def _best(self, least_whole: float) -> Finalist | None:
        """Return the best finalist that is whole enough. A sure ending is worth some loss of likelihood."""
        # A higher weight on the probability of the stop does not choose more complete sentences.
        scores = {
            each: each.text.logprob + 2 * each.whole_logprob
            for each in self.finalists.values()
            if each.whole_logprob is not None and each.whole_logprob > least_whole
        }
        return max(scores, key=scores.__getitem__, default=None)

    def needs(self, attempt: Round) -> bool:
        return self._best(attempt.enough) is None

    def winner(self) -> list[int]:
        """Return the tokens of the best text. A whole sentence that is too short beats a broken one that is exact."""
        best = self._best(_SURELY_WHOLE) or self._best(_PROBABLY_WHOLE)
        return best.text.tokens if best else self.near_miss[-1] if self.near_miss else self.starts[0].tokens


def repeat_penalties(tokens: list[int], texts: np.ndarray) -> dict[int, float]:
    """Return what to add to the log-probability of each token that would repeat four tokens of the text.

    They are not banned, since a name may leave no other choice. Inside a word, the first repeat is free.
    """
    last = tokens[-3:]
    following = Counter(tokens[i + 3] for i in range(len(tokens) - 3) if tokens[i : i + 3] == last)
    return {token: _RAREST_TOKEN * (count - (not texts[token][:1].isspace())) for token, count in following.items()}
