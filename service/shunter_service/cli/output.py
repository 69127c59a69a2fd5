"""Tables on stdout; notes and progress on stderr. No text is ever read as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from shunter.serving import LOADING_LOG

if TYPE_CHECKING:
    from rich.console import Console

Step = TypeVar("Step")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Of a model that takes long to load."""
    handler, level = logging.StreamHandler(), LOADING_LOG.level
    LOADING_LOG.addHandler(handler)
    LOADING_LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOADING_LOG.removeHandler(handler)
        LOADING_LOG.setLevel(level)


def _console(*, stderr: bool) -> "Console":
    from rich.console import Console  # Slow to import, and `run` has no use for it.

    # In a file or a pipe, nothing is gained by wrapping lines.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 240
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], numeric: range = range(0)) -> None:
    """Columns in `numeric` are aligned to the right."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_header=any(header), show_edge=False)
    for position, name in enumerate(header):
        table.add_column(name, justify="right" if position in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = _console(stderr=False)
    console.print(title, style="bold")
    console.print(table, "")


def with_progress(label: str, steps: Sequence[Step]) -> Iterator[Step]:
    from rich.progress import Progress

    console = _console(stderr=True)
    # It is redrawn only between steps, since a thread that draws would spoil the timings.
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=len(steps))
        for step in steps:
            progress.refresh()
            yield step
            progress.advance(task)
