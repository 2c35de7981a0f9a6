"""Warning the user, at the line of their own program that made the call."""

import itertools
import sys
import traceback
import warnings

from stepstore.messages.url_secrets import without_secrets


def warn(message: str) -> None:
    """Say that something has no effect, or may not mean what the user thinks. The command line prints a note."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("stepstore."), frames)
    warnings.warn(without_secrets(message), stacklevel=1 + len(list(ours)))
