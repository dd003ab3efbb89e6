"""Tables and progress, for people."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

_PLAIN_PROGRESS_SECONDS = 2


def printable(text: str) -> str:
    """Escape whatever could steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=200).print(table)


@contextmanager
def loading() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Loading weights", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    shown = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal shown
        if done == total or time.monotonic() - shown > _PLAIN_PROGRESS_SECONDS:
            shown = time.monotonic()
            print(f"Loading weights: {100 * done // total}%", file=sys.stderr, flush=True)

    yield report
