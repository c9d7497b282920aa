"""The examples in their reduced form, and the code in the README and the manual."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem != "shared")
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in path.read_text()
]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n(<!--[^\n]*\n)?```text\n(.*?)```)?", re.DOTALL)
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


# A reduced example trains a poor model and asks with few particles.
@pytest.mark.filterwarnings("ignore:the effective sample size")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(example, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setattr(sys, "argv", [example.name, "--quick", "--output", str(tmp_path)])
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed) and not re.search(r"\b(nan|inf)\b", printed)
    assert all(Path(saved).stat().st_size for saved in re.findall(r"Saved (.*)", printed))


def agree(printed, shown):
    """Whether the words are the same, and each number is close to the one in the manual.

    That is within 15%, 0.06, or two units of its last digit, since processors round differently
    and a fit amplifies that.
    """
    pairs = zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True)
    return NUMBER.sub(" ", printed).split() == NUMBER.sub(" ", shown).split() and all(
        abs(float(new) - float(old))
        <= max(0.15 * abs(float(old)), 0.06, 2 / 10 ** len(old.partition(".")[2]))
        for new, old in pairs
    )


def test_stale_output_is_noticed():
    assert agree("a  0.52 of -310 g", "a 0.50 of -300 g")
    assert not agree("a 0.60", "a 0.50") and not agree("b 0.50", "a 0.50")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page(page, tmp_path, monkeypatch, capsys):
    """A page's Python blocks run in order, as one program, and print what it shows."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, varies, shown in BLOCK.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        if "varies" in varies:
            assert len(printed.splitlines()) == pytest.approx(len(shown.splitlines()), abs=2)
        elif shown:
            assert agree(printed, shown), f"{code}printed:\n{printed}but the page has:\n{shown}"
    assert "ar" in names
