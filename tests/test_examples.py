"""The examples, and the code in the README and the manual, against the results that are shown.

A figure may be one off in its last digit. Where the seed or the processor moves it by more, a
comment beside it says by how much: ``<!-- within 0.05 -->``, or ``<!-- within 0.1 or 3% -->``.
Random rows are marked ``<!-- varies -->``, and only their lines are counted.
"""

import os
import re
import runpy
import sys
from decimal import Decimal
from pathlib import Path

import pytest

import pyro_ar as ar

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem != "shared")
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in path.read_text()
]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n(?:<!-- (.*?) -->\n)?```text\n(.*?)```)?", re.DOTALL)
FIGURE = re.compile(r"-?(?<![\w.])\d+(?:\.\d*)?%?")  # but not the 64 of float64
TOLERANCE = re.compile(r"within ([\d.]+(?![\d.%]))?(?: or )?([\d.]+%)?")


def value(figure):
    """A decimal number, which remembers its last digit. 89% is 0.89."""
    return Decimal(figure[:-1]).scaleb(-2) if figure.endswith("%") else Decimal(figure)


def allowance(figure, comment):
    """How far from a shown figure a run may come out."""
    lone_digit = len(figure.strip("-%.")) == 1
    last_digit = 0 if lone_digit else Decimal(1).scaleb(value(figure).as_tuple().exponent)
    if not comment:
        return last_digit
    absolute, relative = map(value, TOLERANCE.fullmatch(comment).groups("0"))
    return max(last_digit, absolute, relative * abs(value(figure)))


def close(printed, shown, comment):
    return abs(value(printed) - value(shown)) <= allowance(shown, comment)


def agree(printed, shown, comment=""):
    """Whether the words are the same, and each figure is close to the one that is shown."""
    if FIGURE.sub(" # ", printed).split() != FIGURE.sub(" # ", shown).split():
        return False
    pairs = zip(FIGURE.findall(printed), FIGURE.findall(shown), strict=True)
    return all(close(new, old, comment) for new, old in pairs)


def scaled(text, factor):
    """The text with its estimates wrong by a factor. Beside decimals, a whole number is a count."""
    estimate = re.compile(r"\d+\.\d+") if re.search(r"\d\.\d", text) else FIGURE
    return estimate.sub(lambda figure: f"{value(figure[0]) * Decimal(factor):f}", text)


@pytest.mark.parametrize(
    ("printed", "shown", "comment"),
    [
        ("a  0.51 of -301 g", "a 0.50 of -300 g", ""),
        ("a 0.52 of -310 g", "a 0.50 of -300 g", "within 0.02 or 4%"),
        ("86% and 0.23", "89% and 0.20", "within 0.03"),
        ("tensor(0.9000)", "tensor(1.)", "within 0.1"),
    ],
)
def test_a_figure_may_move_as_far_as_its_page_says(printed, shown, comment):
    assert agree(printed, shown, comment)


@pytest.mark.parametrize(
    ("printed", "shown", "comment"),
    [
        ("tensor(0.)", "tensor(1.)", ""),
        ("tensor(0.)", "tensor(1.)", "within 0.1"),
        ("30 to 40", "34.8 to 35.2", ""),
        ("34.6 to 35.2", "34.8 to 35.2", ""),
        ("a 0.60", "a 0.50", ""),
        ("a 0.54", "a 0.50", "within 0.03"),
        ("a 0.52", "a 0.50", "within 3%"),
        ("85%", "89%", "within 0.03"),
        ("-0.5", "0.5", ""),
        ("b 0.50", "a 0.50", ""),
        ("a nan", "a 0.50", ""),
        ("a 0.50 0.50", "a 0.50", ""),
        ("torch.float32", "torch.float64", "within 60%"),
    ],
)
def test_stale_output_is_noticed(printed, shown, comment):
    assert not agree(printed, shown, comment)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_a_page_would_fail_if_its_results_were_wrong(page):
    """Each would if it were off by 30%. Only random rows are let off, and never all."""
    results = [block for block in BLOCK.findall(page.read_text()) if block[2]]
    assert len(results) == page.read_text().count("```text"), "a result has no code above it"
    assert not results or any(comment != "varies" for _, comment, _ in results)
    for code, comment, shown in results:
        if comment == "varies":
            assert re.search(r"\.(sample|counterfactual)\(", code) and code.count("print(") == 1
        elif FIGURE.search(shown):
            assert agree(scaled(shown, "1"), shown, comment)
            assert not agree(scaled(shown, "0.7"), shown, comment), shown


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page(page, tmp_path, monkeypatch, capsys):
    """A page's Python blocks run in order, as one program, and print what it shows."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, comment, shown in BLOCK.findall(page.read_text()):
        if "pgmpy" in code:
            pytest.importorskip("pgmpy")
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        if comment == "varies":
            assert len(printed.splitlines()) == len(shown.splitlines())
        elif shown:
            message = f"{code}printed:\n{printed}but the page has:\n{shown}"
            assert agree(printed, shown, comment), message
    assert "ar" in names


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: pyro_ar\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert sorted(listed) == sorted([*ar.__all__, "TableDensity"])


def results_of(example):
    """The figures in each of a script's cells of docs/examples.md, with that cell's comment."""
    page = (ROOT / "docs" / "examples.md").read_text().replace("\N{MINUS SIGN}", "-")
    rows = re.search(rf"^\| `{example.name}` .*(\n\| \|.*)*", page, re.MULTILINE)[0]
    cells = re.findall(r"\| ([^|]*?)(?: <!-- (.*) -->)? \|$", rows, re.MULTILINE)
    return [(figure, comment) for text, comment in cells for figure in FIGURE.findall(text)]


def prints(printed, results):
    """Whether the results are among the printed figures, in their order."""
    figures = iter(FIGURE.findall(printed))
    return all(any(close(new, old, comment) for new in figures) for old, comment in results)


def test_an_example_is_held_to_each_of_its_figures():
    results = results_of(ROOT / "examples" / "quickstart.py")
    figures = [figure for figure, _ in results]
    assert len(figures) == 7 and prints(" and 3 ".join(figures), results)
    assert not prints(" ".join(reversed(figures)), results)
    for figure in figures:
        assert not prints(" ".join(figures).replace(figure, scaled(figure, "0.9")), results)


# A reduced example trains a poor model and asks with few particles.
@pytest.mark.filterwarnings("ignore:the effective sample size")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(example, tmp_path, monkeypatch, capsys):
    """It prints what docs/examples.md shows. A long one is run in full only if FULL_EXAMPLES=1."""
    if "pgmpy" in example.read_text():
        pytest.importorskip("pgmpy")
    reduced = "args.quick" in example.read_text() and os.environ.get("FULL_EXAMPLES") != "1"
    options = ["--quick"] if reduced else []
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setattr(sys, "argv", [example.name, "--output", str(tmp_path), *options])
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed) and not re.search(r"\b(nan|inf)\b", printed)
    assert all(Path(saved).stat().st_size for saved in re.findall(r"Saved (.*)", printed))
    assert reduced or prints(printed, results_of(example)), printed
