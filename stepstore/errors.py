"""The errors that users are meant to see."""

from stepstore.messages.url_secrets import without_secrets


class StepstoreError(Exception):
    """A mistake that the user can mend. The message is one line, which gives the cause and then the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class DamagedStoreError(StepstoreError):
    """A stored object is missing, cut short or changed. The message names it."""


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, for use inside one of our one-line messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(". ")
