"""A progress bar, which shows only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Step = TypeVar("Step")


def progress(steps: Iterable[Step], description: str, total: int | None = None) -> Iterable[Step]:
    console = Console(stderr=True)
    return track(steps, description, total, console=console, transient=True, disable=not console.is_terminal)
