"""Atomic writes that never replace an input, and replace anything else only when asked."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from wdro_core.errors import InputError

_OWN_PARTS = "weighted-*.parquet"  # the only kind of folder that is ever replaced


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse, before any work is done, the outputs that would destroy something."""
    inputs = [path for path in inputs if path.exists()]
    seen: set[Path] = set()
    for output in outputs:
        real = output.resolve()
        for source in inputs:
            if _holds(real, source.resolve()) or _holds(source.resolve(), real):
                raise InputError(
                    f"Writing {output} would change the input {source}. Choose another name."
                )
        if real in seen:
            raise InputError(f"Two results would be written to {output}. Choose another name.")
        seen.add(real)
        if real.is_dir() and not all(part.match(_OWN_PARTS) for part in real.iterdir()):
            raise InputError(f"{output} is a folder that holds other files. Choose another name.")
        if real.exists() and not overwrite:
            raise InputError(f"{output} exists. Choose another name, or pass --overwrite.")


def _holds(outer: Path, inner: Path) -> bool:
    return outer.exists() and any(
        path.exists() and path.samefile(outer) for path in (inner, *inner.parents)
    )


@contextmanager
def staged(paths: Iterable[Path]) -> Iterator[dict[Path, Path]]:
    """Give a draft path for each path, and move the drafts into place if the block succeeds.

    A draft is a file or a folder. It has its final name, inside a hidden folder beside its place.
    """
    with ExitStack() as cleanup:
        drafts = {}
        for path in paths:
            parent = path.resolve().parent
            parent.mkdir(parents=True, exist_ok=True)
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".wdro-", dir=parent))
            drafts[path] = Path(folder, path.name)
        yield drafts
        for draft in drafts.values():
            if draft.is_file():
                with draft.open("r+b") as stream:
                    os.fsync(stream.fileno())
        for path, draft in drafts.items():
            _move(draft, path.resolve())


def _move(draft: Path, place: Path) -> None:
    if place.exists():
        shutil.copymode(place, draft)  # a file that was private stays private
    if place.is_dir() and draft.is_dir():
        place.rename(draft.with_name(f"{draft.name}.replaced"))
    draft.replace(place)
