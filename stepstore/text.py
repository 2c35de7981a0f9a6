"""How text is counted, and how sizes are written."""


def count_words(text: str) -> int:
    """Count whitespace-separated pieces that have a letter or digit: `The dog .` has 2."""
    return sum(any(char.isalnum() for char in piece) for piece in text.split())


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
