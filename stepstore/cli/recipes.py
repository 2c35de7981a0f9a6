"""`demo`."""

from pathlib import Path

import click

from stepstore.cli.printing import say
from stepstore.studies.demo import MODEL, run_demo


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default="stepstore-demo", help="The folder to write.")
@click.option("--model", default=MODEL, metavar="ID_OR_DIR")
def demo(out: Path, model: str) -> None:
    """Extract, analyse and intervene on a small model, in about a minute on a CPU."""
    run_demo(out, model, say)


COMMANDS = [demo]
