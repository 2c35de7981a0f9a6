"""Programs that were written against a release keep working: public_surface.txt only ever grows."""

import dataclasses
import inspect
from pathlib import Path

import stepstore as ss
from stepstore.cli import cli


def parameters(name, function):
    yield name
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}({each.name}{'=' if each.kind is each.KEYWORD_ONLY else f':{index}'})"


def python_surface():
    for name in ss.__all__:
        value = getattr(ss, name)
        is_called = inspect.isfunction(value) or dataclasses.is_dataclass(value) or value is ss.RowBatches
        yield from parameters(name, value) if is_called else [name]
        if inspect.isclass(value) and not issubclass(value, Exception):
            for member, each in inspect.getmembers(value):
                if not member.startswith("_") and member not in getattr(value, "__dataclass_fields__", ()):
                    yield from parameters(f"{name}.{member}", each) if callable(each) else [f"{name}.{member}"]


def command_surface(command, path):
    yield from (f"{path}:{flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_surface(inner, f"{path}/{name}")


def test_the_surface_is_the_listed_one():
    listed = set(Path(__file__).with_name("public_surface.txt").read_text("utf-8").splitlines())
    assert {*python_surface(), *command_surface(cli, "stepstore")} == listed
