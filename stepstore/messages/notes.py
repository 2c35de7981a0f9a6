"""Wording errors and warnings for whoever gets them.

Messages name options as the command line spells them. For a caller in Python, those are turned into arguments.
"""

import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from stepstore.messages.url_secrets import without_secrets

_FLAG = re.compile(
    r"(?<!\w)'[^']*'(?!\w)|"  # Quoted text is the user's own, and stays as it is.
    r"(?<![^\s(])--([a-z][a-z-]*)( (?:auto|4bit|float32|bfloat16|full|row|mlp|final|none|answer|all|0:|\d+)(?!\w))?"
)
# Most flags are an argument's name with hyphens. These are not, or take no value.
_ARGUMENTS = {
    "chat-option": "chat_options=",
    "no-space-check": "Compute(check_space=False)",
    **{flag: f"{flag.replace('-', '_')}=True" for flag in ("partial", "compact", "compile", "heads", "units", "chat")},
    **{flag: f"{flag.replace('-', '_')}=True" for flag in ("trust-remote-code", "any-model", "generate", "bos")},
    **{flag: f"{flag.replace('-', '_')}=True" for flag in ("allow-cut-off", "allow-trained")},
}
_is_command_line = False


@contextmanager
def on_the_command_line() -> Iterator[None]:
    """Leave flags in messages as they are, for the length of a `with` statement."""
    global _is_command_line
    before, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = before


def either(command_line: str, python: str) -> str:
    """Choose between two wordings, where a flag and its argument have different names."""
    return command_line if _is_command_line else python


def worded(message: str) -> str:
    return either(message, _FLAG.sub(_as_argument, message))


def _as_argument(match: re.Match[str]) -> str:
    flag, value = match[1], (match[2] or "").strip()
    if flag is None:
        return match[0]
    if flag in _ARGUMENTS:
        return _ARGUMENTS[flag] + (match[2] or "")
    if flag.startswith("no-"):
        return f"{flag[3:].replace('-', '_')}=False{match[2] or ''}"
    name = flag.replace("-", "_")
    return f"{name}={value if value.isdecimal() else repr(value)}" if value else f"`{name}=`"


def warn(message: str) -> None:
    """Say that something has no effect, or may not mean what the user thinks. The command line prints a note."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("stepstore."), frames)
    level = 1 + len(list(ours))  # This points at the user's own line.
    warnings.warn(worded(without_secrets(message)), stacklevel=level)
