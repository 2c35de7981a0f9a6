"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

Advance = Callable[[int], None]


def announce(step: str, *, show: bool = True) -> None:
    """Print one line that says which step is starting."""
    if show:
        Console(stderr=True).out(step, highlight=False)


@contextmanager
def progress_bar(label: str, total: int, *, done: int = 0, show: bool = True) -> Iterator[Advance]:
    """Show a progress bar for the length of a `with` statement, and yield a function that advances it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task(escape(label), total=total, completed=done)
    if show:
        bar.start()
    try:
        yield partial(bar.advance, task)
    except BaseException:
        bar.live.transient = True  # The bar clears itself, so that only the error's line stays on the screen.
        raise
    finally:
        if show:
            bar.live.stop()
            if not bar.live.transient and not bar.console.is_interactive and not bar.console.is_jupyter:
                bar.console.line()
