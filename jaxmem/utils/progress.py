"""Progress reporting on stderr: a bar in a terminal, and periodic log lines otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 30

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def track_progress(name: str, total: int, start: int = 0) -> Iterator[Callable[..., None]]:
    """Yield a callback `update_progress(completed, note="")`."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
    note_column = TextColumn("{task.fields[note]}")
    bar = Progress("{task.description:<16}", *columns, note_column, console=console, speed_estimate_period=300)
    task_id = bar.add_task(name, total=total, completed=start, note="")
    last_log_time = time.monotonic()

    def update_progress(completed: int, note: str = "") -> None:
        nonlocal last_log_time
        bar.update(task_id, completed=completed, note=note)
        remaining_seconds = bar.tasks[task_id].time_remaining
        if not console.is_terminal and remaining_seconds and time.monotonic() > last_log_time + LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            console.print(f"{name}: {completed}/{total}, {timedelta(seconds=remaining_seconds)} left  {note}")

    with bar:
        yield update_progress


@contextmanager
def record_duration(seconds: dict[str, float], phase: str) -> Iterator[None]:
    """Add the block's duration to `seconds[phase]`."""
    start_time = time.perf_counter()
    yield
    seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - start_time
