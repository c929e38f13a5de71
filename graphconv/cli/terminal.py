"""Tables and progress: rich on a terminal, plain in a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


def notice(message: str) -> None:
    print(f"graphconv: {message}", file=sys.stderr)


def printable(text: str) -> str:
    """Text from a file must not drive the terminal."""
    return text if text.isprintable() else ascii(text)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            print("  ".join(map(str.ljust, row[:-1], widths)), row[-1], sep="  ")
        return
    # Imported late, to keep --help and pipes quick.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False).print(table)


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
