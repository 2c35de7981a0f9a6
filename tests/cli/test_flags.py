"""Messages name the arguments of Python, and the command line shows the flags of those."""

import ast
import inspect
import re
from pathlib import Path

import click
import pytest

import stepstore as ss
from stepstore.cli import cli
from stepstore.cli.flags import with_flags


def messages():
    """Yield the library's strings other than docstrings, each with its file. A placeholder in one becomes `?`."""
    for path in Path(ss.__file__).parent.rglob("*.py"):
        if path.parent.name == "cli" or path.name in ("demo.py", "data_card.py"):  # These show commands.
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        inner |= {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in (node for node in nodes if id(node) not in inner):
            if isinstance(node, ast.JoinedStr):
                yield path, "".join(part.value if isinstance(part, ast.Constant) else "?" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield path, node.value


def flags_of(command):
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return own.union(*map(flags_of, command.commands.values())) if isinstance(command, click.Group) else own


def test_every_argument_in_a_message_exists_and_has_a_flag():
    public = {name: getattr(ss, name) for name in ss.__all__ if not name.endswith("Error")}
    arguments = {name: set(inspect.signature(each).parameters) for name, each in public.items()}
    options = ("Decoding", "Recording", "Compute", "ModelSpec", "Training")
    of_options = set().union(*(arguments[name] for name in options))
    plain = set().union(*(own for name, own in arguments.items() if name not in options))
    plain |= set(inspect.signature(ss.Study.run).parameters)
    flags, n_named = flags_of(cli), 0
    for path, message in messages():
        assert not re.search(r"(?<![\w-])--[a-z]", message), f"{path} names a flag: {message}"
        for code, owner, name in re.findall(r"(`(?:([A-Z]\w+)[.(])?(\w+)(?(2)|(?==))[^`]*`)", message):
            # Only an object's own checks may name its fields without it.
            known = arguments[owner] if owner else plain | of_options if path.name == "options.py" else plain
            assert name in known, f"{path}: {code}"
            assert with_flags(code.replace("?", "1")).split()[0] in flags, f"{path}: {code}"
            n_named += 1
    assert n_named > 100


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("extract with `Recording(prompt_steps='all')`.", "extract with --prompt-steps all."),
        ("raise `Decoding.max_new_tokens`, or pass `partial=True`", "raise --max-new-tokens, or pass --partial"),
        ("`k=` is 0; pass `Compute(check_space=False)`", "--top is 0; pass --no-space-check"),
        ("run: `verify('my store', repair=True)`", "run: stepstore verify --repair 'my store'"),
        ("give `17` for 'Lima', whose `remainder` is large", "give id:17 for 'Lima', whose `remainder` is large"),
        ("The run's column '`layer=`' holds \"it's `1`\"", "The run's column '`layer=`' holds \"it's `1`\""),
    ],
)
def test_the_command_line_shows_flags_and_leaves_the_users_text(message, expected):
    assert with_flags(message) == expected
