"""Tables and progress: rich on a terminal, plain in a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_READABLE_WIDTH = 40


def notice(message: str) -> None:
    print(f"graphconv: {message}", file=sys.stderr)


def printable(text: str) -> str:
    """Text from a file must not drive the terminal."""
    return text if text.isprintable() else ascii(text)


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], last_is_optional: bool = False
) -> None:
    """An optional last column is left out of a terminal that has little room for it."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if not sys.stdout.isatty():
        for row in (header, *rows):
            print("  ".join(map(str.ljust, row[:-1], widths)), row[-1], sep="  ")
        return
    # Imported late, to keep --help and pipes quick.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(markup=False, emoji=False)
    room = console.width - sum(width + 2 for width in widths[:-1])
    shown = slice(-1 if last_is_optional and room < min(widths[-1], _READABLE_WIDTH) else None)
    columns = (Column(name, overflow="fold") for name in header[shown])
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
    )
    for row in rows:
        table.add_row(*row[shown])
    console.print(table)


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function that counts one step."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)
        yield lambda: progress.advance(task)
