"""Options that several commands share, each declared once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

import stepstore as ss
from stepstore.choices import DTYPES, QUANTIZATIONS
from stepstore.errors import StepstoreError

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]


class Listed(click.ParamType):
    """Values separated by commas."""

    def __init__(self, convert: Callable[[str], Any], name: str) -> None:
        self._convert, self.name = convert, name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            if items := [self._convert(item.strip()) for item in value.split(",") if item.strip()]:
                return items
        except ValueError:
            pass
        self.fail(f"{value!r} is not a list such as {self.name}", param, ctx)


INTEGERS, NUMBERS, NAMES = Listed(int, "0,1,5"), Listed(float, "-2,0.5"), Listed(str, "a,b")


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def choice(values: Sequence[str]) -> click.Choice[str]:
    return click.Choice(list(values), case_sensitive=False)


def take(options: Options, group: type) -> Options:
    """Remove the options that are fields of a dataclass, and return those that were given."""
    taken = {field.name: options.pop(field.name) for field in fields(group) if field.name in options}
    return {name: value for name, value in taken.items() if value not in (None, ())}


def take_template(options: Options) -> str | None:
    from stepstore.tables import read_text

    template, file = options.pop("template"), options.pop("template_file")
    if template is not None and file is not None:
        raise StepstoreError("Both --template and --template-file are given; keep one.")
    return template if file is None else read_text(file)


def open_selected(path: str, options: Mapping[str, Any]) -> ss.Run:
    return ss.open_run(path, partial=options["partial"]).where(*options["where"])


def _logits(_: click.Context, __: click.Parameter, value: str | None) -> str | int | None:
    return int(value) if value and value.isdecimal() else value and value.lower()


template_options = together(
    click.option("--template", help="Text with columns in braces, as in 'Shorten: {text}'."),
    click.option(
        "--template-file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The same, from a file."
    ),
)
prompt_options = together(
    template_options,
    click.option("--chat/--no-chat", default=None, help="Use the chat template; by default, if there is one."),
    click.option("--limit", type=int, help="Use only the first N rows."),
)
device_options = together(
    click.option("--device", help="cpu, cuda, cuda:N, mps (untested), or auto to split the model over all GPUs."),
    click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model."),
)
loading_options = together(
    click.option("--dtype", type=choice(DTYPES), help="By default float32 on a CPU, the checkpoint's on a GPU."),
    click.option("--quantize", type=choice(QUANTIZATIONS), help="Quantise with bitsandbytes."),
    device_options,
)
model_options = together(click.option("--revision", help="A branch, tag or commit of the model."), loading_options)
decoding_options = together(
    click.option("--max-new-tokens", type=int, help="The most steps of a generation; 64 for a new run."),
    click.option("--temperature", type=float, help="Sample at this temperature; 0 is greedy."),
    click.option("--top-k", type=int, help="Sample among the K likeliest tokens."),
    click.option("--top-p", type=float, help="Sample among the likeliest tokens that hold this probability."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourages tokens already seen."),
    click.option("--seed", type=int, help="Of the sampling."),
    click.option("--beams", type=int, help="Beam search; the winner is recorded."),
    click.option("--stop", multiple=True, help="End a generation at this text. May be repeated."),
)
recording_options = together(
    click.option("--sites", type=NAMES, help="Sites to record, or none."),
    click.option("--layers", type=INTEGERS, help="Layers to record; -1 is the last."),
    click.option("--logits", callback=_logits, metavar="full|none|K", help="All logits, none, or the K highest."),
)
cluster_options = together(
    click.option("--workers", type=int, help="Start this many local Dask workers."),
    click.option("--scheduler", metavar="ADDRESS", help="Use a running Dask cluster."),
)
compute_options = together(
    click.option("--batch-size", type=int, help="By default chosen from free memory."),
    cluster_options,
    click.option("--compile", is_flag=True, help="Compile the decode step (CUDA graphs on a GPU)."),
    click.option(
        "--space-check/--no-space-check", "check_space", default=True, help="Refuse what may not fit the disk."
    ),
)
where_option = click.option(
    "--where", multiple=True, help="Keep prompts with COLUMN OP VALUE, as in 'keep>=5'. May be repeated."
)
selection_options = together(
    where_option, click.option("--partial", is_flag=True, help="Use the committed prompts of an unfinished run.")
)
