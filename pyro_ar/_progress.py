"""What the argument ``progress`` means."""

import sys

from tqdm.auto import tqdm

from . import _checks as checks

PATIENCE = 3  # seconds, after which a progress bar appears unasked


def shows_progress(progress: bool | None) -> bool:
    """True and False decide. None shows a bar on a terminal or in a notebook, but not in a log."""
    if progress is None:
        return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return checks.flag("progress", progress)


def progress_bar(name: str, total: int, progress: bool | None) -> tqdm:
    """A bar for a call that is often quick."""
    return tqdm(
        desc=name,
        total=total,
        bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]",
        delay=0 if progress else PATIENCE,
        disable=not shows_progress(progress),
    )
