"""Rewording the library's messages for the command line.

A message names an argument between backticks, as it is written in Python. These forms become flags:

    `layer=`   `partial=True`   `Decoding.beams`   `Recording(logits='full')`   `verify('store', repair=True)`
"""

import ast
import re
import shlex

# Text in quotes is the user's own, and stays as it is.
_CODE = re.compile(r"""(?<!\w)'[^']*'(?!\w)|(?<!\w)"[^"]*"(?!\w)|`([^`]+)`""")
_FLAGS = {"k": "top", "chat_options": "chat-option", "check_space": "space-check", "id": "model", "name": "run"}
"""The flags that are not their argument's name with hyphens."""
_WORDS = {"name": "--run", "save": "--out"}


def with_flags(message: str) -> str:
    return _CODE.sub(lambda found: (found[1] and _translated(found[1])) or found[0], message)


def _translated(code: str) -> str | None:
    if code in _WORDS:
        return _WORDS[code]
    if code.isdecimal():  # This is a token's id. On the command line, bare digits are a token's text.
        return f"id:{code}"
    if found := re.fullmatch(r"(\w+)=|[A-Z]\w+\.(\w+)", code):
        return _flag(found[1] or found[2], True)
    try:
        call = ast.parse(code if re.match(r"\w+\(", code) else f"Options({code})", mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        return None
    flags = _flags(call)
    if call.func.id[0].isupper():
        return " ".join(flags)
    return " ".join(["stepstore", call.func.id, *flags, *(shlex.quote(str(_value(each))) for each in call.args)])


def _flags(call: ast.Call) -> list[str]:
    """Turn keywords into flags. A record among them, such as a `ModelSpec`, gives the flags of its fields."""
    flags = []
    for keyword in call.keywords:
        name, value = str(keyword.arg), keyword.value
        if isinstance(value, ast.Call):
            flags += [*(_flag(name, _value(each)) for each in value.args), *_flags(value)]
        else:
            flags.append(_flag(name, _value(value)))
    return flags


def _value(node: ast.expr) -> object:
    """Return a literal's value, or else its text, such as the placeholder K."""
    return node.value if isinstance(node, ast.Constant) else ast.unparse(node)


def _flag(argument: str, value: object) -> str:
    flag = _FLAGS.get(argument, argument.replace("_", "-"))
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {shlex.quote(str(value))}"
