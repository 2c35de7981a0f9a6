"""Whether an answer is written with a space after its prompt. To most tokenizers, that space makes another token."""

import json
from enum import Enum, auto

import numpy as np
import regex

from stepstore.store.reading.reader import RunReader

_TAIL_TOKENS, _PATTERN_TOKENS = 8, 32
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u3000-\u30ff\uff00-\uffef"
_OPENING = r"\p{Ps}\p{Pi}\p{Sc}¿¡"
_OPERATOR = r"\p{Pd}\p{Sm}*/^\\"
_BEGINS_A_WORD = regex.compile(rf"(?![{_UNSPACED}])[\p{{L}}\p{{N}}{_OPENING}]")
_SYMBOL = regex.compile(rf"(?![{_UNSPACED}])[\p{{Sm}}\p{{So}}&-]")
_ENDS_WITHOUT_GAP = (
    rf"[\s{_UNSPACED}{_OPENING}#@_]",
    r"""(^|[\s\p{Ps}=])(["'`]+|\*\*)""",  # This is a quote, or bold text, that opens.
    r"(^|\s)(?i:[cdjlmnst]|qu)['\u2019]",  # An elided word, such as the French l', is joined to the next.
    rf"[^\s{_OPERATOR}][{_OPERATOR}]+(?<!\*\*)",  # An operator has spaces on both sides or on neither. ** ends bold.
    r"\p{L}:\w[^:]*:",  # The colon before this one had no space, as in examples of the form hot:cold.
    r"\w,(?!\d{3})\w+,",  # This is a list without spaces, and no number such as 1,000.
)
_TAKES_NO_SPACE = regex.compile(rf"(?:{'|'.join(_ENDS_WITHOUT_GAP)})\Z")
_SPECIAL_TOKEN = regex.compile(r"<.+>|\[.+\]")


class Ending(Enum):
    """How a prompt ends, as far as that decides the space before its answer."""

    WORD = auto()
    MARK = auto()
    """After a colon or the like, even a symbol such as + stands by itself."""
    NUMBER = auto()
    """Digits after it may go on with that number, or be the next."""
    OPEN = auto()
    """Whatever follows is written without a space."""


def takes_a_space(answer: str, ending: Ending) -> bool:
    """Tell whether a space sets an answer apart from its prompt. That is not so for a comma, or for Chinese."""
    if ending is Ending.OPEN:
        return False
    return bool(_BEGINS_A_WORD.match(answer) or (ending is Ending.MARK and _SYMBOL.fullmatch(answer)))


def prompt_endings(run: RunReader) -> list[Ending]:
    """Return how each prompt ends, as the model saw it."""
    vocabulary, endings = run.weights.spellings, []
    after_header = Ending.MARK if run.settings.chat and _always_opens_with_a_space(run) else Ending.OPEN

    def last(ids: np.ndarray, n_tokens: int) -> str:
        return b"".join(vocabulary[token] for token in ids[-n_tokens:].tolist()).decode(errors="ignore")

    for ids, text in zip(run.table.read_ids(), run.table.read("prompt_text"), strict=True):
        tail = last(ids, _TAIL_TOKENS)
        if run.settings.chat and not text.endswith(tail) and not _ends_with_the_assistant(text):
            endings.append(Ending.OPEN if tail[-1:].isspace() else after_header)
        elif _TAKES_NO_SPACE.search(last(ids, _PATTERN_TOKENS)) or _SPECIAL_TOKEN.fullmatch(last(ids, 1)):
            endings.append(Ending.OPEN)
        elif regex.search(r"\d\.?\Z", tail):
            endings.append(Ending.NUMBER)
        else:
            endings.append(Ending.MARK if regex.search(r"[\p{P}\p{S}]\Z", tail) else Ending.WORD)
    return endings


def _always_opens_with_a_space(run: RunReader) -> bool:
    """Tell whether every text begins with a space, as it does after the chat headers of Llama 2 and Mistral."""
    whole = run.table.widened()
    first_tokens = whole.read_steps("token", (np.zeros(len(whole), np.int64), np.minimum(whole.n_steps, 1))).values
    vocabulary = run.weights.spellings
    return all(vocabulary[token].startswith(b" ") for token in set(first_tokens.tolist()))


def _ends_with_the_assistant(prompt_text: str) -> bool:
    """Tell whether a prompt is a conversation whose last message the model goes on with."""
    try:
        return bool(json.loads(prompt_text)[-1]["role"] == "assistant")
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
