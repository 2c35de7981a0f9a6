"""Keeping the passwords, tokens and signatures that URLs carry out of what is shown."""

import re

HIDDEN = "***"
_SCHEME = r"\b[A-Za-z][A-Za-z0-9]{1,9}:/"  # A URL that went through `Path` has only one slash here.
# A password may hold slashes, as AWS keys do. Then it is told from a port by not being a number.
_LOGIN = re.compile(rf"({_SCHEME}/?+)(?:[^/?]*|[^/?:@\[]*+:(?!\d+[/?]).*)@")
_HARMLESS_QUERY = re.compile(r"[a-z]+=(?:0|1|true|false)(?:/[^?&=]*)?")
_PUNCTUATION = ".,;:)]>'\""


def without_secrets(text: str) -> str:
    """Hide the login and the query of every URL in a text. A mere switch, such as `?download=1`, stays."""
    return re.sub(r"\S+", lambda word: _shown_word(word[0]), text)


def _shown_word(word: str) -> str:
    word = _LOGIN.sub(rf"\1{HIDDEN}@", word)
    url = word.rstrip(_PUNCTUATION)
    if not (mark := re.search(r"\?|#(?=\w+=)", url)):
        return word
    base, query = url[: mark.start()], url[mark.end() :]
    # Libraries also quote the path of a request without its host.
    is_url = re.search(_SCHEME, base) or (base.lstrip("('\"").startswith("/") and "=" in query)
    if not is_url or not query or query.startswith(HIDDEN) or _HARMLESS_QUERY.fullmatch(query):
        return word
    return f"{base}{mark[0]}{HIDDEN}{word[len(url) :]}"
