"""Counting and comparing words."""

import difflib
import re
from collections.abc import Iterator

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
CHARACTER_WORDS = "\u3005\u3007\u3041-\u3096\u30a1-\u30fa\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WORD = re.compile(rf"[{CHARACTER_WORDS}]\u30fc*|[^\W_][^\s{CHARACTER_WORDS}]*")
_PIECE = re.compile(rf"[{CHARACTER_WORDS}]|[^\s{CHARACTER_WORDS}]+")
_SENTENCE_BREAK = re.compile(r"[.!?\u061f\u0964]\W*(?:\s|$)|[\n\u3002\uff01\uff1f]")


def word_starts(text: str) -> list[int]:
    """Return where each word has its first letter or digit."""
    return [match.start() for match in _WORD.finditer(text)]


def count_words(text: str) -> int:
    """Count the whitespace-separated pieces that contain a letter or digit. `The dog .` has 2 words."""
    return len(_WORD.findall(text))


def split_pieces(text: str) -> list[str]:
    """Split a text into its words and its lone punctuation."""
    return _PIECE.findall(text)


def ends_a_sentence(text: str) -> bool:
    """Tell whether a text ends in a sentence stop. Closing quotes, brackets and spaces after it are allowed."""
    closing, stops = " \t\r\n\"')]*\u201d\u2019\u00bb\u300d\u300f\uff09", ".!?\u3002\uff01\uff1f\u061f\u0964"
    return text.rstrip(closing).endswith(tuple(stops))


def words_in_last_sentence(text: str) -> int:
    """Count the words since the last sentence end or line break."""
    return count_words(_SENTENCE_BREAK.split(text)[-1])


def word_changes(before: str, after: str) -> Iterator[tuple[str, str]]:
    """Compare two texts, and yield stretches of words labelled `kept`, `dropped` or `added`."""
    old, new = split_pieces(before), split_pieces(after)
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if j > i:
            yield "kept" if tag == "equal" else "dropped", " ".join(old[i:j])
        if m > k and tag != "equal":
            yield "added", " ".join(new[k:m])


def word_diff(before: str, after: str) -> str:
    """Show word by word how one text differs from another.

    Args:
        before: The original text.
        after: The changed text.

    Returns:
        The words of both texts, with dropped ones written as `[-old-]` and added ones as `{+new+}`.

    Examples:
        >>> ss.word_diff("The old dog sleeps", "The dog sleeps well")
        'The [-old-] dog sleeps {+well+}'
    """
    marks = {"kept": "{}", "dropped": "[-{}-]", "added": "{{+{}+}}"}
    return " ".join(marks[change].format(words) for change, words in word_changes(before, after))
