"""The commands that inspect, check and copy a store."""

from __future__ import annotations

import itertools
from typing import Any

import click

import stepstore as ss
from stepstore.cli import options as shared
from stepstore.cli.printing import say, say_table
from stepstore.text import format_edit, ranges


@click.command()
@click.argument("path")
def info(path: str) -> None:
    """List the runs of a store or model, or describe one run."""
    runs = ss.info(path)
    state = [
        f"{done:,}" if done == n else f"{done:,} of {n:,} (unfinished)"
        for done, n in zip(runs["committed"], runs["prompts"], strict=True)
    ]
    shown = runs.assign(
        prompts=state, layers=runs["layers"].map(ranges), sites=runs["sites"].map(lambda s: ",".join(s) or "none")
    )
    say_table(shown[["model", "run", "prompts", "steps", "edits", "logits", "layers", "sites"]])
    if len(runs) == 1:
        _describe(runs["path"][0])


def _describe(path: str) -> None:
    from stepstore.store.format.catalog import locate
    from stepstore.store.format.group import open_group
    from stepstore.store.reading.reader import RunReader

    run = RunReader(open_group(locate(path)))
    say(f"\nModel: {run.model.describe()}")
    say(f"Settings: {run.settings.describe()}")
    for edit in run.edits:
        say(f"Edit: {format_edit(edit)}")
    say("Arrays:")
    for name, spec in (*run.arrays.specs.items(), *run.arrays.prefill_specs.items()):
        if spec.dims != (name,):  # Coordinates are left out.
            sizes = dict(zip(spec.dims, spec.shape, strict=True)) | {"prompt": len(run)}
            shape = ", ".join(f"{dim}: {size}" for dim, size in sizes.items())
            say(f"  {spec.name:<14} ({shape}){'' if spec.name in run.group.specs else ', derived'}")


@click.command()
@click.argument("run")
@click.option(
    "--prompt",
    type=int,
    help="Show the exact text that the model saw for this prompt, and then its tokens step by step.",
)
@click.option("--limit", default=20, help="How many generations to print.")
@shared.selection_options
def show(run: str, prompt: int | None, limit: int, **options: Any) -> None:
    """Print a run's generations."""
    from stepstore.store.reading.run import reader_of

    opened = shared.open_selected(run, options)
    numbers = reader_of(opened).prompts[: max(1, limit)] if prompt is None else [prompt]
    chosen = opened.select(numbers)
    for number, row in chosen.table().iterrows():
        say(f"[{number}] {row['prompt_text'].strip()}")
        if reader_of(opened).reasoning and row["answer_step"]:
            say(f"Reasoning: {row['reasoning_text']}")
        answer = row["answer_text" if reader_of(opened).reasoning else "completion"]
        say(f"--> {answer}\n    ({row['n_steps']} steps, {row['finish_reason']})\n")
    if prompt is not None:
        _show_steps(chosen)
    elif len(chosen) < len(opened):
        say(f"... and {len(opened) - len(chosen):,} more; see --limit, --where and --prompt.")


def _show_steps(run: ss.Run) -> None:
    from stepstore.store.reading.run import reader_of
    from stepstore.store.reading.weights import spelled_out

    reader, steps = reader_of(run), run.tokens().drop(columns="prompt")
    ids = reader.read("input_ids")[0, : reader.read("n_input")[0]]
    if reader.lacks_weights:
        say(f"The model saw these {len(ids):,} tokens: {ids.tolist()}\n")
        say_table(steps)
        say("The tokens' texts are left out, since the run was exported with --no-weights.")
    else:
        say(f"The model saw these {len(ids):,} tokens:\n{spelled_out(reader.weights, ids)}\n")
        say_table(steps.assign(text=steps["text"].map(repr)))


@click.command()
@click.argument("path")
@click.option(
    "--repair", is_flag=True, help="Remove the damaged prompts, so that the same extract command generates them again."
)
def verify(path: str, repair: bool) -> int:
    """Check every stored byte against its checksum.

    PATH is a store, a model's folder in it, or one run. The exit status is 1 if there is damage, unless --repair
    has removed all of it.
    """
    result = ss.verify(path, repair=repair)
    for damage in result.damage:
        say(f"Damaged: {damage.fault}")
    for group in dict.fromkeys(damage.group for damage in result.damage):
        affected = [damage.prompts for damage in result.damage if damage.group == group]
        if prompts := [prompt for prompts_of_fault in affected for prompt in prompts_of_fault or ()]:
            say(f"{group}: damaged prompts {ranges(prompts)}")
    for run in result.unfinished:
        say(f"Unfinished: {run}; run the command that started it again to resume.")
    if not result.damage:
        say(f"No damage in {len(result.groups)} groups of arrays.")
        return 0
    if not all(damage.repairable for damage in result.damage):
        say("A repair cannot mend a group's metadata; copy that zarr.json again, or move or remove the group.")
        return 1
    say(
        "Marked and removed; run the same extract command to redo it."
        if repair
        else "Copy these again, or pass --repair and extract again."
    )
    return 0 if repair else 1


def _numbers(text: str) -> list[int]:
    start, is_range, stop = text.partition(":")
    return list(range(int(start or 0), min(int(stop), 10**7))) if is_range else [int(text)]


@click.command()
@click.argument("path")
@click.argument("dest")
@click.option(
    "--runs", type=shared.NAMES, help="The runs to copy, named as RUN or MODEL/RUN. By default all are copied."
)
@click.option("--sites", type=shared.NAMES, help="The sites to copy, or none. By default all are copied.")
@click.option("--layers", type=shared.INTEGERS, help="The layers to copy. By default all are copied.")
@click.option("--logits/--no-logits", default=True, help="Copy the logits.")
@click.option(
    "--weights/--no-weights",
    default=True,
    help="Copy the models' weights, which attribution, the texts of tokens and a compact run's logits need.",
)
@click.option("--full", is_flag=True, help="Write out what a compact run derives, so that plain xarray finds it.")
@click.option(
    "--prompts",
    type=shared.Listed(_numbers, "0:100,250"),
    help="The prompts to copy. A range such as 0:100 stops before its end.",
)
@shared.selection_options
def export(path: str, dest: str, prompts: list[list[int]] | None, **options: Any) -> None:
    """Copy a store, or a part of it.

    DEST is a new folder, s3:// URL, .zip file or .h5 file. After an interruption, the same command resumes.
    """
    ss.export(path, dest, prompts=None if prompts is None else itertools.chain(*prompts), **options)
    say(f"Wrote {dest}" + ("; open it with xarray.open_groups." if dest.lower().endswith(".h5") else "."))


COMMANDS = [info, show, verify, export]
