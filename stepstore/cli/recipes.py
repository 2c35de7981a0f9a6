"""`demo`, `study`, `finetune` and `report`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import stepstore as ss
from stepstore.choices import STUDY_SIZES
from stepstore.cli import options as shared
from stepstore.cli.options import Options, take
from stepstore.cli.printing import say, say_table
from stepstore.text import format_bytes


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default="stepstore-demo", help="The folder to write.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="ID_OR_DIR")
def demo(out: Path, model: str) -> None:
    """Extract, analyse, intervene and report on a small model, in about a minute on a CPU."""
    from stepstore.studies.recipes.demo import run_demo

    run_demo(out, model, say)


@click.group()
def study() -> None:
    """Run a paper from prompts to a report. The same command resumes."""


study_options = shared.together(
    click.option("--out", metavar="DIR", help="The study's folder; by default named after the study."),
    click.option(
        "--size", type=shared.choice(STUDY_SIZES), default="small", help="small suits a CPU, and paper a GPU."
    ),
    click.option("--max-new-tokens", type=int, help="The most steps of a generation; 64 unless more are needed."),
    click.option("--seed", default=0, help="Of the sampling, and of any training."),
    shared.loading_options,
    shared.compute_options,
    click.option("--dry-run", is_flag=True, help="Print the cost in tokens and bytes; load no weights."),
)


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
@click.option("--base", metavar="ID_OR_DIR", help="By default SmolLM2-135M; Llama 3.1 8B at --size paper.")
@click.option("--tuned", metavar="ID_OR_DIR", help="Its instruction-tuned form.")
@click.option("--templates", metavar="FILE", help="Languages and templates of your own, as JSON.")
@click.option("--max-words", default=9, help="The largest N.")
@click.option("--repeats", type=int, help="Samples of each prompt; by default the size's.")
@click.option("--temperature", default=1.0)
@study_options
def word_count(**options: Any) -> None:
    """Rocchetti and Ferrara: word-count control in a base and a tuned model, by CWA, with a causal test."""
    _run_study(ss.WordCountStudy, "word-count", options)


@study.command()
@click.option("--data", required=True, metavar="FILE", help="Sentence pairs, as text and summaries.")
@click.option("--model", "models", multiple=True, metavar="ID_OR_DIR", help="By default the size's. May be repeated.")
@click.option("--train", metavar="FILE", help="Pairs to fine-tune on; by default the rest of --data.")
@click.option("--translation", metavar="FILE", help="NAME.en beside NAME.de, for the transfer to translation.")
@click.option("--stories", metavar="FILE", help="A table in the form of ROCStories, for the transfer to stories.")
@click.option("--judge", metavar="ID_OR_DIR", help="The model that gives the stories' perplexity.")
@click.option("--limit", type=int, help="The most sentences to study; by default the size's.")
@click.option("--precisions/--no-precisions", default=True, help="Probe the two other precisions too.")
@study_options
def length_units(**options: Any) -> None:
    """Moon et al.: probes, length units and their scaling, before and after fine-tuning."""
    _run_study(ss.LengthUnitsStudy, "length-units", options)


@click.command()
@click.argument("pairs")
@click.option("--model", required=True, metavar="ID_OR_DIR", help="A Hugging Face model id or a folder.")
@click.option("--out", required=True, metavar="DIR", help="The adapter's folder, for extract --adapter.")
@click.option("--completion", metavar="COLUMN", help="The texts to learn; by default completion or reference.")
@shared.prompt_options
@click.option("--epochs", default=ss.Training.epochs)
@click.option("--batch-size", default=ss.Training.batch_size, help="Pairs in one step of the optimiser.")
@click.option("--learning-rate", default=ss.Training.learning_rate, help="At its peak.")
@click.option("--rank", default=ss.Training.rank, help="LoRA's.")
@click.option("--seed", default=ss.Training.seed)
@click.option("--checkpoint-steps", default=20, help="Save the state after every so many steps.")
@shared.model_options
def finetune(pairs: str, model: str, out: str, **options: Any) -> None:
    """Train a LoRA adapter on prompts and completions; QLoRA with --quantize 4bit. The same command resumes."""
    import pandas as pd

    spec, training = ss.ModelSpec(model, **take(options, ss.ModelSpec)), ss.Training(**take(options, ss.Training))
    folder = ss.finetune(pairs, out, model=spec, training=training, template=shared.take_template(options), **options)
    losses = pd.read_csv(folder / "losses.csv")["loss"]
    say(f"{folder}: {len(losses):,} steps; the loss went from {losses.iloc[0]:.3f} to {losses.iloc[-1]:.3f}.")


@click.command()
@click.argument("path")
@click.option("--out", default="report.html", metavar="FILE", help="The page to write.")
@click.option("--target", metavar="COLUMN", help="The requested numbers of words; by default n or keep.")
@shared.selection_options
def report(path: str, out: str, **options: Any) -> None:
    """Write one page, which works offline, about a store, a model, a run or a study."""
    written = ss.write_report(path, out, **options)
    say(f"Wrote {written} ({format_bytes(written.stat().st_size)})")


COMMANDS = [demo, study, finetune, report]
