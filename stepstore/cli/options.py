"""The options that several commands have in common, each declared once."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

import stepstore as ss
from stepstore.arguments.choices import DTYPES, QUANTIZATIONS
from stepstore.errors import StepstoreError

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]


class Listed(click.ParamType):
    """The type of an option that takes values separated by commas."""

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
    """Combine several option decorators into one."""

    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def choice(values: Sequence[str]) -> click.Choice[str]:
    return click.Choice(list(values), case_sensitive=False)


class ChoiceOrColumn(click.Choice[str]):
    """The type of an option that takes one of some words, or else the name of a column."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value.lower() if value.lower() in self.choices else value


def take(options: Options, record: type) -> Options:
    """Remove from `options` those that are fields of the dataclass `record`, and return the ones that were given."""
    taken = {field.name: options.pop(field.name) for field in fields(record) if field.name in options}
    return {name: value for name, value in taken.items() if value not in (None, ())}


def take_template(options: Options) -> str | None:
    from stepstore.tables.text_files import read_text

    template, file = options.pop("template"), options.pop("template_file")
    if template is not None and file is not None:
        raise StepstoreError("Both --template and --template-file are given; keep one.")
    return template if file is None else read_text(Path(file).expanduser())


def open_selected(path: str, options: Mapping[str, Any]) -> ss.Run:
    """Open a run, and apply the options `--partial` and `--where`."""
    return ss.open_run(path, partial=options["partial"]).where(*options["where"])


def open_donor(path: str, run_path: str, options: Mapping[str, Any]) -> ss.Run:
    """Open the run to patch from. `--where` must not change the pairs, as it would if the two runs' columns differ."""
    run, donor = (ss.open_run(each, partial=options["partial"]) for each in (run_path, path))
    if options["where"] and run.dataset.indexes["prompt"].equals(donor.dataset.indexes["prompt"]):
        return donor.select(run.where(*options["where"]).dataset["prompt"].to_numpy())
    return donor.where(*options["where"])


def _word_or_number(_: click.Context, __: click.Parameter, value: str | None) -> str | int | None:
    return int(value) if value and value.isdecimal() else value and value.lower()


def _chat_options(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> Options:
    options = {}
    for pair in pairs:
        key, has_value, value = (part.strip() for part in pair.partition("="))
        if not (key and has_value):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        try:
            options[key] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            options[key] = value
    return options


template_options = together(
    click.option("--template", help="A text with column names in braces, such as 'Shorten: {text}'."),
    click.option(
        "--template-file",
        metavar="FILE",
        help="A file that holds such a template.",
    ),
)
prompt_options = together(
    template_options,
    click.option(
        "--chat/--no-chat",
        default=None,
        help="Apply the model's chat template. By default it is applied if there is one.",
    ),
    click.option(
        "--chat-option",
        "chat_options",
        multiple=True,
        callback=_chat_options,
        metavar="KEY=VALUE",
        help="A variable for the chat template, as JSON or text, such as enable_thinking=false. May be repeated.",
    ),
    click.option(
        "--bos/--no-bos",
        default=None,
        help="Begin each prompt with the start token. By default that is up to the tokenizer or the template.",
    ),
    click.option("--limit", type=int, help="Use only this many of the first rows."),
)
device_options = together(
    click.option(
        "--device", help="Where the model runs: cpu, cuda, cuda:N, mps (untested), or auto to split it over all GPUs."
    ),
    click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model."),
)
loading_options = together(
    click.option(
        "--dtype",
        type=choice(DTYPES),
        help="The model's precision. The default is float32 on a CPU, and the checkpoint's own on a GPU.",
    ),
    click.option("--quantize", type=choice(QUANTIZATIONS), help="Quantise the weights with bitsandbytes."),
    device_options,
)
model_options = together(click.option("--revision", help="A branch, tag or commit of the model."), loading_options)
decoding_options = together(
    click.option(
        "--max-new-tokens", type=int, help="The most steps of one generation. The default for a new extraction is 64."
    ),
    click.option("--temperature", type=float, help="Sample at this temperature. 0 is greedy."),
    click.option("--top-k", type=int, help="Sample only among this many of the likeliest tokens."),
    click.option("--top-p", type=float, help="Sample only among the fewest tokens whose probabilities add up to this."),
    click.option(
        "--repetition-penalty", type=float, help="A value above 1 discourages tokens that have already occurred."
    ),
    click.option("--seed", type=int, help="The seed of the sampling."),
    click.option("--beams", type=int, help="Use beam search with this many beams, and record the winning text."),
    click.option("--stop", multiple=True, help="End a generation at this text. May be repeated."),
)
recording_options = together(
    click.option("--sites", type=NAMES, help="The sites to record, such as attn_out,resid_post, or none."),
    click.option("--layers", type=INTEGERS, help="The layers to record. -1 is the last."),
    click.option(
        "--logits", callback=_word_or_number, metavar="full|none|K", help="Record all logits, none, or the K highest."
    ),
    click.option(
        "--compact",
        is_flag=True,
        default=None,
        help="Take about half the space, by deriving the residual stream and full logits when they are read.",
    ),
    click.option(
        "--prompt-steps",
        callback=_word_or_number,
        metavar="all|N",
        help="Also record all prompt positions before step 0, or the last N. They are the steps -N to -1.",
    ),
)


def cluster_options(module: str) -> Callable[[F], F]:
    """Return --workers and --scheduler. The workers begin to import `module` before the command does anything else."""

    def with_workers_prepared(command: Any) -> Any:
        @functools.wraps(command)
        def run(**options: Any) -> Any:
            if options.get("dry_run") or not (options["workers"] or options["scheduler"]):
                return command(**options)
            from stepstore.machine.cluster import preparing

            with preparing(options["workers"], options["scheduler"], module):
                return command(**options)

        return run

    return together(
        click.option("--workers", type=int, help="Start this many local Dask workers."),
        click.option("--scheduler", metavar="ADDRESS", help="Use the running Dask cluster at this address."),
        with_workers_prepared,
    )


compute_options = together(
    click.option(
        "--batch-size",
        type=int,
        help="How many prompts are generated at once. By default it is chosen from free memory.",
    ),
    cluster_options("stepstore.extraction.jobs.cluster_host"),
    click.option("--compile", is_flag=True, help="Compile the decode step. On a GPU this uses CUDA graphs."),
    click.option(
        "--space-check/--no-space-check",
        "check_space",
        default=True,
        help="Refuse a job that would not fit the disk if every text reached the token limit.",
    ),
)
text_steps_option = click.option(
    "--steps",
    help="Use the answer (the default), the reasoning, all, or a range of steps such as 1: or 2:5.",
)
keep_edits_option = click.option(
    "--keep-edits/--no-keep-edits", default=True, help="Apply the edits that RUN was made with, before any others."
)
steps_option = click.option(
    "--steps",
    help="The steps to use: a range such as 2:5 or -5:, where negative steps lie in the prompt; all; prompt; "
    "all-but-first or prompt-but-first, without the first position; reasoning; answer; or @COLUMN for the last token "
    "of that column's text in the prompt. The default is 0:.",
)
where_option = click.option(
    "--where",
    multiple=True,
    help="Keep only the prompts that meet a condition on a column, such as 'keep>=5'. May be repeated.",
)
selection_options = together(
    where_option, click.option("--partial", is_flag=True, help="Use the committed prompts of an unfinished run.")
)
