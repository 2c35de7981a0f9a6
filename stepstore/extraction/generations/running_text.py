"""The text of a generation as it grows, at a cost for each token that does not depend on the text's length."""

import copy
from collections.abc import Callable

from stepstore.text.words import count_words, word_starts

_UNFINISHED_CHARACTER = "\ufffd"
_LONGEST_WINDOW, _CUT_WINDOW = 32, 8


class RunningText:
    """Turns a generation's tokens into text, one token at a time.

    A token's text depends on its neighbours, so each is decoded together with a short window of earlier tokens.
    """

    def __init__(self) -> None:
        self.pieces: list[str] = []
        """For each step, the characters that its token completed."""
        self._window: tuple[int, ...] = ()
        self._n_settled = 0  # This many tokens at the window's start are there only as context.
        self._n_shown = 0  # This many characters of the window's text are in `pieces` already.
        self._counted_from = 0
        self._word_counts = [0]
        self._last_word = ""

    def add(self, token: int, decode: Callable[[tuple[int, ...]], str]) -> None:
        is_special = not decode((token, token))  # The token is doubled, since a lone space can also decode to "".
        if is_special:  # It adds no text, and would only push the context out of the window.
            self.pieces.append("")
            return
        window = (*self._window, token)
        text = decode(window)
        # A trailing U+FFFD may be a character whose other bytes are still to come, so it is held back. A long window
        # holds back only the last one, so that invalid bytes cannot make it grow without end.
        is_long = len(window) > _LONGEST_WINDOW
        whole = text.removesuffix(_UNFINISHED_CHARACTER) if is_long else text.rstrip(_UNFINISHED_CHARACTER)
        piece = whole[self._n_shown :]
        self.pieces.append(piece)
        if whole == text and piece:
            self._window = window[self._n_settled :]
            self._n_settled, self._n_shown = len(self._window), len(decode(self._window))
        elif is_long:
            self._window = window[-_CUT_WINDOW:]
            self._n_settled, self._n_shown = 0, len(decode(self._window)) - (len(text) - len(whole))
        else:
            self._window, self._n_shown = window, self._n_shown + len(piece)

    def words_before(self, step: int, start: int = 0) -> int:
        """Count the words that were begun before a step, in the text from the step `start` on."""
        if start != self._counted_from:
            self._counted_from, self._word_counts, self._last_word = start, [0], ""
        for piece in self.pieces[start + len(self._word_counts) - 1 : max(0, step)]:
            # A piece can continue the last word, so that word is counted again with it.
            tail = self._last_word + piece
            self._word_counts.append(self._word_counts[-1] - count_words(self._last_word) + count_words(tail))
            self._last_word = tail[max(word_starts(tail), default=len(tail)) :] if tail[-1:].strip() else ""
        return self._word_counts[max(0, min(step, len(self.pieces)) - start)]

    def fork(self) -> "RunningText":
        twin = copy.copy(self)
        twin.pieces, twin._word_counts = self.pieces.copy(), self._word_counts.copy()
        return twin
