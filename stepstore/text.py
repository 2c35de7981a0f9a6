"""How text is counted, and how sizes are written."""


def count_words(text: str) -> int:
    """Count whitespace-separated pieces that have a letter or digit: `The dog .` has 2."""
    return sum(any(char.isalnum() for char in piece) for piece in text.split())


def ends_a_sentence(text: str) -> bool:
    """Whether a sentence stop comes last, but for closing quotes, brackets and spaces."""
    return text.rstrip(" \t\r\n\"')]*\u201d\u2019\u00bb").endswith(tuple(".!?\u3002"))


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
