"""Programs that were written against a release keep working: public_surface.txt only ever grows.

Each line of that file is one fact about the API or a command. Run this file as a script to print today's lines.
"""

import dataclasses
import inspect
from pathlib import Path

import click

import stepstore as ss
from stepstore.cli import cli

LISTED = Path(__file__).with_name("public_surface.txt")
# Users call these classes themselves. They get instances of the other plain classes from functions.
CONSTRUCTED = ("RowBatches", "Workspace")


def field_default(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def shown(value):
    """Return a value's repr. A dataclass shows only its changed fields, so that a new field alters no line."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    changed = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field_default(field)]
    return f"{type(value).__name__}({', '.join(f'{name}={shown(getattr(value, name))}' for name in changed)})"


def parameters(name, function):
    yield name
    fields = getattr(function, "__dataclass_fields__", {})
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        parameter = f"{name}({each.name}{'=' if each.kind is each.KEYWORD_ONLY else f':{index}'})"
        yield parameter
        if each.default is not each.empty:
            default = field_default(fields[each.name]) if each.name in fields else each.default
            yield f"{parameter} defaults to {shown(default)}"


def python_surface():
    for name in ss.__all__:
        value = getattr(ss, name)
        is_called = inspect.isfunction(value) or dataclasses.is_dataclass(value) or name in CONSTRUCTED
        yield from parameters(name, value) if is_called else [name]
        if inspect.isclass(value) and not issubclass(value, Exception):
            for member, each in inspect.getmembers(value):
                if not member.startswith("_") and member not in getattr(value, "__dataclass_fields__", ()):
                    yield from parameters(f"{name}.{member}", each) if callable(each) else [f"{name}.{member}"]


def option_facts(option, arguments):
    described = option.to_info_dict()
    yield "is required" if option.required else f"defaults to {shown(described['default'])}"
    if option in arguments:
        yield f"is argument {arguments.index(option)}"
    if described.get("is_flag"):
        yield "is a flag"
    if option.multiple or option.nargs == -1:
        yield "may be repeated"
    yield from (f"accepts {choice}" for choice in described["type"].get("choices", ()))


def command_surface(command, path):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        yield from (f"{path}:{flag}" for flag in (*each.opts, *each.secondary_opts))
        yield from (f"{path}:{flag} {fact}" for flag in each.opts for fact in option_facts(each, arguments))
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_surface(inner, f"{path}/{name}")


def surface():
    return {*python_surface(), *command_surface(cli, "stepstore")}


def test_the_surface_is_the_listed_one():
    assert surface() == set(LISTED.read_text("utf-8").splitlines())


def test_the_list_is_sorted_and_has_no_line_twice():
    lines = LISTED.read_text("utf-8").splitlines()
    assert lines == sorted(set(lines))


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
