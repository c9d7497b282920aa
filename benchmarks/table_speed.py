"""How long a table's calls take. It uses public names alone, so it runs on any release."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy
from common import Data, main, show, timed
from table_peers import mice_forest, sequential_cart
from tables import impute, read, with_holes

import pyro_ar as ar

README_COLUMNS = ["species", "sex", "bill_length_mm", "body_mass_g"]
ENOUGH = 1.0  # seconds, for which a quick call is repeated


def fit(df: pd.DataFrame, **options: Any) -> ar.TableDensity:
    return ar.TableDensity(random_state=0, **options).fit(df)


def seconds(work: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < ENOUGH:
        times.append(timed(work)[1])
    return statistics.median(times)


def show_times(title: str, works: dict[str, Callable[[], Any]]) -> None:
    show(title, [{"Work": name, "Seconds": f"{seconds(work):.3g}"} for name, work in works.items()])


def holed(data: Data, name: str) -> pd.DataFrame:
    return with_holes(read(data, name)[:1000], np.random.default_rng(0))


def fits(data: Data) -> None:
    penguins = pd.read_csv(data.file("tables/penguins.csv"))[README_COLUMNS]
    fit(penguins, epochs=1).impute(penguins)  # which loads the kernels
    magic, default = (holed(data, name) for name in ("magic", "default"))
    many = read(data, "magic")[:14_000]
    works = {
        "The README's fit": lambda: fit(penguins),
        "Fit and fill 1,000 rows of magic": lambda: impute(magic),
        "Fit and fill 1,000 rows of default": lambda: impute(default),
        "Fit 14,000 rows of magic": lambda: fit(many),
    }
    show_times("Fits", works)


def questions(data: Data) -> None:
    """A short fit answers as fast as a whole one."""
    df = read(data, "default")
    table = fit(df[:1000], epochs=2)
    holes = with_holes(df, np.random.default_rng(0))
    table.impute(holes[:10])
    works = {
        "`score_samples`": lambda: table.score_samples(df),
        "`query` of `AGE`": lambda: table.query("AGE", df),
        "`impute`, with 20% holes": lambda: table.impute(holes),
        "`score_samples`, with those holes": lambda: table.score_samples(holes),
        '`explain(against="others")`': lambda: table.explain(df, against="others"),
        "100,000 synthetic rows": lambda: table.sample(100_000),
        "Five completions of 5,000 rows": lambda: table.sample(5, holes[:5000]),
        "One `query`, given one cell": lambda: table.query("AGE", {"SEX": 1}),
        "One row's score": lambda: table.score_samples(df[:1]),
    }
    show_times("30,000 rows of default, fitted to 1,000", works)


def chain(nodes: int) -> tuple[ar.TableDensity, pd.DataFrame]:
    """A short fit of numbers that each depend on the one before, and 500 other rows."""
    steps = np.random.default_rng(0).normal(size=(1500, nodes))
    df = pd.DataFrame(scipy.signal.lfilter([0.6], [1, -0.8], steps)).add_prefix("x")
    return fit(df[:1000], edges=list(itertools.pairwise(df)), epochs=2), df[1000:]


def network(data: Data) -> None:
    table, df = chain(8)
    holes = with_holes(df[:200], np.random.default_rng(0))
    table.impute(holes[:2])
    works = {
        "`report` on 500 rows": lambda: table.report(df),
        "`impute`, 200 rows with 20% holes": lambda: table.impute(holes),
        "`score_samples`, of those": lambda: table.score_samples(holes),
    }
    show_times("With `edges`, a chain of 8 numbers", works)


def wide(data: Data) -> None:
    table, df = chain(80)
    show_times("A chain of 80 numbers", {"`report` on 500 rows": lambda: table.report(df)})


def peers(data: Data) -> None:
    magic, default = (holed(data, name) for name in ("magic", "default"))
    train = read(data, "default")[:1000]
    mice_forest(magic[:100])
    works = {
        "miceforest on magic": lambda: mice_forest(magic),
        "miceforest on default": lambda: mice_forest(default),
        "CART, 100,000 rows": lambda: sequential_cart(train, 100_000, np.random.default_rng(0)),
    }
    show_times("Peers", works)


if __name__ == "__main__":
    main(__doc__, fits, questions, network, wide, peers)
