"""One progress bar for a whole job, drawn only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_TICKS = 1000


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Give a function that takes what is being done, and the fraction of the job behind it."""
    if not sys.stderr.isatty():
        yield lambda doing, fraction: None
        return
    bar = click.progressbar(
        length=_TICKS, file=sys.stderr, show_eta=False, width=24, item_show_func=lambda text: text
    )

    def show(doing: str, fraction: float) -> None:
        bar.update(max(int(fraction * _TICKS) - bar.pos, 0), doing)  # type: ignore[arg-type]
        bar.render_progress()

    try:
        yield show
    finally:
        click.echo("\r\x1b[K\x1b[?25h", nl=False, err=True)  # erase the bar, restore the cursor
