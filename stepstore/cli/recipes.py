"""The commands that do a whole job in one call: the demo, the studies, fine-tuning, the report and the explorer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import stepstore as ss
from stepstore.arguments.choices import STUDY_SIZES
from stepstore.cli import options as shared
from stepstore.cli.parsing import NAMES, F, Options, choice, take, take_template, together
from stepstore.cli.printing import say, say_table
from stepstore.text.formatting import format_bytes


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default="stepstore-demo", help="The folder to write.")
@click.option(
    "--model",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    metavar="ID_OR_DIR",
    help="The model to try, as a Hugging Face model id or a folder.",
)
def demo(out: Path, model: str) -> None:
    """Try everything on a small model, in minutes on a CPU."""
    from stepstore.studies.recipes.demo import run_demo

    run_demo(out.expanduser(), model, say)


@click.group()
def study() -> None:
    """Rerun a paper, from its prompts to a report.

    After an interruption, the same command resumes.
    """


study_options = together(
    click.option("--out", metavar="DIR", help="The study's folder. By default it is named after the study."),
    click.option(
        "--size",
        type=choice(STUDY_SIZES),
        default="small",
        help="How much to run. small suits a CPU, and paper needs a GPU.",
    ),
    click.option(
        "--max-new-tokens",
        type=int,
        help="The most steps of one generation. The default is 64, unless the study needs more.",
    ),
    click.option("--seed", default=0, help="The seed of the sampling, and of any training."),
    shared.loading_options,
    shared.compute_options,
    click.option("--dry-run", is_flag=True, help="Print the cost in tokens and bytes, without loading any weights."),
)


def parts_option(names: str) -> Callable[[F], F]:
    return click.option("--parts", type=NAMES, help=f"Which of the parts {names} to run. The default is all.")


def _run_study(kind: type[ss.Study], name: str, options: Options) -> None:
    chosen = kind(**take(options, kind))
    if not options["dry_run"]:
        say(f"Wrote {chosen.run(options['out'] or name, compute=ss.Compute(**take(options, ss.Compute)))}")
        return
    cost = chosen.cost()
    say_table(cost.assign(bytes=cost["bytes"].map(format_bytes)))
    say(
        f"In all {cost['input_tokens'].sum():,} input tokens and, if every text runs to the limit, "
        f"{cost['new_tokens'].sum():,} new tokens and {format_bytes(cost['bytes'].sum())}."
    )


@study.command()
@click.option(
    "--base", metavar="ID_OR_DIR", help="The base model. The default is SmolLM2-135M, or Llama 3.1 8B at --size paper."
)
@click.option("--tuned", metavar="ID_OR_DIR", help="The instruction-tuned form of the base model.")
@click.option("--templates", metavar="FILE", help="A JSON file with languages and prompt templates of your own.")
@click.option("--max-words", default=9, help="The largest number of words to ask for.")
@click.option("--repeats", type=int, help="How many texts to sample for each prompt. The default depends on --size.")
@click.option("--temperature", default=1.0, help="The sampling temperature.")
@parts_option("errors, cwa, causal and scan")
@click.option(
    "--random-sets",
    type=int,
    help="How many random sets are controls in the causal test. The default depends on --size.",
)
@study_options
def word_count(**options: Any) -> None:
    """Rerun Rocchetti and Ferrara's study of word-count control.

    It compares a base and an instruction-tuned model by CWA, and adds two causal tests.
    """
    _run_study(ss.WordCountStudy, "word-count", options)


@study.command()
@click.option(
    "--data",
    required=True,
    metavar="FILE",
    help="A table of sentences and their summaries, in the columns text and summaries.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="ID_OR_DIR",
    help="A model to study. The default depends on --size. May be repeated.",
)
@click.option("--train", metavar="FILE", help="A table of pairs to fine-tune on. The default is the rest of --data.")
@click.option(
    "--translation",
    metavar="FILE",
    help="Also test the units on translation, with this NAME.en file and the NAME.de beside it.",
)
@click.option(
    "--stories", metavar="FILE", help="Also test the units on stories, with this table in the form of ROCStories."
)
@click.option("--judge", metavar="ID_OR_DIR", help="The model that gives the stories' perplexity.")
@click.option("--limit", type=int, help="How many sentences to study. The default depends on --size.")
@click.option(
    "--precisions/--no-precisions",
    default=True,
    help="Probe the model at all three of full precision, 8 bits and 4 bits.",
)
@parts_option("zero-shot and fine-tuned")
@click.option("--random-sets", default=0, help="How many random sets of units are controls in the main sweep.")
@study_options
def length_units(**options: Any) -> None:
    """Rerun Moon et al.'s study of how models represent length.

    It probes layers, ranks units and scales them, before and after fine-tuning.
    """
    _run_study(ss.LengthUnitsStudy, "length-units", options)


@click.command()
@click.argument("pairs")
@click.option("--model", required=True, metavar="ID_OR_DIR", help="A Hugging Face model id or a folder.")
@click.option("--out", required=True, metavar="DIR", help="The folder to write the adapter to, for extract --adapter.")
@click.option(
    "--completion", metavar="COLUMN", help="The column of texts to learn. The default is completion, or else reference."
)
@shared.prompt_options
@click.option("--epochs", default=ss.Training.epochs, help="How many times each pair is used.")
@click.option("--batch-size", default=ss.Training.batch_size, help="The number of pairs in one step of the optimiser.")
@click.option("--learning-rate", default=ss.Training.learning_rate, help="The peak learning rate.")
@click.option("--rank", default=ss.Training.rank, help="The rank of the LoRA matrices.")
@click.option("--seed", default=ss.Training.seed, help="The seed of the initial weights and the order of the pairs.")
@click.option("--checkpoint-steps", default=20, help="The number of optimiser steps between two checkpoints.")
@shared.model_options
def finetune(pairs: str, model: str, out: str, **options: Any) -> None:
    """Train a LoRA adapter on prompts and their completions.

    PAIRS is a prompt file with a column of completions. With --quantize 4bit, the training is QLoRA. After an
    interruption, the same command resumes.
    """
    import pandas as pd

    spec = ss.ModelSpec(model, **take(options, ss.ModelSpec))
    training = ss.Training(**take(options, ss.Training))
    folder = ss.finetune(pairs, out, model=spec, training=training, template=take_template(options), **options)
    losses = pd.read_csv(folder / "losses.csv")["loss"]
    say(f"{folder}: {len(losses):,} steps; the loss went from {losses.iloc[0]:.3f} to {losses.iloc[-1]:.3f}.")


target_option = click.option(
    "--target", metavar="COLUMN", help="The column of requested lengths in words. The default is n or keep."
)


@click.command()
@click.argument("path")
@click.option("--out", default="report.html", metavar="FILE", help="The page to write.")
@target_option
@shared.selection_options
def report(path: str, out: str, **options: Any) -> None:
    """Write an HTML page about a store, a model, a run or a study.

    The page is one file, and works offline.
    """
    written = ss.write_report(path, out, **options)
    say(f"Wrote {written} ({format_bytes(written.stat().st_size)})")


@click.command()
@click.argument("path")
@click.option("--port", default=8642, help="The port to listen on. With 0, a free one is chosen.")
@click.option("--open/--no-open", default=True, help="Open the page in a browser.")
@click.option("--load", multiple=True, metavar="FILE", help="A saved direction or probe to colour by. May be repeated.")
@target_option
def view(path: str, **options: Any) -> None:
    """Explore a store, a model, a run or a study in a browser.

    The page reads what it shows on demand. It is served on 127.0.0.1 alone, and only to the address that is printed.
    """
    ss.view(path, **options)


COMMANDS = [demo, study, finetune, report, view]
