"""A progress bar with the time left on a terminal, and an occasional line in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(label: str, total: int | None, done: int = 0, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives the function that reports how many more steps are done."""
    show = show and threading.current_thread() is threading.main_thread()
    console = Console(stderr=True)
    live = show and (console.is_terminal or console.is_jupyter)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, speed_estimate_period=600)
    task = bar.add_task(escape(label), total=total, completed=done)
    started = last_line = time.monotonic()
    fresh = 0

    def advance(steps: int) -> None:
        nonlocal fresh, last_line
        fresh += steps
        bar.advance(task, steps)
        now = time.monotonic()
        if show and not live and fresh and now - last_line > _SECONDS_BETWEEN_LINES:
            last_line = now
            line = f"{label}: {done + fresh}"
            if total is not None:
                left = timedelta(seconds=round((now - started) * (total - done - fresh) / fresh))
                line += f"/{total}, about {left} left"
            console.print(line, markup=False)

    if live:
        bar.start()
    try:
        yield advance
    finally:
        if live:
            bar.stop()
