"""Run pages of the manual, paste in what their code prints, and redraw their pictures.

Usage: python docs/refresh.py README.md docs/tutorial.md ...
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import pictures
import pyro
import torch

BLOCK = re.compile(r"(```python\n(.*?)```\n)(?:(\n(?:<!--[^\n]*\n)?```text\n).*?```\n)?", re.DOTALL)


def refresh(page: Path) -> None:
    """Run the page's blocks in order. Each text block after one gets that block's output."""
    names: dict = {}

    def run(block: re.Match) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block[2], names)
        lines = "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())
        return f"{block[1]}{block[3]}{lines}```\n" if block[3] else block[1]

    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    text = page.read_text()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        text = BLOCK.sub(run, text)
    page.write_text(text)
    with torch.no_grad():
        for draw in pictures.BY_PAGE.get(page.stem, []):
            draw(names).savefig(Path(__file__).with_name(f"{draw.__name__}.png"), dpi=90)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for argument in sys.argv[1:]:
        refresh(Path(argument))
