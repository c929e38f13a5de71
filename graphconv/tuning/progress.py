"""A progress bar that appears only on a terminal, and only once the work has proved long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE_S = 1.0


@contextmanager
def late_progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Yields the function that takes the fraction done."""
    start = time.monotonic()
    show: Callable[[float], None] | None = None

    def report(fraction: float) -> None:
        nonlocal show
        if show is None and time.monotonic() - start >= PATIENCE_S and _terminal_is_free():
            show = stack.enter_context(_progress_bar(description))
        if show is not None:
            show(fraction)

    with ExitStack() as stack:
        yield report


def _terminal_is_free() -> bool:
    """Another live display of rich's stands in for the stream while it runs."""
    stream = sys.stderr
    return bool(stream) and not hasattr(stream, "rich_proxied_file") and stream.isatty()


@contextmanager
def _progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    from rich.console import Console  # slow to import
    from rich.progress import Progress

    # A thread that refreshed the bar would disturb the timings.
    with Progress(
        console=Console(file=sys.stderr),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task(description, total=1)
        yield lambda fraction: progress.update(task, completed=fraction, refresh=True)
